//! An LM head's forward and backward, as the checks and tests of its kernels run them.

use crate::gemm::{Gemm, HeadLoss, LogitsGrad, TeacherLoss};
use crate::ops::CrossEntropy;
use crate::{Error, Result, Tensor};

/// A linear layer whose output is a whole vocabulary's logits. `dx` is set, and `dweight` is added to.
#[derive(Clone, Copy)]
pub(crate) struct Head<'a> {
    pub x: &'a Tensor,
    pub weight: &'a Tensor,
    pub dx: &'a Tensor,
    pub dweight: &'a Tensor,
}

impl Head<'_> {
    /// Adds the `loss` to `total`, and runs the layer's backward.
    pub fn cross_entropy(self, loss: CrossEntropy, targets: &Tensor, total: &Tensor) -> Result<()> {
        self.run(loss, targets, total, None)
    }

    /// As [`Self::cross_entropy`], with any `teacher`'s term.
    pub fn run(self, loss: CrossEntropy, targets: &Tensor, total: &Tensor, teacher: Option<TeacherLoss>) -> Result<()> {
        let Self { x, weight, dx, dweight } = self;
        let loss = HeadLoss { cross_entropy: loss, first_class: None, targets, total, teacher, at_targets: None };
        let gradient = loss.run(Gemm::forward(x, weight), |lse| Ok::<_, Error>(lse.clone()))?;
        let Some(LogitsGrad { values, factors }) = gradient else { return Ok(()) };
        let values = &values.stored()?;
        Gemm::input_grad(values, weight).store(dx)?;
        factors.scale_input_grad(dx)?;
        Gemm::weight_grad(values, factors.scaled_input(x)?.as_ref().unwrap_or(x)).add_to(dweight)
    }
}
