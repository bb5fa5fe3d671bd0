use super::LowRank;
use crate::device::cpu::{fill_rows, read};
use crate::{DType, Result, Tensor};

pub(super) fn add(update: &LowRank, weight: &Tensor, sum: &Tensor) -> Result<()> {
    let is_bf16 = sum.dtype() == DType::Bf16;
    let scale = update.scale;
    let up = read(&update.up)?;
    let down = read(&update.down)?;
    let weight = read(weight)?;
    fill_rows(
        [sum],
        #[inline(always)]
        |row, [sum]| {
            sum.fill(0.0);
            // Where several adapters share a GEMM, most of `up` is padding.
            for (term, factor) in up.row(row).iter().enumerate().filter(|(_, factor)| **factor != 0.0) {
                sum.iter_mut().zip(down.row(term)).for_each(|(sum, down)| *sum += factor * down);
            }
            for (sum, &weight) in sum.iter_mut().zip(weight.row(row)) {
                *sum = if is_bf16 { rounded_sum(weight, scale * *sum) } else { weight + scale * *sum };
            }
        },
    )
}

pub(super) fn scale(factor: &Tensor, scale: f32, scaled: &Tensor) -> Result<()> {
    let factor = read(factor)?;
    fill_rows([scaled], |row, [scaled]| scaled.iter_mut().zip(factor.row(row)).for_each(|(y, x)| *y = scale * x))
}

/// As `rounded_sum` in `low_rank.cu`.
#[inline(always)]
fn rounded_sum(weight: f32, update: f32) -> f32 {
    let sum = weight + update;
    let random = update.to_bits().wrapping_mul(0x9e37_79b1) >> 16;
    if sum.is_finite() { f32::from_bits((sum.to_bits() + random) & 0xffff_0000) } else { sum }
}
