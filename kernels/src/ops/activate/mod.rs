//! Activation functions, alone or as a gate on another tensor.

mod cpu;
mod gpu;
mod mlp;
#[cfg(test)]
mod tests;

pub use self::mlp::MlpActivation;
use crate::validate::Check;
use crate::{DType, Result, Tensor};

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
        self.weighted_forward(None)
    }

    /// Sets `dz`, and `dfactor`, which is given exactly when there is a factor.
    pub fn backward(&self, dy: &Tensor, dz: &Tensor, dfactor: Option<&Tensor>) -> Result<()> {
        self.weighted_backward(None, dy, dz, dfactor)
    }

    /// Returns y, with each row times its entry of `weights` if there are any.
    fn weighted_forward(&self, weights: Option<&Tensor>) -> Result<Tensor> {
        self.check(weights, &[])?;
        if self.z.device().is_cpu() { cpu::forward(self, weights) } else { gpu::forward(self, weights) }
    }

    fn weighted_backward(
        &self,
        weights: Option<&Tensor>,
        dy: &Tensor,
        dz: &Tensor,
        dfactor: Option<&Tensor>,
    ) -> Result<()> {
        self.check(weights, &[("dy", Some(dy)), ("dz", Some(dz)), ("dfactor", dfactor)])?
            .that(dfactor.is_some() == self.factor.is_some(), || "dfactor and the factor go together".into())?;
        let backward = if dy.device().is_cpu() { cpu::backward } else { gpu::backward };
        backward(self, weights, dy, dz, dfactor)
    }

    /// Returns the gradient of the rows' weights, which is each row of `dy` dotted with that of the unweighted y.
    fn weights_grad(&self, dy: &Tensor) -> Result<Tensor> {
        self.check(None, &[("dy", Some(dy))])?;
        let dweights = Tensor::empty(dy.device(), DType::F32, dy.height(), 1)?;
        let weights_grad = if dy.device().is_cpu() { cpu::weights_grad } else { gpu::weights_grad };
        weights_grad(self, dy, &dweights).map(|()| dweights)
    }

    fn check(&self, weights: Option<&Tensor>, others: &[(&str, Option<&Tensor>)]) -> Result<Check<'_>> {
        let check = Check::new("activate", self.z);
        check.activations(&[("z", Some(self.z)), ("factor", self.factor)], self.z.shape())?;
        check.activations(others, self.z.shape())?.row_weights(weights, self.z.height())?;
        Ok(check)
    }
}
