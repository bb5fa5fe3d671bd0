//! The loss together with the three products of the layer that makes its logits.

use super::{CrossEntropy, hopper};
use crate::ops::linear::Fused;
use crate::ops::{linear_input_grad, linear_into, linear_weight_grad, scale_rows};
use crate::{DType, Error, Result, Tensor, padded};

/// A linear layer whose output is a whole vocabulary's logits.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    /// `[tokens, hidden]`.
    pub x: &'a Tensor,
    /// `[padded(vocab), hidden]`.
    pub weight: &'a Tensor,
    /// It is set.
    pub dx: &'a Tensor,
    /// It is added to.
    pub dweight: &'a Tensor,
}

impl CrossEntropy {
    /// As [`Self::run`] on `x weightᵀ`, followed by that product's backward.
    pub fn run_with_head(&self, head: &Head, targets: &Tensor, total: &Tensor) -> Result<()> {
        let &Head { x, weight, dx, dweight } = head;
        let scale = self.gradient_scale.ok_or_else(|| Error::argument("cross_entropy", "a head needs a gradient"))?;
        let logits = &Tensor::empty(x.device(), x.dtype(), x.height(), padded(self.vocab))?;
        if !Fused::takes(x, weight) {
            linear_into(x, weight, logits)?;
            self.run(logits, targets, total)?;
            return linear_input_grad(logits, weight, dx).and_then(|()| linear_weight_grad(logits, x, dweight));
        }
        self.check(logits)?
            .activations(&[("x", Some(x)), ("dx", Some(dx))], x.shape())?
            .activation("weight", weight, [logits.width(), x.width()])?
            .dense("targets", targets, DType::I32, [x.height(), 1])?
            .parameter("total", total, 1)?;
        let factors = &hopper::run(head, self.vocab, scale, targets, total, logits)?;
        linear_input_grad(logits, weight, dx)?;
        scale_rows::run(dx, factors, dx)?;
        linear_weight_grad(logits, &scale_rows(x, factors)?, dweight)
    }
}
