//! The LM head's GEMMs, with the softmax as their epilogue.

use super::{Gemm, hopper, run};
use crate::ops::{CrossEntropy, scale_rows, scale_rows_in_place};
use crate::{DType, Error, Result, Tensor};

/// A linear layer whose output is a whole vocabulary's logits.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    /// The input, `[tokens, hidden]`.
    pub x: &'a Tensor,
    /// The weight, `[padded(vocab), hidden]`.
    pub weight: &'a Tensor,
    /// The input's gradient, which is set.
    pub dx: &'a Tensor,
    /// The weight's gradient, which is added to.
    pub dweight: &'a Tensor,
}

impl Head<'_> {
    /// Runs [`CrossEntropy::run`] on `x weightᵀ`, and then the layer's backward.
    pub fn cross_entropy(self, loss: CrossEntropy, targets: &Tensor, total: &Tensor) -> Result<()> {
        let Self { x, weight, dx, dweight } = self;
        let scale = loss.gradient_scale.ok_or_else(|| Error::argument("cross_entropy", "a head needs a gradient"))?;
        let inputs = Gemm::forward(x, weight).inputs()?;
        let logits = &Tensor::empty(x.device(), x.dtype(), inputs.m, inputs.n)?;
        if !hopper::fuses_epilogue(&inputs) {
            run(&inputs, logits, false)?;
            loss.run(logits, targets, total)?;
            Gemm::input_grad(logits, weight).store(dx)?;
            return Gemm::weight_grad(logits, x).add_to(dweight);
        }
        loss.check(logits)?.dense("targets", targets, DType::I32, [inputs.m, 1])?.parameter("total", total, 1)?;
        // The logits' gradient is each row of `logits` times its factor, which is applied to the far smaller matrices.
        let factors = &hopper::exponentials_and_loss(&inputs, loss.vocab, scale, targets, total, logits)?;
        Gemm::input_grad(logits, weight).store(dx)?;
        scale_rows_in_place(dx, factors)?;
        Gemm::weight_grad(logits, &scale_rows(x, factors)?).add_to(dweight)
    }
}

impl Gemm<'_> {
    /// Runs the GEMM, and returns the logits. Where fusing it into the epilogue is faster, it also returns f32
    /// `[1, tokens]`: each row's log-sum-exp over its first `vocab` columns.
    pub fn logits(self, vocab: usize) -> Result<(Tensor, Option<Tensor>)> {
        let inputs = self.inputs()?;
        let logits = Tensor::empty(inputs.device(), inputs.dtype(), inputs.m, inputs.n)?;
        // In bf16, the library's GEMM and a separate log-sum-exp kernel are as fast as the fused one.
        if !(inputs.is_fp8() && hopper::fuses_epilogue(&inputs) && self.groups.is_none() && vocab <= inputs.n) {
            return run(&inputs, &logits, false).map(|()| (logits, None));
        }
        inputs.check_out(&logits, false)?;
        let lse = hopper::logits_and_lse(&inputs, vocab, &logits)?;
        Ok((logits, Some(lse)))
    }
}
