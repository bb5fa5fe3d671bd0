//! The short depthwise causal convolution in front of a recurrent mixer, and the gated one that is a mixer itself.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use super::Sequences;
use crate::quantize::Output;
use crate::validate::Check;
use crate::{DType, Result, Tensor};

/// The most tokens that the convolution may span.
pub const MAX_CONV_WIDTH: usize = 16;

/// The convolution `y[t] = silu(bias + Σj weight[j] ∘ x[t − width + 1 + j])` per channel, over the tokens of t's own
/// document.
///
/// With a gate, x is `a | b`, twice as wide as y. The filter then reads `a ∘ b`, and the gate replaces the SiLU:
/// `y = gate ∘ (bias + conv(a ∘ b))`.
#[derive(Clone, Copy)]
pub struct CausalConv<'a> {
    /// The filters, `[channels, width]`. Without them, only the SiLU is left.
    pub weight: Option<&'a Tensor>,
    /// The bias, with one element per channel.
    pub bias: Option<&'a Tensor>,
    /// The sequences, which say where documents start.
    pub sequences: &'a Sequences,
    /// The inputs just before each sequence, for sequences that continue earlier tokens:
    /// `[sequences × (width − 1), x.width()]`. Inputs of other documents are not read.
    pub history: Option<&'a Tensor>,
    /// The factor on the output, in the shape of y.
    pub gate: Option<&'a Tensor>,
}

/// The gradients that the convolution's backward writes.
#[derive(Clone, Copy)]
pub struct ConvGrads<'a> {
    /// The input's gradient, which is overwritten.
    pub dx: &'a Output,
    /// The history's gradient, which is overwritten; given exactly when there is a history.
    pub dhistory: Option<&'a Tensor>,
    /// The weight's gradient, which is accumulated; given exactly when there is a weight.
    pub dweight: Option<&'a Tensor>,
    /// The bias's gradient, which is accumulated; given exactly when there is a bias.
    pub dbias: Option<&'a Tensor>,
    /// The gate's gradient, which is overwritten; given exactly when there is a gate.
    pub dgate: Option<&'a Output>,
}

impl CausalConv<'_> {
    /// Returns y.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.check(x)?;
        if x.device().is_cpu() { cpu::forward(self, x) } else { gpu::forward(self, x) }
    }

    /// The backward, from y's gradient.
    pub fn backward(&self, x: &Tensor, dy: &Tensor, grads: &ConvGrads) -> Result<()> {
        let check = self.check(x)?;
        grads.dx.check(&check, "dx", x.shape())?;
        check
            .that(grads.dgate.is_some() == self.gate.is_some(), || "dgate and the gate go together".into())?
            .activation("dy", dy, [x.height(), self.channels(x)])?;
        grads.dgate.map(|dgate| dgate.check(&check, "dgate", dy.shape())).transpose()?;
        check
            .that(grads.dhistory.is_some() == self.history.is_some(), || "dhistory and history go together".into())?
            .activations(&[("dhistory", grads.dhistory)], self.history_shape(x))?;
        for (name, gradient, parameter) in [("dweight", grads.dweight, self.weight), ("dbias", grads.dbias, self.bias)]
        {
            check
                .that(gradient.is_some() == parameter.is_some(), || format!("{name} and its parameter go together"))?;
            gradient.zip(parameter).map(|(gradient, of)| check.parameter(name, gradient, of.len())).transpose()?;
        }
        if !x.device().is_cpu() {
            return gpu::backward(self, x, dy, grads);
        }
        cpu::backward(self, x, dy, grads)?;
        [grads.dx].into_iter().chain(grads.dgate).try_for_each(Output::quantize)
    }

    fn width(&self) -> usize {
        self.weight.map_or(1, Tensor::width)
    }

    /// The number of channels of the filter and of y.
    fn channels(&self, x: &Tensor) -> usize {
        self.gate.map_or(x.width(), Tensor::width)
    }

    fn history_shape(&self, x: &Tensor) -> [usize; 2] {
        [self.sequences.count() * (self.width() - 1), x.width()]
    }

    fn check<'x>(&self, x: &'x Tensor) -> Result<Check<'x>> {
        let check = Check::new("causal_conv", x);
        let tokens = self.sequences.tokens();
        let width = self.width();
        let channels = self.channels(x);
        check.activation("x", x, [tokens, if self.gate.is_some() { 2 * channels } else { channels }])?;
        check.activations(&[("gate", self.gate)], [tokens, channels])?;
        check.dense("positions", self.sequences.positions(), DType::I32, [tokens, 1])?;
        check.that((1..=MAX_CONV_WIDTH).contains(&width), || format!("a width of {width} is not supported"))?;
        self.weight.map(|weight| check.dense("weight", weight, DType::F32, [channels, width])).transpose()?;
        self.bias.map(|bias| check.parameter("bias", bias, channels)).transpose()?;
        check.activations(&[("history", self.history)], self.history_shape(x))?;
        let complete = self.history.is_some() || width == 1 || !self.sequences.continues();
        check.that(complete, || "a sequence that begins inside a document needs a history".into())?;
        Ok(check)
    }
}
