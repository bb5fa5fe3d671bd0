//! The loss and its gradient, in one pass over the logits.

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

impl CrossEntropy {
    /// Adds the loss, summed over the counted tokens, to the one element of `total`.
    ///
    /// `targets` is I32 `[tokens, 1]`. A target outside the vocabulary, such as −1, is not counted: it has no loss,
    /// and its row's gradient is zero.
    pub fn run(&self, logits: &Tensor, targets: &Tensor, total: &Tensor) -> Result<()> {
        let vocab = self.vocab;
        Check::new("cross_entropy", logits)
            .that((1..1 << 30).contains(&vocab), || format!("a vocabulary of {vocab} is not supported"))?
            .activation("logits", logits, [logits.height(), padded(vocab)])?
            .dense("targets", targets, DType::I32, [logits.height(), 1])?
            .parameter("total", total, 1)?;
        let run = if logits.device().is_cpu() { cpu::run } else { gpu::run };
        run(self, logits, targets, total)
    }
}
