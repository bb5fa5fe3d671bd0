//! Mamba2's skip connection around the recurrence: the D term.

use crate::device::cpu::{add_to, dot, fill_rows, lanes, read, sum_rows};
use crate::ops::DeltaInputs;
use crate::{Result, Tensor};

/// Returns o with the skip added, if there is one.
pub(super) fn forward(inputs: &DeltaInputs, o: Tensor) -> Result<Tensor> {
    let Some(weight) = &inputs.skip else { return Ok(o) };
    let y = o.empty_like()?;
    let weight = weight.to_f32()?;
    let x = read(&inputs.v)?;
    let o = read(&o)?;
    fill_rows(
        [&y],
        #[inline(always)]
        |token, [y]| {
            y.copy_from_slice(o.row(token));
            add_weighted(y, &weight, x.row(token));
        },
    )?;
    Ok(y)
}

/// Adds to the gradients of v and of the skip, if there is one.
pub(super) fn backward(inputs: &DeltaInputs, dy: &Tensor, grads: &DeltaInputs) -> Result<()> {
    let Some((weight, dweight)) = inputs.skip.as_ref().zip(grads.skip.as_ref()) else { return Ok(()) };
    let dx = &grads.v;
    let weight = weight.to_f32()?;
    let x = read(&inputs.v)?;
    let dy = read(dy)?;
    let width = dx.width() / weight.len();
    let sums = sum_rows(
        dx.shape(),
        [dx],
        weight.len(),
        #[inline(always)]
        |token, [dx], sums| {
            add_weighted(dx, &weight, dy.row(token));
            for ((sum, dy), x) in sums.iter_mut().zip(dy.row(token).chunks(width)).zip(x.row(token).chunks(width)) {
                *sum += dot(lanes(dy), lanes(x));
            }
        },
    )?;
    add_to(dweight, sums)
}

#[inline(always)]
fn add_weighted(sum: &mut [f32], weight: &[f32], x: &[f32]) {
    let width = x.len() / weight.len();
    for ((sum, x), weight) in sum.chunks_mut(width).zip(x.chunks(width)).zip(weight) {
        sum.iter_mut().zip(x).for_each(|(sum, x)| *sum += weight * x);
    }
}
