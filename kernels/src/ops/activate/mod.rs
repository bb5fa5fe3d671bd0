//! Activation functions, alone or as a gate on another tensor.

mod cpu;
mod gpu;
mod mlp;
#[cfg(test)]
mod tests;

pub use self::mlp::MlpActivation;
use crate::validate::Check;
use crate::{Result, Tensor};

/// An elementwise activation function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// SiLU: `z σ(z)`.
    Silu,
    /// The sigmoid `σ(z)`. It is not zero at zero, so without a factor it fills the padding.
    Sigmoid,
    /// GELU in GPT-2's tanh form.
    GeluTanh,
    /// The exact GELU: `z Φ(z)`, where Φ is the standard normal distribution function.
    Gelu,
    /// ReLU: `max(z, 0)`.
    Relu,
    /// Squared ReLU: `max(z, 0)²`.
    ReluSquared,
}

/// An activation, optionally gated: `y = activation(z) ∘ factor`. With SiLU and a factor, that is SwiGLU.
#[derive(Clone, Copy)]
pub struct Activate<'a> {
    /// The function that is applied to z.
    pub activation: Activation,
    /// The pre-activation, `[tokens, width]`.
    pub z: &'a Tensor,
    /// The factor, in the shape of z; 1 if absent.
    pub factor: Option<&'a Tensor>,
}

impl Activate<'_> {
    /// Returns y.
    pub fn forward(&self) -> Result<Tensor> {
        self.check(&[])?;
        if self.z.device().is_cpu() { cpu::forward(self) } else { gpu::forward(self) }
    }

    /// Sets `dz`, and `dfactor`, which is given exactly when there is a factor.
    pub fn backward(&self, dy: &Tensor, dz: &Tensor, dfactor: Option<&Tensor>) -> Result<()> {
        self.check(&[("dy", Some(dy)), ("dz", Some(dz)), ("dfactor", dfactor)])?
            .that(dfactor.is_some() == self.factor.is_some(), || "dfactor and the factor go together".into())?;
        if dy.device().is_cpu() { cpu::backward(self, dy, dz, dfactor) } else { gpu::backward(self, dy, dz, dfactor) }
    }

    fn check(&self, others: &[(&str, Option<&Tensor>)]) -> Result<Check<'_>> {
        let check = Check::new("activate", self.z);
        check.activations(&[("z", Some(self.z)), ("factor", self.factor)], self.z.shape())?;
        check.activations(others, self.z.shape())?;
        Ok(check)
    }
}
