//! AdamW: Adam with decoupled weight decay, as `torch.optim.AdamW` computes it.

use primus_rt_kernels::optim::{self, Moments};

use super::clip::Clip;
use super::part::Slice;
use crate::error::Result;
use crate::params::State;

/// The hyperparameters that only AdamW has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamW {
    /// The decay rates of the first and the second moment.
    pub betas: [f64; 2],
    /// The term added to the square root of the bias-corrected second moment.
    pub eps: f64,
}

impl AdamW {
    /// The running means of the gradient and of its square. Checkpoints store them under these names.
    pub const STATES: [State; 2] = [State::Optimizer("first_moment"), State::Optimizer("second_moment")];

    /// One fused kernel clips the gradient, updates the moments and the master weights, and rounds the weights.
    pub(super) fn update(&self, slice: &Slice, clip: &Clip) -> Result<()> {
        let hyper = slice.hyper;
        let kernel = optim::AdamW {
            lr: hyper.lr,
            betas: self.betas,
            eps: self.eps,
            weight_decay: hyper.weight_decay,
            clip: clip.max_norm,
            step: hyper.update_number,
        };
        let moments = Moments { master: &slice.master, first: &slice.states[0], second: &slice.states[1] };
        Ok(kernel.update(&slice.gradient, clip.grad_norm.squared(), &moments, slice.rounded.as_ref())?)
    }
}
