//! How fast the delta rule forgets.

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
    /// One element per value head.
    pub a_log: &'a Tensor,
    /// One per head for GDN; for KDA, one per head and stored key channel.
    pub dt_bias: &'a Tensor,
    /// Selects the bounded form.
    pub lower_bound: Option<f32>,
}

/// Where the decay's backward puts its results.
#[derive(Clone, Copy)]
pub struct DecayGrads<'a> {
    /// Overwritten, with zeros in its padding.
    pub da: &'a Tensor,
    /// Added to.
    pub da_log: &'a Tensor,
    /// Added to.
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
        let (check, heads, gates) = (Check::new("decay", a), self.heads(), self.gates());
        check.that(gates > 0 && gates.is_multiple_of(heads), || format!("{heads} heads cannot share {gates} gates"))?;
        check.activation("a", a, [a.height(), padded(gates)])?;
        check.parameter("a_log", self.a_log, heads)?.parameter("dt_bias", self.dt_bias, gates)?;
        Ok(check)
    }
}
