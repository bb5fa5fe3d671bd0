//! Gradient clipping by the global norm. The norm stays on the device, so that the update needs no host wait.

use primus_rt_collectives::{Group, Reduce};
use primus_rt_kernels::{Tensor, optim};

use crate::error::Result;
use crate::zero::ShardedParams;

/// The L2 norm of the gradient of all trainable parameters, the same on every rank.
pub struct GradNorm {
    squared: Tensor,
}

impl GradNorm {
    /// Measures the reduced gradients. Each element counts once, on the rank that owns it.
    pub(crate) fn measure(shards: &ShardedParams, world: &Group) -> Result<Self> {
        let sum = optim::squared_norm(shards.device(), &shards.owned_gradients()?)?;
        Ok(Self { squared: world.all_reduce(sum, Reduce::Sum)?.wait()? })
    }

    /// The square of the norm: one f32 on the device.
    pub fn squared(&self) -> &Tensor {
        &self.squared
    }
}

/// What an update kernel needs to clip: it multiplies each gradient by `min(1, max_norm / (grad_norm + 1e-6))`.
pub(super) struct Clip<'a> {
    pub grad_norm: &'a GradNorm,
    /// The norm that gradients are clipped to. Zero turns clipping off.
    pub max_norm: f64,
}
