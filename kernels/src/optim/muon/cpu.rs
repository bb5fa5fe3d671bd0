use rayon::prelude::*;

use super::{Coefficients, LEAST_NORM, WeightCopy};
use crate::device::cpu::scalar::flush;
use crate::device::cpu::{TASK_LEN, edit, read};
use crate::{Result, Tensor};

pub(super) fn advance(
    Coefficients { rate, clip }: Coefficients,
    norm_squared: &Tensor,
    grad: &Tensor,
    average: &Tensor,
    direction: Option<&Tensor>,
) -> Result<()> {
    let norm = read(norm_squared)?.values()[0].sqrt();
    if !norm.is_finite() {
        return direction.map_or(Ok(()), Tensor::zero);
    }
    let clipping = (clip / (norm + 1e-6)).min(1.0);
    let grad = read(grad)?;
    // The momentum of an unused weight would otherwise end up subnormal, and slow every later step.
    combine(average, grad.values(), |_, old, grad| flush(old + rate * (clipping * grad - old), f32::MIN_POSITIVE))?;
    let Some(direction) = direction else { return Ok(()) };
    let average = read(average)?;
    let average = average.values();
    combine(direction, grad.values(), |i, _, grad| average[i] + rate * (clipping * grad - average[i]))
}

pub(super) fn apply(
    [keep, step_size]: [f32; 2],
    norm_squared: &Tensor,
    direction: &Tensor,
    master: &Tensor,
    weights: Option<&WeightCopy>,
) -> Result<()> {
    if !read(norm_squared)?.values()[0].is_finite() {
        return Ok(());
    }
    combine(master, read(direction)?.values(), |_, old, direction| keep * old - step_size * direction)?;
    weights.map_or(Ok(()), |weights| weights.write(master))
}

pub(super) fn normalize_rows(x: &Tensor) -> Result<()> {
    edit([x], |[mut x]| {
        let rows: Vec<_> = (0..x.shape()[0]).map(|_| x.split_off(1).into_values()).collect();
        rows.into_par_iter().for_each(|row| {
            let norm = row.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt() as f32;
            let scale = norm.max(LEAST_NORM).recip();
            row.iter_mut().for_each(|value| *value *= scale);
        });
    })
}

/// Sets each element of `target` to `new(its index, its value, that of source)`.
fn combine(target: &Tensor, source: &[f32], new: impl Fn(usize, f32, f32) -> f32 + Sync) -> Result<()> {
    edit([target], |[target]| {
        let tasks = target.into_values().par_chunks_mut(TASK_LEN).zip(source.par_chunks(TASK_LEN));
        tasks.enumerate().for_each(|(task, (target, source))| {
            for (index, (target, &source)) in target.iter_mut().zip(source).enumerate() {
                *target = new(task * TASK_LEN + index, *target, source);
            }
        });
    })
}
