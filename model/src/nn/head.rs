//! The LM head, which tensor parallelism shards by vocabulary. Its losses are in `loss.rs`.

use primus_rt_kernels::{DType, Tensor};

use super::operands::Operands;
use super::weight::Weight;
use crate::autograd::Tape;
use crate::error::Result;
use crate::options::Recompute;
use crate::params::{Declare, Dim, ParamId};
use crate::zero::WeightUse;

/// The LM head: the linear layer from the hidden state to the logits.
#[derive(Clone, Copy)]
pub(crate) struct Head {
    pub(super) matrix: ParamId,
    pub(super) weight: Weight,
    /// The unit that holds the matrix: the embedding's, if the two are tied.
    pub unit: usize,
    pub vocab: Dim,
}

impl Head {
    /// Declares the head's matrix, unless it is `tied` to the embedding table.
    pub fn new(declare: &mut Declare, tied: Option<ParamId>, vocab: Dim, hidden: Dim) -> Self {
        let matrix = tied.unwrap_or_else(|| declare.matrix(&[("lm_head", vocab)], hidden));
        Self {
            matrix,
            weight: Weight::from_matrix(declare, "lm_head", matrix, [vocab, hidden]).transposing_input(true),
            unit: matrix.unit,
            vocab,
        }
    }

    /// The number of tokens whose logits exist at once, and whether the FP8 copies of `matrix` are kept across chunks.
    ///
    /// Each chunk rereads the weight and its gradient, so chunks should be as large as memory allows. They set the
    /// order of that gradient's sum, so recompute must not change them.
    pub(super) fn chunk(
        self,
        tape: &Tape,
        tokens: usize,
        matrix: &Operands,
        has_teacher: bool,
    ) -> Result<(usize, bool)> {
        let device = tape.ctx.device;
        let hidden = self.weight.input_width();
        let max_logits = if device.is_cpu() { 1 << 25 } else { 1 << 31 };
        // The memory budget, in rows of bf16 logits. Rounding it up spares a last chunk of a few tokens.
        let budget = (max_logits / self.vocab.stored()).next_multiple_of(32).clamp(64, 8192).min(tokens).max(1);
        let Some(recipe) = self.weight.recipe() else {
            // A frozen head has no gradient to reread.
            let is_frozen = tape.is_recording() && !self.weight.is_trained(tape);
            return Ok((if is_frozen { budget.min(4096) } else { budget }, false));
        };
        if tape.recompute().is_some_and(|recompute| recompute != Recompute::None) {
            // The allocator gets the budget in one piece, as in bf16, so that the backward's large tensors can reuse
            // it.
            drop(Tensor::empty(device, DType::Bf16, budget, self.vocab.stored())?);
        }
        // FP8 must not take more memory than bf16. Beside the logits, their gradient has two copies of half their size,
        // or one on Hopper. The weight's two copies take `hidden` rows, or twice that where FP8 is simulated.
        let has_one_copy = recipe.has_hopper_kernels(device);
        let has_small_weight = 4 * hidden <= budget;
        // Beside this many tokens' activations, the budget may be exceeded a little.
        let has_many_tokens = 4 * budget <= tokens;
        let (divisor, keeps_copies) = if has_one_copy && !has_teacher && hidden <= budget {
            // In training, Hopper's kernel then writes that copy itself, and there are no logits.
            (1, 2 * hidden <= budget)
        } else if has_small_weight && (has_one_copy || has_many_tokens) {
            (2, true)
        } else {
            (4, hidden * if matrix.is_compact() { 2 } else { 4 } <= budget)
        };
        Ok((budget.div_ceil(divisor).next_multiple_of(32), keeps_copies))
    }

    /// Writes the FP8 copies of `matrix`. Without recompute a step's memory peaks in the head, so keeping them for the
    /// next micro-batches costs little.
    pub(super) fn written(self, tape: &Tape, matrix: Operands) -> Result<Operands> {
        let matrix = matrix.written()?;
        let is_kept = matrix.is_compact() && tape.recompute() == Some(Recompute::None);
        if let Some(operand) = matrix.quantized.as_ref().filter(|_| is_kept) {
            tape.ctx.params.keep_operand(self.matrix, operand)?;
        }
        Ok(matrix)
    }
}

impl Tape<'_> {
    /// Computes the logits of this rank's shard of the vocabulary, and copies them to the host without padding.
    pub fn logits(&self, x: &Tensor, head: Head) -> Result<Vec<f32>> {
        let Head { weight, vocab, .. } = head;
        let input = weight.input(self.ctx, x.clone(), false)?;
        let matrix = weight.matrix(self.ctx, WeightUse::Forward)?;
        Ok(weight.forward(self.ctx, &input, &matrix, None, None, x.dtype())?.columns(0..vocab.size())?.to_f32()?)
    }
}
