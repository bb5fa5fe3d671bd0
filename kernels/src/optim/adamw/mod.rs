//! The AdamW update, with gradient clipping fused in.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use super::WeightCopy;
use crate::device::meta::Cost;
use crate::validate::Check;
use crate::{Result, Tensor};

/// One step of AdamW with decoupled weight decay.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    /// The learning rate.
    pub lr: f64,
    /// The decay rates of the first and second moment.
    pub betas: [f64; 2],
    /// The epsilon that is added to the root of the corrected second moment.
    pub eps: f64,
    /// The weight decay: weights shrink by `lr × weight_decay` of their value.
    pub weight_decay: f64,
    /// The largest gradient norm: gradients are multiplied by `min(1, clip / (norm + 1e-6))`. Zero turns clipping off.
    pub clip: f64,
    /// The number of this update, from 1, for the bias corrections.
    pub step: u64,
}

/// The state that an update changes: dense f32 tensors of one length, in three different buffers.
#[derive(Clone, Copy)]
pub struct Moments<'a> {
    /// The master weights.
    pub master: &'a Tensor,
    /// The first moment: the running mean of the gradient.
    pub first: &'a Tensor,
    /// The second moment: the running mean of the gradient's square.
    pub second: &'a Tensor,
}

/// The scalars of an update: `master = keep · master − step_size · first / (sqrt(second) · second_scale + eps)`.
struct Coefficients {
    /// `1 − beta` of each moment: in f32, that is more exact than beta.
    rates: [f32; 2],
    keep: f32,
    step_size: f32,
    second_scale: f32,
    eps: f32,
    /// The largest gradient norm, or infinity where clipping is off.
    clip: f32,
}

impl AdamW {
    /// Updates `state` from `grad`, and rounds the new master weights into `weights` if it is given.
    ///
    /// `norm_squared` has one element: the squared norm of the whole model's gradient, read on the device.
    /// If it is not finite, nothing changes.
    pub fn update(
        &self,
        grad: &Tensor,
        norm_squared: &Tensor,
        state: &Moments,
        weights: Option<&WeightCopy>,
    ) -> Result<()> {
        let check = Check::new("adamw", grad);
        check.that(self.step > 0, || "steps count from 1".into())?.parameter("norm_squared", norm_squared, 1)?;
        for (name, tensor) in
            [("grad", grad), ("master", state.master), ("first", state.first), ("second", state.second)]
        {
            check.parameter(name, tensor, grad.len())?;
        }
        weights.iter().try_for_each(|weights| weights.check(&check, state.master))?;
        let copied = weights.map_or(0, |weights| weights.elements().bytes());
        // The update reads four tensors of f32, and writes three.
        let _cost = grad.device().costs(|| Cost::Bytes(7 * grad.bytes() + copied));
        let update = if grad.device().is_cpu() { cpu::update } else { gpu::update };
        update(&self.coefficients(), grad, norm_squared, state, weights)
    }

    fn coefficients(&self) -> Coefficients {
        let [first_bias, second_bias] = self.betas.map(|beta| 1.0 - beta.powf(self.step as f64));
        Coefficients {
            rates: self.betas.map(|beta| (1.0 - beta) as f32),
            keep: (1.0 - self.lr * self.weight_decay) as f32,
            step_size: (self.lr / first_bias) as f32,
            second_scale: second_bias.sqrt().recip() as f32,
            eps: self.eps as f32,
            clip: if self.clip > 0.0 { self.clip as f32 } else { f32::INFINITY },
        }
    }
}
