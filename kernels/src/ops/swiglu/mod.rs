//! The MLP's activation.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use super::check::Check;
use crate::{Result, Tensor};

/// `y = silu(gate) ∘ up`.
#[derive(Clone, Copy)]
pub struct SwiGlu<'a> {
    /// `[tokens, width]`.
    pub gate: &'a Tensor,
    /// `[tokens, width]`.
    pub up: &'a Tensor,
}

impl SwiGlu<'_> {
    /// Returns y.
    pub fn forward(&self) -> Result<Tensor> {
        self.check(&[])?;
        if self.gate.device().is_cpu() { cpu::forward(self) } else { gpu::forward(self) }
    }

    /// Sets `dgate` and `dup`.
    pub fn backward(&self, dy: &Tensor, dgate: &Tensor, dup: &Tensor) -> Result<()> {
        self.check(&[("dy", dy), ("dgate", dgate), ("dup", dup)])?;
        if dy.device().is_cpu() { cpu::backward(self, dy, dgate, dup) } else { gpu::backward(self, dy, dgate, dup) }
    }

    fn check(&self, others: &[(&str, &Tensor)]) -> Result<()> {
        let check = Check::new("swiglu", self.gate);
        for (name, tensor) in [("gate", self.gate), ("up", self.up)].iter().chain(others) {
            check.activation(name, tensor, self.gate.shape())?;
        }
        Ok(())
    }
}
