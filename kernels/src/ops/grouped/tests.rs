use crate::ops::Permutation;
use crate::testing::{Heads, Trial, dot, grid, on_every_device};
use crate::{DType, Device, Result, Tensor};

/// Each expert's rows; inputs and outputs.
type Case = (&'static [usize], [usize; 2]);

const CASES: [(&str, Case); 7] = [
    ("one row", (&[1], [16, 16])),
    ("no rows", (&[0, 0, 0], [48, 32])),
    ("one busy expert", (&[300, 0, 0, 0], [32, 48])),
    ("idle experts between", (&[0, 37, 0, 0, 1, 64, 0], [100, 131])),
    ("rows around a block's", (&[127, 129, 128, 256, 1, 257], [16, 16])),
    ("several blocks each way", (&[131, 70], [272, 300])),
    ("many experts", (&[3; 67], [32, 16])),
];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, &(counts, [inputs, outputs]): &Case) -> Result<()> {
    let (narrow, wide) = (Heads::padded(1, inputs), Heads::padded(1, outputs));
    let (rows, stored, stacked) = (counts.iter().sum(), wide.stored(), counts.len() * wide.stored());
    let expert: Vec<_> = counts.iter().enumerate().flat_map(|(expert, &count)| vec![expert; count]).collect();
    let sorted = Permutation::regroup(&t.device, counts, counts.len())?;
    let groups = sorted.groups();
    let (x, dy) = (t.input(rows, narrow, -1.0..1.0)?, t.input(rows, wide, -1.0..1.0)?);
    let weight = grid(stacked, inputs, |o, _| if o % stored < outputs { t.random.uniform(&(-1.0..1.0)) } else { 0.0 });
    let (weight, dweight) = (t.activation(&weight, narrow)?, t.parameter(stacked, narrow, -1.0..1.0)?);

    groups.weight_grad(&dy.tensor, &x.tensor, &dweight.tensor)?;
    let added = grid(stacked, inputs, |o, c| {
        (0..rows).filter(|&i| expert[i] == o / stored).map(|i| dy[i].get(o % stored).unwrap_or(&0.0) * x[i][c]).sum()
    });
    t.check_added("dweight", &dweight, &added)?;
    let after = t.download("dweight", &dweight.tensor, narrow)?;
    let untouched = (0..stacked).all(|o| counts[o / stored] > 0 || after[o] == dweight[o]);
    t.report.expect(untouched, || "an idle expert has a gradient".into());

    t.poison_results(t.dtype, rows, wide)?;
    let (y, [dx]) = (groups.linear(&x.tensor, &weight.tensor)?, t.outputs(rows, [narrow])?);
    let sum = t.input(rows, narrow, -9.0..9.0)?;
    groups.input_grad(&dy.tensor, &weight.tensor, &dx)?;
    groups.add_input_grad(&dy.tensor, &weight.tensor, &sum.tensor)?;
    if rows == 0 {
        return Ok(());
    }
    t.check("y", &y, wide, &grid(rows, outputs, |i, o| dot(&x[i], &weight[expert[i] * stored + o])))?;
    let want_dx = grid(rows, inputs, |i, c| (0..outputs).map(|o| dy[i][o] * weight[expert[i] * stored + o][c]).sum());
    t.check("dx", &dx, narrow, &want_dx)?;
    t.check_added("added dx", &sum, &want_dx)
}

#[test]
fn weights_that_the_experts_cannot_share_are_refused() -> Result<()> {
    let (cpu, experts) = (Device::cpu(), 3);
    let (sorted, x) = (Permutation::regroup(&cpu, &[1; 3], experts)?, Tensor::zeros(&cpu, DType::F32, 3, 16)?);
    for rows in [0, 32, 49] {
        assert!(sorted.groups().linear(&x, &Tensor::zeros(&cpu, DType::F32, rows, 16)?).is_err(), "{rows} rows");
    }
    Ok(())
}
