//! RMSNorm and LayerNorm, fused with a residual sum before or after them, with a gate, or with RoPE.

mod cpu;
mod gpu;
mod rotated;
mod split;
#[cfg(test)]
mod tests;

pub use self::split::SplitNorm;
use super::{Activation, add_column_sums};
use crate::quantize::Output;
use crate::validate::Check;
use crate::{DType, Result, Tensor};

/// The most channels that one norm may span.
pub const MAX_NORM_WIDTH: usize = 32768;

/// A factor `activation(z)` on a norm's output or input.
#[derive(Clone, Copy)]
pub struct Gate<'a> {
    /// The gate's pre-activation, in the shape of x.
    pub z: &'a Tensor,
    /// The function that is applied to z.
    pub activation: Activation,
    /// Whether the gate multiplies x, as in Mamba2, and not the norm's output. Then there is no residual sum.
    pub before_norm: bool,
}

/// An RMSNorm or LayerNorm: `y = factor (weight_offset + weight) ∘ x / sqrt(mean(x²) + eps)`, then plus the bias or
/// times the gate.
///
/// x is `[tokens, heads × stored]`, and each head is normalized alone.
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    /// The weight: `stored` elements that all heads share, or `heads × stored`.
    pub weight: &'a Tensor,
    /// A constant added to the weight: 1 in families that store their norms' weights around zero, and otherwise 0.
    pub weight_offset: f32,
    /// A constant factor on the output. It must be 1 in a LayerNorm.
    pub factor: f32,
    /// The number of channels in a head, without padding.
    pub width: usize,
    /// The number of channels in a head, with padding: a multiple of 16.
    pub stored: usize,
    /// The epsilon that is added to the mean square.
    pub eps: f32,
    /// The bias. Giving it makes this a LayerNorm, which first subtracts the mean from x. Then there is one head, its
    /// padding comes last, and there is no gate.
    pub bias: Option<&'a Tensor>,
    /// The gate of a recurrent mixer's output.
    pub gate: Option<Gate<'a>>,
}

/// The gradients that a norm's backward reads and writes.
#[derive(Clone, Copy)]
pub struct NormGrads<'a> {
    /// The output's gradient.
    pub dy: &'a Tensor,
    /// The gradient that reaches x along the residual stream, past the norm. It is included in `dx`.
    pub bypass: Option<&'a Tensor>,
    /// The input's gradient, which is overwritten. It must not share a buffer with `dy` or `bypass`.
    pub dx: &'a Output,
    /// The gradient of the gate's z, which is overwritten; given exactly when there is a gate.
    pub dz: Option<&'a Output>,
    /// The weight's gradient, which is accumulated.
    pub dweight: &'a Tensor,
    /// The bias's gradient, which is accumulated; given exactly when there is a bias.
    pub dbias: Option<&'a Tensor>,
}

