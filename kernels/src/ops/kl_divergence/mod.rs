//! Distillation's loss: the KL divergence from a teacher's softmax, and the gradient of the student's whole objective.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use super::CrossEntropy;
use crate::device::meta::Cost;
use crate::validate::Check;
use crate::{DType, Result, Tensor, padded};

/// The log-sum-exp of no classes. It is finite, so that differences are too.
const EMPTY_LSE: f32 = -1e30;

/// `temperature² × KL(teacher ‖ student)`, between the softmaxes of both models' logits over the temperature.
#[derive(Clone, Copy, Debug)]
pub struct KlDivergence {
    /// The number of leading columns that are classes of both models. A shard of a vocabulary may have none.
    pub shared: usize,
    /// The temperature.
    pub temperature: f32,
    /// The multiple of the summed divergence whose gradient is wanted.
    pub gradient_scale: f32,
}

/// What [`KlDivergence::run`] reads, for one shard of the vocabulary.
#[derive(Clone, Copy)]
pub(crate) struct KlInputs<'a> {
    /// The student's logits, which are overwritten with their gradient.
    pub logits: &'a Tensor,
    pub teacher_logits: &'a Tensor,
    /// The student's and the teacher's [`KlDivergence::lse`] of every shard, dense f32 `[shards, tokens]`.
    pub lse: [&'a Tensor; 2],
    pub targets: &'a Tensor,
    /// The first of the student's classes in this shard, and their number.
    pub classes: [usize; 2],
    /// The result of [`CrossEntropy::run_without_gradient`], whose gradient is added.
    pub softmax: &'a Tensor,
    /// That gradient's entry at each row's target, unless those are left out.
    pub at_targets: Option<&'a Tensor>,
}

impl KlDivergence {
    /// Returns f32 `[1, tokens]`: the log-sum-exp of each row's shared logits over the temperature.
    pub(crate) fn lse(&self, logits: &Tensor) -> Result<Tensor> {
        let lse = Tensor::empty(logits.device(), DType::F32, 1, logits.height())?;
        if self.shared == 0 {
            lse.write_f32(&vec![EMPTY_LSE; lse.len()])?;
        } else {
            let shared = logits.columns(0..padded(self.shared))?;
            CrossEntropy::new(self.shared, None).scaled_lse(&shared, self.temperature.recip(), &lse)?;
        }
        Ok(lse)
    }

    /// Adds this shard's part of the divergence to the one element of `total`, and writes the gradient. A row with a
    /// negative target has neither.
    pub(crate) fn run(&self, inputs: &KlInputs, total: &Tensor) -> Result<()> {
        let &KlInputs { logits, teacher_logits, lse, targets, classes: [_, vocab], softmax, at_targets } = inputs;
        let tokens = logits.height();
        let check = Check::new("kl_divergence", logits);
        check.activations(&[("logits", Some(logits)), ("teacher", Some(teacher_logits))], [tokens, padded(vocab)])?;
        check.that(self.shared <= vocab, || format!("{vocab} classes cannot hold {} shared ones", self.shared))?;
        check.dense("targets", targets, DType::I32, [tokens, 1])?.dense("softmax", softmax, DType::F32, [tokens, 2])?;
        for each in lse {
            check.dense("lse", each, DType::F32, [lse[0].height().max(1), tokens])?;
        }
        at_targets.map(|at_targets| check.dense("at_targets", at_targets, DType::F32, [tokens, 1])).transpose()?;
        check.parameter("total", total, 1)?;
        let _cost = logits.device().costs(|| Cost::Bytes(3 * logits.bytes()));
        if logits.device().is_cpu() { cpu::run(self, inputs, total) } else { gpu::run(self, inputs, total) }
    }
}
