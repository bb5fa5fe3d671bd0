//! Mamba2's time step, which sets both how much is written and how much is forgotten.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use super::DecayGrads;
use crate::validate::Check;
use crate::{DType, Result, Tensor, padded};

/// The time step `β = clamp(softplus(a + dt_bias), limits)` and the log decay `g = −exp(A_log) β`, from a
/// `[tokens, padded(heads)]` to dense f32 `[tokens, heads]`. Where β is clamped, no gradient reaches a.
#[derive(Clone, Copy)]
pub struct TimeStep<'a> {
    /// The log of the decay rate, with one element per head.
    pub a_log: &'a Tensor,
    /// The bias of a, with one element per head.
    pub dt_bias: &'a Tensor,
    /// The least and the greatest step; `[0, ∞]` for none.
    pub limits: [f32; 2],
}

impl TimeStep<'_> {
    /// Returns g and β.
    pub fn forward(&self, a: &Tensor) -> Result<[Tensor; 2]> {
        self.check(a)?;
        if a.device().is_cpu() { cpu::forward(self, a) } else { gpu::forward(self, a) }
    }

    /// The backward, from the gradients of g and β.
    pub fn backward(&self, a: &Tensor, [dg, dbeta]: [&Tensor; 2], grads: &DecayGrads) -> Result<()> {
        let heads = self.a_log.len();
        self.check(a)?
            .dense("dg", dg, DType::F32, [a.height(), heads])?
            .dense("dbeta", dbeta, DType::F32, [a.height(), heads])?
            .activation("da", grads.da, a.shape())?
            .parameter("da_log", grads.da_log, heads)?
            .parameter("ddt_bias", grads.ddt_bias, heads)?;
        let backward = if a.device().is_cpu() { cpu::backward } else { gpu::backward };
        backward(self, a, [dg, dbeta], grads)
    }

    fn check<'x>(&self, a: &'x Tensor) -> Result<Check<'x>> {
        let check = Check::new("time_step", a);
        let heads = self.a_log.len();
        let [least, most] = self.limits;
        check.that(heads > 0 && least <= most, || format!("{heads} heads with steps from {least} to {most}"))?;
        check.activation("a", a, [a.height(), padded(heads)])?;
        check.parameter("a_log", self.a_log, heads)?.parameter("dt_bias", self.dt_bias, heads)?;
        Ok(check)
    }
}
