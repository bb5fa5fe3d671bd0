//! The LM head and its cross-entropy loss. Tensor parallelism shards the head by vocabulary.

use std::ops::Range;

use primus_rt_kernels::gemm;
use primus_rt_kernels::ops::{self, CrossEntropy};
use primus_rt_kernels::quantize::Source;
use primus_rt_kernels::{DType, Tensor, padded};

use super::embedding::NO_ROW;
use super::operands::Operands;
use super::weight::Weight;
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::options::Recompute;
use crate::params::{Declare, Dim, ParamId};
use crate::zero::WeightUse;

/// The LM head: the linear layer from the hidden state to the logits.
#[derive(Clone, Copy)]
pub(crate) struct Head {
    matrix: ParamId,
    weight: Weight,
    /// The unit that holds the matrix: the embedding's, if the two are tied.
    pub unit: usize,
    pub vocab: Dim,
}

impl Head {
    /// Declares the head's matrix, unless it is `tied` to the embedding table.
    pub fn new(declare: &mut Declare, tied: Option<ParamId>, vocab: Dim, hidden: Dim) -> Self {
        let matrix = tied.unwrap_or_else(|| declare.matrix(&[("lm_head", vocab)], hidden));
        Self { matrix, weight: Weight::from_matrix(declare, "lm_head", matrix), unit: matrix.unit, vocab }
    }

    /// Whether the cross-entropy can be fused with the head's GEMMs: without FP8, and with the whole vocabulary.
    fn fuses_loss(self) -> bool {
        self.weight.recipe().is_none() && self.vocab.size() == self.vocab.whole()
    }

    /// The number of tokens whose logits exist at once, and whether the FP8 copies of `matrix` are kept across chunks.
    ///
    /// Each chunk rereads the weight and its gradient, so chunks should be as large as memory allows.
    fn chunk(self, tape: &Tape, tokens: usize, matrix: &Operands) -> Result<(usize, bool)> {
        let device = tape.ctx.device;
        let hidden = self.weight.input_width();
        let max_logits = if device.is_cpu() { 1 << 25 } else { 1 << 31 };
        // The memory budget, in rows of bf16 logits.
        let budget = (max_logits / self.vocab.stored()).clamp(64, 8192).min(tokens).max(1);
        let Some(recipe) = self.weight.recipe() else { return Ok((budget, false)) };
        if tape.recompute() == Some(Recompute::Full) {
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
        let (divisor, keeps_copies) = match (has_small_weight, has_many_tokens) {
            // Saving activations in FP8 has freed more than the gradient's copy takes.
            (true, true) if has_one_copy && tape.recompute() == Some(Recompute::None) => (1, true),
            (true, _) if has_one_copy || has_many_tokens => (2, true),
            _ => (4, hidden * if matrix.is_compact() { 2 } else { 4 } <= budget),
        };
        Ok((budget.div_ceil(divisor).next_multiple_of(32), keeps_copies))
    }
}

/// The tokens that a micro-batch should predict, and where its loss goes.
#[derive(Clone, Copy)]
pub(crate) struct Targets<'a> {
    /// The target id of each row, or −1 if the row has no loss.
    pub ids: &'a [i32],
    /// One f32, to which the summed loss is added.
    pub loss: &'a Tensor,
    /// The factor by which the summed loss is scaled for the gradients. `None` in evaluation.
    pub gradient_scale: Option<f32>,
}

/// One micro-batch's cross-entropy, over this rank's shard of the vocabulary.
struct Loss<'a> {
    tape: &'a Tape<'a>,
    head: Head,
    targets: Targets<'a>,
    /// The target ids, on the device.
    ids: Tensor,
    /// The part of the logits' gradient that stays in f32, when the rest is quantized to FP8.
    target_grad: Option<TargetGrad>,
}

/// The logits' gradient at each row's target, which is never quantized. These entries outweigh all others, and early in
/// a run they are so alike that their rounding errors would not cancel.
struct TargetGrad {
    values: Tensor,
    /// An upper bound on the magnitude of all other entries, which sets their FP8 scale.
    bound: Tensor,
}

impl Tape<'_> {
    /// Computes the logits of this rank's shard of the vocabulary, and copies them to the host without padding.
    pub fn logits(&self, x: &Tensor, head: Head) -> Result<Vec<f32>> {
        let Head { weight, vocab, .. } = head;
        let input = weight.input(self.ctx, x.clone(), false)?;
        Ok(weight.forward(self.ctx, &input, None, None, x.dtype())?.columns(0..vocab.size())?.to_f32()?)
    }

    /// Runs the head and the cross-entropy. The logits are too large to save, so this also runs their backward, in
    /// chunks of tokens.
    pub fn head_loss(&mut self, x: Var, head: Head, targets: Targets) -> Result<()> {
        let ctx = self.ctx;
        let weight = head.weight;
        let all = self.all_gather_tp(&x.value)?;
        let loss = Loss::new(self, head, targets)?;
        let dall = targets.gradient_scale.map(|_| all.empty_like()).transpose()?;
        let matrix = weight.matrix(ctx, WeightUse::Both)?;
        let (chunk, keeps_copies) = head.chunk(self, all.height(), &matrix)?;
        let matrix = if keeps_copies && dall.is_some() { matrix.written()? } else { matrix };
        for first in (0..all.height()).step_by(chunk) {
            let rows = first..all.height().min(first + chunk);
            if let Some(dall) = dall.as_ref().filter(|_| head.fuses_loss())
                && let Some(dweight) = ctx.params.gradient(head.matrix)?
            {
                loss.add_fused(&all, dall, &dweight, rows)?;
                continue;
            }
            let x = weight.input(ctx, all.rows(rows.clone())?, dall.is_some())?;
            let x = if weight.is_trained(self) { x.written_if_free()? } else { x };
            let (logits, lse) = weight.forward_gemm(&x, &matrix, None)?.logits(head.vocab.size())?;
            let dlogits = loss.add(logits, lse, rows.clone())?;
            if let Some((dlogits, dall)) = dlogits.zip(dall.as_ref()) {
                weight.input_grad(&dlogits, &matrix, None, &dall.rows(rows)?)?;
                weight.weight_grad(ctx, &dlogits, &x, None)?;
            }
        }
        let Some(dall) = dall else { return Ok(()) };
        loss.add_target_gradients(&all, &dall)?;
        x.gradient.send(self.sequence_parallel().reduce_scatter(dall)?.wait()?)
    }
}

