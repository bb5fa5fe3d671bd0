//! The activation between an MLP's two linear layers.

use super::{Activate, Activation};
use crate::{Result, Tensor};

/// An MLP's activation as a function of z, the first layer's output. If it is gated, z is `gate | up`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MlpActivation {
    /// The function of z, or of its gate.
    pub function: Activation,
    /// Whether the result is `function(gate) ∘ up`.
    pub gated: bool,
}

impl MlpActivation {
    /// `silu(gate) ∘ up`.
    pub const SWIGLU: Self = Self { function: Activation::Silu, gated: true };

    /// Returns the activation of `z`.
    pub fn forward(self, z: &Tensor) -> Result<Tensor> {
        self.weighted_forward(z, None)
    }

    /// Returns the gradient of `z`, from `dy`, the gradient of its activation.
    pub fn backward(self, z: &Tensor, dy: &Tensor) -> Result<Tensor> {
        self.weighted_backward(z, None, dy)
    }

    /// Returns the activation of `z`, with each row times its entry of `weights`, dense f32 `[rows, 1]`, if there are any.
    pub(crate) fn weighted_forward(self, z: &Tensor, weights: Option<&Tensor>) -> Result<Tensor> {
        let (gate, up) = self.split(z)?;
        Activate { activation: self.function, z: &gate, factor: up.as_ref() }.weighted_forward(weights)
    }

    /// Returns the gradient of `z`, from `dy`, the gradient of [`Self::weighted_forward`].
    pub(crate) fn weighted_backward(self, z: &Tensor, weights: Option<&Tensor>, dy: &Tensor) -> Result<Tensor> {
        let dz = z.empty_like()?;
        let (gate, up) = self.split(z)?;
        let (dgate, dup) = self.split(&dz)?;
        let op = Activate { activation: self.function, z: &gate, factor: up.as_ref() };
        op.weighted_backward(weights, dy, &dgate, dup.as_ref()).map(|()| dz)
    }

    /// Returns the gradient of the weights of [`Self::weighted_forward`].
    pub(crate) fn weights_grad(self, z: &Tensor, dy: &Tensor) -> Result<Tensor> {
        let (gate, up) = self.split(z)?;
        Activate { activation: self.function, z: &gate, factor: up.as_ref() }.weights_grad(dy)
    }

    /// How many times wider z is than its activation.
    pub(crate) fn parts(self) -> usize {
        if self.gated { 2 } else { 1 }
    }

    /// The columns of `z` that the function takes, and the up projection if there is one.
    pub(crate) fn split(self, z: &Tensor) -> Result<(Tensor, Option<Tensor>)> {
        let width = z.width() / self.parts();
        Ok((z.columns(0..width)?, self.gated.then(|| z.columns(width..z.width())).transpose()?))
    }
}
