use super::{add, add_bias, copy};
use crate::testing::{Data, Tolerance, Trial, grid, on_every_device, round};
use crate::{DType, Result, Tensor};

/// The shape, and how far the source and the target are off alignment.
type Case = ([usize; 2], [usize; 2]);

const CASES: [(&str, Case); 9] = [
    ("one element", ([1, 1], [0, 0])),
    ("one column", ([37, 1], [0, 0])),
    ("whole vectors", ([37, 48], [0, 0])),
    ("an odd width", ([37, 131], [0, 0])),
    ("an unaligned source", ([5, 48], [3, 0])),
    ("an unaligned target", ([5, 48], [0, 1])),
    ("one long, odd row", ([1, 300_007], [0, 0])),
    ("one long, unaligned row", ([1, 100_000], [1, 2])),
    ("many rows", ([9001, 32], [0, 0])),
];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, &(shape, [source_skew, target_skew]): &Case) -> Result<()> {
    let mut dtypes = vec![DType::F32, t.dtype];
    dtypes.dedup();
    for &to in &dtypes {
        for &from in &dtypes {
            let source = t.skewed(from, shape, source_skew, t.views)?;
            let target = t.skewed(to, shape, target_skew, t.views)?;
            let apart = super::sum(&target.tensor, &source.tensor)?;
            add(&source.tensor, &target.tensor)?;
            t.report.expect(apart.to_f32()? == target.tensor.to_f32()?, || "`sum` differs from `add`".into());
            check(t, &format!("{to:?} += {from:?}"), &target, |i, c| target[i][c] + source[i][c])?;
            copy(&source.tensor, &target.tensor)?;
            check(t, &format!("{to:?} = {from:?}"), &target, |i, c| source[i][c])?;
        }
        let bias = t.skewed(DType::F32, [1, shape[1]], source_skew, false)?;
        let target = t.skewed(to, shape, target_skew, t.views)?;
        add_bias(&bias.tensor, &target.tensor)?;
        check(t, &format!("{to:?} += bias"), &target, |i, c| target[i][c] + bias[0][c])?;
    }

    // Among them are the bits of signalling NaNs and of subnormal numbers.
    let integers: Vec<i32> = (0..shape[0] as i32).flat_map(|i| [i, -i, 0x7f80_0001 + i, i32::MIN + i]).collect();
    let target = Tensor::empty(&t.device, DType::I32, shape[0], 4)?;
    copy(&Tensor::from_i32(&t.device, &integers)?.reshape(shape[0], 4)?, &target)?;
    t.report.expect(target.to_i32()? == integers, || "integers changed in a copy".into());

    let both = t.skewed(t.dtype, [shape[0], 2 * shape[1]], source_skew, t.views)?;
    let cols = shape[1];
    add(&both.tensor.columns(0..cols)?, &both.tensor.columns(cols..2 * cols)?)?;
    check(t, "within a buffer", &both, |i, c| both[i][c] + if c < cols { 0.0 } else { both[i][c - cols] })
}

/// Checks `target` exactly: one sum and one rounding leave no room for error.
fn check(t: &mut Trial, name: &str, target: &Data, want: impl Fn(usize, usize) -> f64) -> Result<()> {
    let Data { tensor, heads, .. } = target;
    let want = grid(tensor.height(), tensor.width(), |i, c| round(tensor.dtype(), want(i, c)));
    t.check_within(Tolerance::relative(0.0), name, tensor, *heads, &want)
}

/// The input's values change in every round, and in the last one its address does too.
#[test]
#[ignore = "needs a GPU"]
fn gpu_graphs_replay_a_recurring_batch_of_launches_on_its_present_inputs() -> Result<()> {
    let device = crate::Device::gpu(0)?;
    let zeros = || crate::Tensor::zeros(&device, crate::DType::F32, 1, 16);
    let total = zeros()?;
    let inputs = [zeros()?, zeros()?];
    for round in 1..=5_u8 {
        let input = &inputs[usize::from(round == 5)];
        input.write_f32(&[round.into(); 16])?;
        total.zero()?;
        (0..20).try_for_each(|_| super::add(input, &total))?;
        assert_eq!(total.to_f32()?, [20.0 * f32::from(round); 16]);
        assert_eq!(device.as_gpu().unwrap().stream().graphs(), usize::from(round > 1));
    }
    Ok(())
}