impl<'a> Loss<'a> {
    fn new(tape: &'a Tape, head: Head, targets: Targets<'a>) -> Result<Self> {
        let device = tape.ctx.device;
        let target_grad = head.weight.recipe().and(targets.gradient_scale).map(|scale| -> Result<_> {
            let values = Tensor::empty(device, DType::F32, targets.ids.len(), 1)?;
            Ok(TargetGrad { values, bound: Tensor::from_f32(device, DType::F32, 1, 1, &[scale])? })
        });
        let target_grad = target_grad.transpose()?;
        Ok(Self { tape, head, targets, ids: Tensor::from_i32(device, targets.ids)?, target_grad })
    }

    /// Adds the loss of these `rows`. In training it returns the gradient of their `logits`, less any [`TargetGrad`].
    ///
    /// `lse` is their log-sum-exp over this rank's shard of the vocabulary, if the GEMM has computed it.
    fn add(&self, logits: Tensor, lse: Option<Tensor>, rows: Range<usize>) -> Result<Option<Operands>> {
        let Head { weight, vocab, .. } = self.head;
        let Targets { loss, gradient_scale, .. } = self.targets;
        let op = CrossEntropy { vocab: vocab.size(), gradient_scale };
        let ids = &self.ids.rows(rows.clone())?;
        // The padding's logits are zero, which is also their gradient, so the kernel can skip them.
        let used = || logits.columns(0..padded(vocab.size()));
        let lse = match lse {
            None if vocab.size() < vocab.whole() => Some(lse_of(op, &used()?)?),
            fused => fused,
        };
        let lse = lse.map(|lse| self.tape.all_gather_tp(&lse)).transpose()?;
        let shard = lse.as_ref().map(|lse| (vocab.entries().start, lse));
        if let Some(TargetGrad { values, bound }) = &self.target_grad {
            let others = Source::cross_entropy_grad(op, &logits, shard, ids, loss, &values.rows(rows)?)?;
            // The quantized gradient can then reuse the logits' memory.
            drop(logits);
            return weight.quantize_bounded_gradient(self.tape.ctx, others, bound).map(Some);
        }
        match shard {
            Some((first, lse)) => op.run_part(&used()?, first, lse, ids, loss)?,
            None => op.run(&used()?, ids, loss)?,
        }
        gradient_scale.map(|_| weight.output_gradient(self.tape.ctx, logits)).transpose()
    }

    /// Adds the loss of these `rows` of `x`, and computes `dx` and `dweight`, with the loss fused into the GEMMs.
    fn add_fused(&self, x: &Tensor, dx: &Tensor, dweight: &Tensor, rows: Range<usize>) -> Result<()> {
        let Head { matrix, vocab, .. } = self.head;
        let Targets { loss, gradient_scale, .. } = self.targets;
        let used = |matrix: &Tensor| matrix.rows(0..padded(vocab.size()));
        let head = gemm::Head {
            x: &x.rows(rows.clone())?,
            weight: &used(&self.tape.ctx.params.weight(matrix)?)?,
            dx: &dx.rows(rows.clone())?,
            dweight: &used(dweight)?,
        };
        Ok(head.cross_entropy(CrossEntropy { vocab: vocab.size(), gradient_scale }, &self.ids.rows(rows)?, loss)?)
    }

    /// Backpropagates the [`TargetGrad`]. It has one entry in each row, so its two GEMMs are embedding lookups.
    fn add_target_gradients(&self, x: &Tensor, dx: &Tensor) -> Result<()> {
        let Some(TargetGrad { values, .. }) = &self.target_grad else { return Ok(()) };
        let params = self.tape.ctx.params;
        let held = self.head.vocab.entries();
        let row = |&id: &i32| if held.contains(&(id as usize)) { id - held.start as i32 } else { NO_ROW };
        let rows: Vec<_> = self.targets.ids.iter().map(row).collect();
        ops::add(&ops::scale_rows(&ops::embed(&params.weight(self.head.matrix)?, &rows, 1.0)?, values)?, dx)?;
        let Some(dweight) = params.gradient(self.head.matrix)? else { return Ok(()) };
        Ok(ops::embed_backward(&ops::scale_rows(x, values)?, &rows, 1.0, None, &dweight)?)
    }
}

/// `[1, rows]`: the log-sum-exp (LSE) of each row of `logits`.
fn lse_of(op: CrossEntropy, logits: &Tensor) -> Result<Tensor> {
    let lse = Tensor::empty(logits.device(), DType::F32, 1, logits.height())?;
    op.lse(logits, &lse)?;
    Ok(lse)
}
