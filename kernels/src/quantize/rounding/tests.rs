use crate::check::random::Random;
use crate::ops::Permutation;
use crate::quantize::{Element, Quantizer, Scaling};
use crate::{DType, Device, Result, Tensor, ops};

const MXFP8: Quantizer = Quantizer { element: Element::E4M3, scaling: Scaling::Mx, seen: None };
const COLS: usize = 48;

/// What a dense layer's weight gradient would read of these rows alone.
fn as_in_a_dense_layer(values: &[f32]) -> Result<Vec<f32>> {
    let x = Tensor::from_f32(&Device::cpu(), DType::Bf16, values.len() / COLS, COLS, values)?;
    let [turned] = MXFP8.copies(&x.into(), [true], false)?;
    let width = turned.values.width();
    let turned = turned.values.to_f32()?;
    Ok((0..values.len()).map(|place| turned[place % COLS * width + place / COLS]).collect())
}

fn each_expert_is_rounded_as_if_it_were_alone(device: &Device) -> Result<()> {
    let bits = |values: Vec<f32>| Vec::from_iter(values.iter().map(|x| (!x.is_nan()).then(|| x.to_bits())));
    for counts in [&[0, 0][..], &[1], &[0, 37, 0, 0, 1, 64, 31, 33, 0]] {
        let rows = counts.iter().sum();
        let sorted = Permutation::of_counts(device, counts)?;
        // With a long tail, neighbouring blocks get different scales.
        let mut values = Random::new(&Device::cpu()).f32(rows, COLS, |x| x.powi(7))?.to_f32()?;
        values.iter_mut().skip(37 * COLS).step_by(999).for_each(|value| *value = f32::INFINITY);
        let x = Tensor::empty(device, DType::Bf16, rows, 2 * COLS)?.columns(COLS..2 * COLS)?;
        ops::copy(&Tensor::from_f32(device, DType::Bf16, rows, COLS, &values)?, &x)?;

        let runs = sorted.groups().ranges()?.into_iter().filter(|run| !run.is_empty());
        let want = runs.map(|run| as_in_a_dense_layer(&values[run.start * COLS..run.end * COLS]));
        let got = MXFP8.round_columnwise(&x.clone().into(), Some(sorted.groups()))?.to_f32()?;
        assert!(bits(got) == bits(want.collect::<Result<Vec<_>>>()?.concat()), "{counts:?}");
        assert!(
            bits(MXFP8.round_columnwise(&x.clone().into(), None)?.to_f32()?) == bits(as_in_a_dense_layer(&values)?),
            "{rows} rows"
        );
    }
    Ok(())
}

#[test]
fn no_block_straddles_two_experts() -> Result<()> {
    each_expert_is_rounded_as_if_it_were_alone(&Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_no_block_straddles_two_experts() -> Result<()> {
    each_expert_is_rounded_as_if_it_were_alone(&Device::gpu(0)?)
}

crate::testing::waves::on_wide_waves!(each_expert_is_rounded_as_if_it_were_alone);
