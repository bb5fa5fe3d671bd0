use rayon::prelude::*;

use super::{Coefficients, Moments, WeightCopy};
use crate::device::cpu::scalar::flush;
use crate::device::cpu::{TASK_LEN, edit, read, vectorized};
use crate::{Result, Tensor};

pub(super) fn update(
    coefficients: &Coefficients,
    grad: &Tensor,
    norm_squared: &Tensor,
    state: &Moments,
    weights: Option<&WeightCopy>,
) -> Result<()> {
    let norm = read(norm_squared)?.values()[0].sqrt();
    if !norm.is_finite() {
        return Ok(());
    }
    let scale = (coefficients.clip / (norm + 1e-6)).min(1.0);
    let grad = read(grad)?;
    edit([state.master, state.first, state.second], |state| {
        let [master, first, second] = state.map(|values| values.into_values().par_chunks_mut(TASK_LEN));
        (grad.values().par_chunks(TASK_LEN), master, first, second).into_par_iter().for_each(
            |(grad, master, first, second)| {
                vectorized(
                    #[inline(always)]
                    || step(coefficients, scale, grad, master, first, second),
                );
            },
        );
    })?;
    weights.map_or(Ok(()), |weights| weights.write(state.master))
}

#[inline(always)]
fn step(
    coefficients: &Coefficients,
    scale: f32,
    grad: &[f32],
    master: &mut [f32],
    first: &mut [f32],
    second: &mut [f32],
) {
    let Coefficients { rates, keep, step_size, second_scale, eps, .. } = *coefficients;
    for (((grad, master), first), second) in grad.iter().zip(master).zip(first).zip(second) {
        let grad = grad * scale;
        // The moments of an unused weight would otherwise end up subnormal, and slow every later step.
        *first = flush(*first + rates[0] * (grad - *first), f32::MIN_POSITIVE);
        *second = flush(*second + rates[1] * (grad * grad - *second), f32::MIN_POSITIVE);
        *master = keep * *master - step_size * *first / (second.sqrt() * second_scale + eps);
    }
}
