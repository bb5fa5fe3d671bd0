//! The three GEMMs of a layer of experts, against sums in f64.

use crate::check::random::Random;
use crate::gemm::Gemm;
use crate::ops::Permutation;
use crate::testing::{Heads, Trial, dot, grid, on_every_device, run_cases};
use crate::{DType, Device, Gpu, Result, Tensor};

/// Each expert's rows; inputs and outputs.
type Case = (&'static [usize], [usize; 2]);

const CASES: [(&str, Case); 8] = [
    ("one row", (&[1], [16, 16])),
    ("no rows", (&[0, 0, 0], [48, 32])),
    ("one busy expert", (&[300, 0, 0, 0], [32, 48])),
    ("idle experts between", (&[0, 37, 0, 0, 1, 64, 0], [100, 131])),
    ("rows around a block's", (&[127, 129, 128, 256, 1, 257], [16, 16])),
    ("several blocks each way", (&[131, 70], [272, 300])),
    ("many experts", (&[3; 67], [32, 16])),
    ("more tiles than a GPU runs at once", (&[2; 300], [16, 16])),
];

on_every_device!(CASES, matches_twin);

#[test]
#[ignore = "needs a GPU"]
fn gpu_portable_tier() {
    run_cases(&Device::Gpu(Gpu::open_portable(0).unwrap()), DType::Bf16, &CASES, matches_twin);
}

fn matches_twin(t: &mut Trial, &(counts, [inputs, outputs]): &Case) -> Result<()> {
    let narrow = Heads::padded(1, inputs);
    let wide = Heads::padded(1, outputs);
    let rows = counts.iter().sum();
    let stored = outputs.next_multiple_of(32);
    let stacked = counts.len() * stored;
    let expert: Vec<_> = counts.iter().enumerate().flat_map(|(expert, &count)| vec![expert; count]).collect();
    let sorted = Permutation::of_counts(&t.device, counts)?;
    let groups = Some(sorted.groups());
    let x = t.input(rows, narrow, -1.0..1.0)?;
    let dy = t.input(rows, wide, -1.0..1.0)?;
    let weight = grid(stacked, inputs, |o, _| if o % stored < outputs { t.random.uniform(&(-1.0..1.0)) } else { 0.0 });
    let weight = t.activation(&weight, narrow)?;
    let dweight = t.parameter(stacked, narrow, -1.0..1.0)?;

    Gemm::weight_grad(&dy.tensor, &x.tensor).grouped(groups, wide.stored()).add_to(&dweight.tensor)?;
    let added = grid(stacked, inputs, |o, c| {
        (0..rows).filter(|&i| expert[i] == o / stored).map(|i| dy[i].get(o % stored).unwrap_or(&0.0) * x[i][c]).sum()
    });
    t.check_added("dweight", &dweight, &added)?;
    let after = t.download("dweight", &dweight.tensor, narrow)?;
    let untouched = (0..stacked).all(|o| counts[o / stored] > 0 || after[o] == dweight[o]);
    t.report.expect(untouched, || "an idle expert has a gradient".into());

    // Storing overwrites every row, with and without padding between the experts.
    for pitch in [stored, wide.stored()] {
        let dweight = t.parameter(counts.len() * pitch, narrow, -1.0..1.0)?;
        Gemm::weight_grad(&dy.tensor, &x.tensor).grouped(groups, wide.stored()).store(&dweight.tensor)?;
        let want = grid(counts.len() * pitch, inputs, |o, c| added[o / pitch * stored + o % pitch][c]);
        t.check("stored dweight", &dweight.tensor, narrow, &want)?;
    }

    t.poison_results(t.dtype, rows, wide)?;
    let y = Gemm::forward(&x.tensor, &weight.tensor).grouped(groups, wide.stored()).compute(t.dtype)?;
    let [dx] = t.outputs(rows, [narrow])?;
    Gemm::input_grad(&dy.tensor, &weight.tensor).grouped(groups, wide.stored()).store(&dx)?;
    if rows == 0 {
        return Ok(());
    }
    t.check("y", &y, wide, &grid(rows, outputs, |i, o| dot(&x[i], &weight[expert[i] * stored + o])))?;
    let want_dx = grid(rows, inputs, |i, c| (0..outputs).map(|o| dy[i][o] * weight[expert[i] * stored + o][c]).sum());
    t.check("dx", &dx, narrow, &want_dx)
}

#[test]
fn weights_that_the_experts_cannot_share_are_refused() -> Result<()> {
    let cpu = Device::cpu();
    let sorted = Permutation::of_counts(&cpu, &[1; 3])?;
    let x = Tensor::zeros(&cpu, DType::F32, 3, 16)?;
    for rows in [0, 32, 49] {
        let weights = Tensor::zeros(&cpu, DType::F32, rows, 16)?;
        assert!(
            Gemm::forward(&x, &weights).grouped(Some(sorted.groups()), 16).compute(DType::F32).is_err(),
            "{rows} rows"
        );
    }
    Ok(())
}

/// Each block takes many tiles of many steps.
#[test]
#[ignore = "needs a GPU"]
fn gpu_tiers_agree_on_a_large_skewed_layer() -> Result<()> {
    let counts: Vec<_> = (0..37).map(|expert| expert * expert % 11 * expert * 13).collect();
    let [inputs, outputs] = [2064, 400];
    let rows = counts.iter().sum();
    let gemms = |device: &Device| -> Result<_> {
        let sorted = Permutation::of_counts(device, &counts)?;
        let mut random = Random::new(device);
        let x = random.bf16(rows, inputs)?;
        let dy = random.bf16(rows, outputs)?;
        let weight = random.weight(counts.len() * outputs, inputs)?;
        let dx = x.empty_like()?;
        let dweight = random.f32(weight.height(), inputs, |x| x)?;
        let groups = Some(sorted.groups());
        Gemm::input_grad(&dy, &weight).grouped(groups, outputs).store(&dx)?;
        Gemm::weight_grad(&dy, &x).grouped(groups, outputs).add_to(&dweight)?;
        let y = Gemm::forward(&x, &weight).grouped(groups, outputs).compute(DType::Bf16)?;
        Ok([y.to_f32()?, dx.to_f32()?, dweight.to_f32()?])
    };
    let got = gemms(&Device::gpu(0)?)?;
    let want = gemms(&Device::Gpu(Gpu::open_portable(0)?))?;
    for (name, (got, want)) in ["y", "dx", "dweight"].into_iter().zip(got.iter().zip(&want)) {
        let is_near = |(got, want): (&f32, &f32)| (got - want).abs() <= 0.01 * (1.0 + want.abs());
        assert_eq!(got.iter().zip(want).position(|pair| !is_near(pair)), None, "{name}");
    }
    Ok(())
}
