//! What is quantised: a tensor, or the result of an op that a GPU then never stores.

use crate::ops::check::Check;
use crate::ops::{Activate, Activation};
use crate::{Result, Tensor};

/// A matrix, or the way to compute one. Either gives the same bytes.
#[derive(Clone)]
pub struct Source {
    pub(super) x: Tensor,
    pub(super) producer: Producer,
}

#[derive(Clone)]
pub(super) enum Producer {
    None,
    SwiGlu,
    /// With the gradient of its result.
    SwiGluGrad(Tensor),
}

impl From<Tensor> for Source {
    fn from(x: Tensor) -> Self {
        Self { x, producer: Producer::None }
    }
}

impl Source {
    /// `silu(gate) ∘ up`, where `x` is `gate | up`. It takes one scale for all.
    pub fn swiglu(x: Tensor) -> Self {
        Self { x, producer: Producer::SwiGlu }
    }

    /// The gradient of that `x`, from `dy`. It takes one scale for all.
    pub fn swiglu_grad(x: Tensor, dy: Tensor) -> Self {
        Self { x, producer: Producer::SwiGluGrad(dy) }
    }

    pub(crate) fn shape(&self) -> [usize; 2] {
        if matches!(self.producer, Producer::SwiGlu) { self.half_shape() } else { self.x.shape() }
    }

    pub(crate) fn device(&self) -> &crate::Device {
        self.x.device()
    }

    pub(super) fn dy(&self) -> Option<&Tensor> {
        if let Producer::SwiGluGrad(dy) = &self.producer { Some(dy) } else { None }
    }

    pub(super) fn half_shape(&self) -> [usize; 2] {
        [self.x.height(), self.x.width() / 2]
    }

    pub(super) fn check(&self, check: &Check, by_blocks: bool) -> Result<()> {
        let x = &self.x;
        check.floats("x", x, x.shape())?.that(x.width().is_multiple_of(16) && x.is_vectorised(), || {
            format!("x is {x:?}, but its rows must be padded to 16 elements and aligned to 8")
        })?;
        if !matches!(self.producer, Producer::None) {
            check.that(!by_blocks, || "a block could span both halves of SwiGLU's input".into())?;
            check.activations(&[("gate", Some(&halves(x)?[0])), ("dy", self.dy())], self.half_shape())?;
        }
        Ok(())
    }

    /// The values, by the producer's own op.
    pub(super) fn stored(&self) -> Result<Tensor> {
        let [gate, up] = halves(&self.x)?;
        let swiglu = Activate { activation: Activation::Silu, z: &gate, factor: Some(&up) };
        match &self.producer {
            Producer::None => Ok(self.x.clone()),
            Producer::SwiGlu => swiglu.forward(),
            Producer::SwiGluGrad(dy) => {
                let dx = self.x.empty_like()?;
                let [dgate, dup] = halves(&dx)?;
                swiglu.backward(dy, &dgate, Some(&dup)).map(|()| dx)
            }
        }
    }
}

fn halves(x: &Tensor) -> Result<[Tensor; 2]> {
    Ok([x.columns(0..x.width() / 2)?, x.columns(x.width() / 2..x.width())?])
}
