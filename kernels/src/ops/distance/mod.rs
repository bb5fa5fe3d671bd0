//! The loss of layerwise distillation: the Euclidean distance between two activations, row by row.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use crate::validate::Check;
use crate::{DType, Result, Tensor};

/// Adds `‖y − wanted‖₂` of each counted row to the one element of `total`, and returns the gradient by `y` of `scale`
/// times that sum. At a distance of zero the gradient is zero.
///
/// `targets` is I32 `[tokens, 1]`, and a row counts unless its entry is negative.
pub fn distance(y: &Tensor, wanted: &Tensor, targets: &Tensor, scale: f32, total: &Tensor) -> Result<Tensor> {
    let check = Check::new("distance", y);
    check.activations(&[("y", Some(y)), ("wanted", Some(wanted))], y.shape())?;
    check.dense("targets", targets, DType::I32, [y.height(), 1])?.parameter("total", total, 1)?;
    let dy = y.empty_like()?;
    let run = if y.device().is_cpu() { cpu::run } else { gpu::run };
    run([y, wanted, targets], scale, total, &dy).map(|()| dy)
}
