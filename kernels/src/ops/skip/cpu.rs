use super::Skip;
use crate::device::cpu::{add_to, dot, fill_rows, lanes, read, sum_rows};
use crate::{Result, Tensor};

pub(super) fn forward(op: &Skip, o: &Tensor) -> Result<Tensor> {
    let y = o.empty_like()?;
    let weight = op.weight.to_f32()?;
    let x = read(op.x)?;
    let o = read(o)?;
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

pub(super) fn backward(op: &Skip, dy: &Tensor, dx: &Tensor, dweight: &Tensor) -> Result<()> {
    let weight = op.weight.to_f32()?;
    let x = read(op.x)?;
    let dy = read(dy)?;
    let width = dx.width() / op.weight.len();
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
