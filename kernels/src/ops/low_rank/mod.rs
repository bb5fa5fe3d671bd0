//! LoRA's update of a weight matrix, `scale × up down`.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;
mod up_grad;

pub use self::up_grad::UpGrad;
use crate::validate::Check;
use crate::{Result, Tensor};

/// A matrix of low rank, as the product of two factors and a number.
#[derive(Clone)]
pub struct LowRank {
    /// LoRA's B, `[outputs, rank]`.
    pub up: Tensor,
    /// LoRA's A, `[rank, inputs]`.
    pub down: Tensor,
    /// The factor on their product.
    pub scale: f32,
}

impl LowRank {
    /// Returns `weight + scale × up down`.
    ///
    /// In bf16 the sum is rounded stochastically, with bits that are a hash of the update. Rounding to the nearest
    /// would erase every update below half a unit in the weight's last place, since the weight is in bf16 already.
    pub fn added_to(&self, weight: &Tensor) -> Result<Tensor> {
        let [outputs, inputs] = weight.shape();
        let rank = self.down.height();
        Check::new("add_low_rank", weight)
            .activation("weight", weight, [outputs, inputs])?
            .activation("up", &self.up, [outputs, rank])?
            .activation("down", &self.down, [rank, inputs])?;
        let sum = weight.empty_like()?;
        let add = if weight.device().is_cpu() { cpu::add } else { gpu::add };
        add(self, weight, &sum).map(|()| sum)
    }

    /// Returns `scale × up` and `scale × down`. Each is what the other factor's gradient is computed with.
    pub fn scaled_factors(&self) -> Result<[Tensor; 2]> {
        let scaled = |factor: &Tensor| {
            Check::new("scale_factor", factor).activation("the factor", factor, factor.shape())?;
            let scaled = factor.empty_like()?;
            let scale = if factor.device().is_cpu() { cpu::scale } else { gpu::scale };
            scale(factor, self.scale, &scaled).map(|()| scaled)
        };
        Ok([scaled(&self.up)?, scaled(&self.down)?])
    }
}
