//! The delta rule's forget gate: the log decay of its state.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use crate::validate::Check;
use crate::{DType, Result, Tensor, padded};

/// The log decay `g = −exp(A_log) softplus(a + dt_bias)`, or `lower_bound · σ(exp(A_log) (a + dt_bias))`.
///
/// From a `[tokens, padded(heads × channels)]` to dense f32 `[tokens, heads × channels]`.
#[derive(Clone, Copy)]
pub struct Decay<'a> {
    /// The log of the decay rate, with one element per value head.
    pub a_log: &'a Tensor,
    /// The bias of a: one element per head for GDN, and for KDA one per head and key channel, padding included.
    pub dt_bias: &'a Tensor,
    /// The least log decay. Giving it selects the bounded form.
    pub lower_bound: Option<f32>,
}

/// The gradients that the decay's backward writes.
#[derive(Clone, Copy)]
pub struct DecayGrads<'a> {
    /// The gradient of a, which is overwritten, with zeros in its padding.
    pub da: &'a Tensor,
    /// The gradient of `a_log`, which is accumulated.
    pub da_log: &'a Tensor,
    /// The gradient of `dt_bias`, which is accumulated.
    pub ddt_bias: &'a Tensor,
}

impl Decay<'_> {
    /// Returns g.
    pub fn forward(&self, a: &Tensor) -> Result<Tensor> {
        self.check(a)?;
        if a.device().is_cpu() { cpu::forward(self, a) } else { gpu::forward(self, a) }
    }

    /// The backward, from g's gradient.
    pub fn backward(&self, a: &Tensor, dg: &Tensor, grads: &DecayGrads) -> Result<()> {
        self.check(a)?
            .dense("dg", dg, DType::F32, [a.height(), self.gates()])?
            .activation("da", grads.da, a.shape())?
            .parameter("da_log", grads.da_log, self.heads())?
            .parameter("ddt_bias", grads.ddt_bias, self.gates())?;
        if a.device().is_cpu() { cpu::backward(self, a, dg, grads) } else { gpu::backward(self, a, dg, grads) }
    }

    fn heads(&self) -> usize {
        self.a_log.len()
    }

    /// Gates per token, over all heads.
    fn gates(&self) -> usize {
        self.dt_bias.len()
    }

    fn check<'x>(&self, a: &'x Tensor) -> Result<Check<'x>> {
        let check = Check::new("decay", a);
        let heads = self.heads();
        let gates = self.gates();
        check.that(gates > 0 && gates.is_multiple_of(heads), || format!("{heads} heads cannot share {gates} gates"))?;
        check.activation("a", a, [a.height(), padded(gates)])?;
        check.parameter("a_log", self.a_log, heads)?.parameter("dt_bias", self.dt_bias, gates)?;
        Ok(check)
    }
}