impl Norm<'_> {
    /// Returns y.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.run(x, None).map(|(_, y)| y)
    }

    /// Returns `x + addend`, rounded to their dtype, and the norm of that. The sum is the backward's x.
    pub fn add_forward(&self, x: &Tensor, addend: &Tensor) -> Result<(Tensor, Tensor)> {
        self.run(x, Some(addend))
    }

    /// Writes the norm of `x + addend` to `y`, and returns that sum, which is x itself without an addend.
    pub fn forward_to(&self, x: &Tensor, addend: Option<&Tensor>, y: &Output) -> Result<Tensor> {
        let check = self.check(x, &[("addend", addend)])?;
        check.that(addend.is_none() || self.input_gate().is_none(), || "a gated input has no addend".into())?;
        y.check(&check, "y", x.shape())?;
        if !x.device().is_cpu() {
            return gpu::forward(self, x, addend, None, y);
        }
        let sum = cpu::forward(self, x, addend, None, y)?;
        y.quantize().map(|()| sum)
    }

    /// Returns `residual + y`, and never stores y. There must be no gate.
    pub fn forward_onto(&self, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
        self.check(x, &[("residual", Some(residual))])?
            .that(self.gate.is_none(), || "a gated norm is not added to a residual".into())?;
        if x.device().is_cpu() { cpu::forward_onto(self, x, residual) } else { gpu::forward_onto(self, x, residual) }
    }

    /// Returns the sum, which is x without an addend, and on a GPU each row's reciprocal RMS, from which the
    /// quantize kernel computes the norm.
    ///
    /// It must be an RMS norm of one head, with no gate or factor.
    pub(crate) fn add_and_scales(&self, x: &Tensor, addend: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        let plain = self.bias.is_none() && self.gate.is_none() && self.factor == 1.0 && self.stored == x.width();
        self.check(x, &[("addend", addend)])?.that(plain, || "only a plain RMS norm can be deferred".into())?;
        let scales = Tensor::empty(x.device(), DType::F32, x.height(), 1)?;
        let sum = match addend {
            _ if !x.device().is_cpu() => gpu::scales(self, x, addend, &scales)?,
            Some(addend) => cpu::add(x, addend)?,
            None => x.clone(),
        };
        Ok((sum, scales))
    }

    /// The backward, from the x that was normalized.
    pub fn backward(&self, x: &Tensor, grads: &NormGrads) -> Result<()> {
        self.check_backward(x, grads)?;
        if !x.device().is_cpu() {
            return gpu::backward(self, x, grads, None);
        }
        grads.dbias.map(|dbias| add_column_sums(grads.dy, dbias)).transpose()?;
        cpu::backward(self, x, grads, None)?;
        [grads.dx].into_iter().chain(grads.dz).try_for_each(Output::quantize)
    }

    fn check_backward(&self, x: &Tensor, grads: &NormGrads) -> Result<()> {
        let check = self.check(x, &[("dy", Some(grads.dy)), ("bypass", grads.bypass)])?;
        grads.dx.check(&check, "dx", x.shape())?;
        grads.dz.map(|dz| dz.check(&check, "dz", x.shape())).transpose()?;
        check
            .parameter("dweight", grads.dweight, self.weight.len())?
            .that(grads.bypass.is_none() || self.input_gate().is_none(), || "a gated input has no bypass".into())?
            .that(grads.dz.is_some() == self.gate.is_some(), || "dz and the gate go together".into())?
            .that(grads.dbias.is_some() == self.bias.is_some(), || "dbias and the bias go together".into())?;
        Ok(())
    }

    /// Returns `x + addend`, or x itself without an addend, and y.
    fn run(&self, x: &Tensor, addend: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        let y = x.empty_like()?;
        Ok((self.forward_to(x, addend, &Output::of(&y))?, y))
    }

    fn input_gate(&self) -> Option<Gate<'_>> {
        self.gate.filter(|gate| gate.before_norm)
    }

    fn check<'x>(&self, x: &'x Tensor, others: &[(&str, Option<&Tensor>)]) -> Result<Check<'x>> {
        let check = Check::new("norm", x);
        let Self { width, stored, weight, .. } = *self;
        let sized = (1..=stored).contains(&width) && stored <= MAX_NORM_WIDTH && stored.is_multiple_of(16);
        check.that(sized && x.width().is_multiple_of(stored), || {
            format!("x is {x:?}, which is no number of heads {width} wide and stored as {stored}")
        })?;
        check.parameter("weight", weight, if weight.len() == stored { stored } else { x.width() })?;
        if let Some(bias) = self.bias {
            let plain = x.width() == stored && self.gate.is_none() && self.factor == 1.0;
            check
                .that(plain, || "a LayerNorm has one head, and no gate or factor".into())?
                .parameter("bias", bias, stored)?;
        }
        let aligned = [Some(weight), self.bias].iter().flatten().all(|tensor| tensor.byte_offset().is_multiple_of(16));
        check.that(aligned, || "the weight and bias must be aligned to 16 bytes".into())?;
        check.activations(&[("x", Some(x)), ("z", self.gate.map(|gate| gate.z))], x.shape())?;
        check.activations(others, x.shape())?;
        Ok(check)
    }
}
