//! RMS norm, fused with the residual sum before it or the gate after it.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use super::check::Check;
use crate::{Result, Tensor, padded};

/// The most channels that one norm may span.
pub const MAX_NORM_WIDTH: usize = 32768;

/// The function that a [`Gate`] applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// `z σ(z)`.
    Silu,
    /// `σ(z)`.
    Sigmoid,
}

/// A factor `activation(z)` on a norm's output.
#[derive(Clone, Copy)]
pub struct Gate<'a> {
    /// In the shape of x.
    pub z: &'a Tensor,
    /// What is applied to z.
    pub activation: Activation,
}

/// `y = weight ∘ x / sqrt(mean(x²) + eps)`, times the gate if there is one.
///
/// x is `[tokens, heads × padded(width)]`. Each head is normalised alone, and all share the weight.
#[derive(Clone, Copy)]
pub struct RmsNorm<'a> {
    /// `padded(width)` elements.
    pub weight: &'a Tensor,
    /// The channels that the mean counts.
    pub width: usize,
    /// Added to the mean square.
    pub eps: f32,
    /// The gate of a recurrent mixer's output.
    pub gate: Option<Gate<'a>>,
}

/// The gradients that a norm's backward reads and writes.
#[derive(Clone, Copy)]
pub struct NormGrads<'a> {
    /// The output's gradient.
    pub dy: &'a Tensor,
    /// What reaches x along the residual stream, past the norm. It is included in `dx`.
    pub bypass: Option<&'a Tensor>,
    /// Overwritten. It must not share a buffer with `dy` or `bypass`.
    pub dx: &'a Tensor,
    /// Overwritten; given exactly when there is a gate.
    pub dz: Option<&'a Tensor>,
    /// Added to.
    pub dweight: &'a Tensor,
}

impl RmsNorm<'_> {
    /// Returns y.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.run(x, None).map(|(_, y)| y)
    }

    /// Returns `x + addend`, rounded to their dtype, and the norm of that. The sum is the backward's x.
    pub fn add_forward(&self, x: &Tensor, addend: &Tensor) -> Result<(Tensor, Tensor)> {
        self.run(x, Some(addend))
    }

    /// The backward, from the x that was normalised.
    pub fn backward(&self, x: &Tensor, grads: &NormGrads) -> Result<()> {
        self.check(x, &[("dy", Some(grads.dy)), ("bypass", grads.bypass), ("dx", Some(grads.dx)), ("dz", grads.dz)])?
            .parameter("dweight", grads.dweight, self.weight.len())?
            .that(grads.dz.is_some() == self.gate.is_some(), || "dz and the gate go together".into())?;
        if x.device().is_cpu() { cpu::backward(self, x, grads) } else { gpu::backward(self, x, grads) }
    }

    /// Returns the sum, which is x itself without an addend, and y.
    fn run(&self, x: &Tensor, addend: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        self.check(x, &[("addend", addend)])?;
        if x.device().is_cpu() { cpu::forward(self, x, addend) } else { gpu::forward(self, x, addend) }
    }

    fn check<'x>(&self, x: &'x Tensor, others: &[(&str, Option<&Tensor>)]) -> Result<Check<'x>> {
        let check = Check::new("rms_norm", x);
        let whole_heads = (1..=MAX_NORM_WIDTH).contains(&self.width) && x.width().is_multiple_of(padded(self.width));
        check.that(whole_heads, || format!("x is {x:?}, which is no number of heads {} wide", self.width))?;
        check.parameter("weight", self.weight, padded(self.width))?;
        check.that(self.weight.byte_offset().is_multiple_of(16), || "weight must be aligned to 16 bytes".into())?;
        for &(name, tensor) in [("x", Some(x)), ("z", self.gate.map(|gate| gate.z))].iter().chain(others) {
            tensor.map(|tensor| check.activation(name, tensor, x.shape())).transpose()?;
        }
        Ok(check)
    }
}
