//! The elementwise parts of a Muon update: the momentum before the Newton-Schulz iteration, the normalization that
//! starts it, and the change of the weights after it.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use super::WeightCopy;
use crate::device::meta::Cost;
use crate::validate::Check;
use crate::{Result, Tensor};

/// The least Frobenius norm that a matrix is divided by, as in `torch.optim.Muon`.
const LEAST_NORM: f32 = 1e-7;

/// One step of Muon. Its tensors are dense rows of one length, which is a multiple of 8, in different buffers.
#[derive(Clone, Copy, Debug)]
pub struct Muon<'a> {
    /// The decay rate of the momentum.
    pub momentum: f64,
    /// The largest gradient norm: gradients are multiplied by `min(1, clip / (norm + 1e-6))`. Zero turns clipping off.
    pub clip: f64,
    /// One f32: the squared norm of the whole model's gradient. If it is not finite, no state changes.
    pub norm_squared: &'a Tensor,
}

/// The scalars of [`Muon::advance`].
#[derive(Clone, Copy)]
struct Coefficients {
    /// `1 − momentum`: in f32, that is more exact than the momentum.
    rate: f32,
    /// The largest gradient norm, or infinity where clipping is off.
    clip: f32,
}

impl Muon<'_> {
    /// Moves the f32 `average` towards the clipped `grad`, and sets `direction`, if it is given, to their Nesterov
    /// combination. If the gradient norm is not finite, the direction is zero.
    pub fn advance(&self, grad: &Tensor, average: &Tensor, direction: Option<&Tensor>) -> Result<()> {
        self.check("muon_momentum", &[grad, average], direction)?;
        let _cost = grad.device().costs(|| Cost::Bytes(3 * grad.bytes() + direction.map_or(0, Tensor::bytes)));
        let clip = if self.clip > 0.0 { self.clip as f32 } else { f32::INFINITY };
        let coefficients = Coefficients { rate: (1.0 - self.momentum) as f32, clip };
        let advance = if grad.device().is_cpu() { cpu::advance } else { gpu::advance };
        advance(coefficients, self.norm_squared, grad, average, direction)
    }

    /// Sets the f32 `master` to `keep × master − step_size × direction`, and rounds it into `weights` if it is given.
    pub fn apply(
        &self,
        [keep, step_size]: [f64; 2],
        direction: &Tensor,
        master: &Tensor,
        weights: Option<&WeightCopy>,
    ) -> Result<()> {
        let copy = weights.map(WeightCopy::elements);
        self.check("muon_apply", &[master], Some(direction))?;
        let check = Check::new("muon_apply", master);
        weights.iter().try_for_each(|weights| weights.check(&check, master))?;
        check.that(copy.is_none_or(Tensor::is_vectorized), || format!("{copy:?} must be aligned to 8 elements"))?;
        let bytes = 2 * master.bytes() + direction.bytes() + copy.map_or(0, Tensor::bytes);
        let _cost = master.device().costs(|| Cost::Bytes(bytes));
        let apply = if master.device().is_cpu() { cpu::apply } else { gpu::apply };
        apply([keep as f32, step_size as f32], self.norm_squared, direction, master, weights)
    }

    fn check(&self, op: &'static str, exact: &[&Tensor], direction: Option<&Tensor>) -> Result<()> {
        let shape = [1, exact[0].len()];
        let check = Check::new(op, exact[0]);
        check.parameter("norm_squared", self.norm_squared, 1)?;
        for tensor in exact {
            check.sums("a state", tensor, shape)?;
        }
        if let Some(tensor) = direction {
            let check = check.floats("the direction", tensor, shape)?;
            check.that(tensor.is_vectorized(), || format!("{tensor:?} must be aligned to 8 elements"))?;
        }
        Ok(())
    }
}

/// Divides each row of `x` by its L2 norm, or by 1e-7 if that is larger. A row is a whole matrix, so it may be long.
pub fn normalize_rows(x: &Tensor) -> Result<()> {
    Check::new("normalize_rows", x).activation("x", x, x.shape())?;
    let _cost = x.device().costs(|| Cost::Bytes(3 * x.bytes()));
    if x.device().is_cpu() { cpu::normalize_rows(x) } else { gpu::normalize_rows(x) }
}
