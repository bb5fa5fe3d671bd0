//! The loss and its gradient, in one pass over the logits; or in two, where ranks share the vocabulary.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use super::check::Check;
use crate::{DType, Result, Tensor, padded};

/// Softmax cross-entropy over the first `vocab` columns of logits `[tokens, padded(vocab)]`.
#[derive(Clone, Copy, Debug)]
pub struct CrossEntropy {
    /// The true number of classes.
    pub vocab: usize,
    /// If given, the logits are overwritten with the gradient of this multiple of the summed loss.
    pub gradient_scale: Option<f32>,
}

/// What makes logits a part of a larger vocabulary's.
#[derive(Clone, Copy)]
struct Part<'a> {
    first: usize,
    log_sums: &'a Tensor,
}

/// So that a class's number, and its distance from any target, fit an `int`.
const MOST_CLASSES: usize = 1 << 30;

impl CrossEntropy {
    /// Adds the loss, summed over the counted tokens, to the one element of `total`.
    ///
    /// `targets` is I32 `[tokens, 1]`. A target outside the vocabulary, such as −1, is not counted: it has no loss,
    /// and its row's gradient is zero.
    pub fn run(&self, logits: &Tensor, targets: &Tensor, total: &Tensor) -> Result<()> {
        self.apply(logits, None, targets, total)
    }

    /// Sets `log_sums`, dense f32 `[1, tokens]`, to each row's log-sum-exp.
    pub fn log_sums(&self, logits: &Tensor, log_sums: &Tensor) -> Result<()> {
        self.check(logits)?.dense("log_sums", log_sums, DType::F32, [1, logits.height()])?;
        let run = if logits.device().is_cpu() { cpu::log_sums } else { gpu::log_sums };
        run(self, logits, log_sums)
    }

    /// As [`Self::run`], for the classes `first..first + vocab` of a larger vocabulary. `log_sums` is dense f32
    /// `[parts, tokens]`: the [`Self::log_sums`] of every part, this one included.
    ///
    /// Only a negative target is not counted. A token's loss is added by the part that holds its target.
    pub fn run_part(
        &self,
        logits: &Tensor,
        first: usize,
        log_sums: &Tensor,
        targets: &Tensor,
        total: &Tensor,
    ) -> Result<()> {
        self.check(logits)?
            .that(first < MOST_CLASSES, || format!("a part that starts at class {first} is not supported"))?
            .dense("log_sums", log_sums, DType::F32, [log_sums.height().max(1), logits.height()])?;
        self.apply(logits, Some(Part { first, log_sums }), targets, total)
    }

    fn apply(&self, logits: &Tensor, part: Option<Part>, targets: &Tensor, total: &Tensor) -> Result<()> {
        self.check(logits)?
            .dense("targets", targets, DType::I32, [logits.height(), 1])?
            .parameter("total", total, 1)?;
        let run = if logits.device().is_cpu() { cpu::run } else { gpu::run };
        run(self, logits, part, targets, total)
    }

    fn check<'a>(&self, logits: &'a Tensor) -> Result<Check<'a>> {
        let (check, vocab) = (Check::new("cross_entropy", logits), self.vocab);
        check.that((1..MOST_CLASSES).contains(&vocab), || format!("a vocabulary of {vocab} is not supported"))?;
        check.activation("logits", logits, [logits.height(), padded(vocab)])?;
        Ok(check)
    }
}
