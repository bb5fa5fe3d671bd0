//! The short convolution in front of a recurrent mixer.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use super::Sequences;
use super::check::Check;
use crate::{DType, Result, Tensor};

/// The most tokens that the convolution may span.
pub const MAX_CONV_WIDTH: usize = 16;

/// `y[t] = silu(Σj weight[j] ∘ x[t − width + 1 + j])` per channel, over the tokens of t's own document.
#[derive(Clone, Copy)]
pub struct CausalConv<'a> {
    /// `[channels, width]`. Without it, only the SiLU is left.
    pub weight: Option<&'a Tensor>,
    /// Where documents start.
    pub sequences: &'a Sequences,
}

impl CausalConv<'_> {
    /// Returns y.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.check(x)?;
        if x.device().is_cpu() { cpu::forward(self, x) } else { gpu::forward(self, x) }
    }

    /// Sets `dx`, and adds to `dweight`, which is given exactly when there is a weight.
    pub fn backward(&self, x: &Tensor, dy: &Tensor, dx: &Tensor, dweight: Option<&Tensor>) -> Result<()> {
        let check = self.check(x)?;
        check.activation("dy", dy, x.shape())?.activation("dx", dx, x.shape())?;
        check.that(dweight.is_some() == self.weight.is_some(), || "dweight and the weight go together".into())?;
        dweight.map(|dweight| check.parameter("dweight", dweight, x.width() * self.width())).transpose()?;
        let backward = if x.device().is_cpu() { cpu::backward } else { gpu::backward };
        backward(self, x, dy, dx, dweight)
    }

    fn width(&self) -> usize {
        self.weight.map_or(1, Tensor::width)
    }

    fn check<'x>(&self, x: &'x Tensor) -> Result<Check<'x>> {
        let (check, tokens, width) = (Check::new("causal_conv", x), self.sequences.tokens(), self.width());
        check.activation("x", x, [tokens, x.width()])?;
        check.dense("positions", self.sequences.positions(), DType::I32, [tokens, 1])?;
        check.that((1..=MAX_CONV_WIDTH).contains(&width), || format!("a width of {width} is not supported"))?;
        self.weight.map(|weight| check.dense("weight", weight, DType::F32, [x.width(), width])).transpose()?;
        Ok(check)
    }
}
