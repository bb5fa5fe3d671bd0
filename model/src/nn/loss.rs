//! From the stream to the loss. Tensor parallelism cuts the head by the vocabulary.

use std::ops::Range;

use primus_rt_kernels::ops::{self, CrossEntropy};
use primus_rt_kernels::{DType, Tensor, padded};

use super::embedding::NO_ROW;
use super::weight::{Operands, Weight};
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::options::Recompute;
use crate::params::{Declare, Dim, ParamId};
use crate::zero::WeightUse;

#[derive(Clone, Copy)]
pub(crate) struct Head {
    matrix: ParamId,
    weight: Weight,
    /// The block that holds the weight.
    pub block: usize,
    pub vocab: Dim,
}

impl Head {
    /// It has a matrix of its own, unless it is `tied` to a table.
    pub fn new(declare: &mut Declare, tied: Option<ParamId>, vocab: Dim, hidden: Dim) -> Self {
        let matrix = tied.unwrap_or_else(|| declare.matrix(&[("lm_head", vocab)], hidden));
        Self { matrix, weight: Weight::sharing(declare, "lm_head", matrix), block: matrix.unit, vocab }
    }

    fn is_plain_and_whole(self) -> bool {
        self.weight.mode().is_none() && self.vocab.size() == self.vocab.whole()
    }

    /// How many tokens' logits exist at once, and whether there is room to keep the `matrix`'s quantized copies for them all.
    /// Each chunk rereads the weight and its gradient, so it should be large.
    fn chunk(self, tape: &Tape, tokens: usize, matrix: &Operands) -> Result<(usize, bool)> {
        let (device, hidden) = (tape.shards.device(), self.weight.inputs());
        let logits = if device.is_cpu() { 1 << 25 } else { 1 << 31 };
        let room = (logits / self.vocab.stored()).clamp(64, 8192).min(tokens).max(1);
        if self.weight.mode().is_none() {
            return Ok((room, false));
        }
        if tape.recompute == Some(Recompute::Full) {
            // The pool gets the room in one piece, as in bf16, so that the backward's large tensors can reuse it.
            drop(Tensor::empty(device, DType::Bf16, room, self.vocab.stored())?);
        }
        // Quantized copies share it. The gradient's are as large as the logits, and the weight's as `hidden` rows of them,
        // or in bf16 twice that. Those may lie outside it only where they are small beside it, and it is small beside the activations.
        let (shares, keeps_copies) = if 4 * hidden <= room && 4 * room <= tokens {
            (2, true)
        } else {
            (4, hidden * if matrix.is_compact() { 2 } else { 4 } <= room)
        };
        Ok((room.div_ceil(shares).next_multiple_of(32), keeps_copies))
    }
}

/// What a micro-batch should predict, and what becomes of its loss.
#[derive(Clone, Copy)]
pub(crate) struct Targets<'a> {
    pub ids: &'a [i32],
    /// The summed loss is added to this one f32.
    pub loss: &'a Tensor,
    /// Gradients are those of this multiple of the summed loss. Evaluation has none.
    pub gradient_scale: Option<f32>,
}

/// A micro-batch's cross-entropy, on this rank's classes.
struct Loss<'a> {
    tape: &'a Tape<'a>,
    head: Head,
    targets: Targets<'a>,
    ids: Tensor,
    /// Present if the logits' gradient is quantized.
    apart: Option<TargetGrad>,
}

/// The gradient's entries at the targets, which are not quantized. They outweigh all others, and are so alike early in a
/// run that their rounding errors would not cancel.
struct TargetGrad {
    at_targets: Tensor,
    /// What no other entry exceeds.
    bound: Tensor,
}

impl Tape<'_> {
    /// This rank's unpadded logits, on the host.
    pub fn logits(&self, x: &Tensor, head: Head) -> Result<Vec<f32>> {
        let (Head { weight, vocab, .. }, shards) = (head, self.shards);
        let (input, matrix) = (weight.input(shards, x.clone(), false)?, weight.matrix(shards, WeightUse::Forward)?);
        Ok(weight.forward(shards, &input, &matrix, x.dtype())?.columns(0..vocab.size())?.to_f32()?)
    }

    /// The head and its cross-entropy. Logits are too large to keep, so both gradients are made here, chunk by chunk.
    pub fn head_loss(&mut self, x: Var, head: Head, targets: Targets) -> Result<()> {
        let (weight, shards, all) = (head.weight, self.shards, self.gather_rows(&x.value)?);
        let (loss, dall) =
            (Loss::new(self, head, targets)?, targets.gradient_scale.map(|_| all.empty_like()).transpose()?);
        let matrix = weight.matrix(shards, WeightUse::Both)?;
        let (chunk, keeps_copies) = head.chunk(self, all.height(), &matrix)?;
        let matrix = if keeps_copies && dall.is_some() { matrix.written()? } else { matrix };
        for first in (0..all.height()).step_by(chunk) {
            let rows = first..all.height().min(first + chunk);
            if let Some(dall) = dall.as_ref().filter(|_| head.is_plain_and_whole()) {
                loss.add_with_products(&all, dall, rows)?;
                continue;
            }
            let x = weight.input(shards, all.rows(rows.clone())?, dall.is_some())?;
            let x = if dall.is_some() { x.written_if_free()? } else { x };
            let dlogits = loss.add(weight.forward(shards, &x, &matrix, all.dtype())?, rows.clone())?;
            if let Some((dlogits, dall)) = dlogits.zip(dall.as_ref()) {
                weight.input_grad(&dlogits, &matrix, &dall.rows(rows)?)?;
                weight.weight_grad(shards, &dlogits, &x)?;
            }
        }
        let Some(dall) = dall else { return Ok(()) };
        loss.add_targets_gradients(&all, &dall)?;
        x.gradient.send(self.sequence_cut().scatter(dall)?.wait()?)
    }
}

impl<'a> Loss<'a> {
    fn new(tape: &'a Tape, head: Head, targets: Targets<'a>) -> Result<Self> {
        let device = tape.shards.device();
        let apart = head.weight.mode().and(targets.gradient_scale).map(|scale| -> Result<_> {
            let at_targets = Tensor::empty(device, DType::F32, targets.ids.len(), 1)?;
            Ok(TargetGrad { at_targets, bound: Tensor::from_f32(device, DType::F32, 1, 1, &[scale])? })
        });
        Ok(Self { tape, head, targets, ids: Tensor::from_i32(device, targets.ids)?, apart: apart.transpose()? })
    }

    /// Adds the loss of these `rows`. In training it returns the gradient of their `logits`, but for what is kept apart.
    fn add(&self, logits: Tensor, rows: Range<usize>) -> Result<Option<Operands>> {
        let (Head { weight, vocab, .. }, Targets { loss, gradient_scale, .. }) = (self.head, self.targets);
        let (op, ids) = (CrossEntropy { vocab: vocab.size(), gradient_scale }, &self.ids.rows(rows.clone())?);
        // The logits of padding rows are zero, and so are their own gradient.
        let used = || logits.columns(0..padded(vocab.size()));
        let log_sums = (vocab.size() < vocab.whole()).then(|| self.log_sums_of_all(op, &used()?)).transpose()?;
        let part = log_sums.as_ref().map(|log_sums| (vocab.entries().start, log_sums));
        if let Some(TargetGrad { at_targets, bound }) = &self.apart {
            let others = op.run_deferred(&logits, part, ids, loss, &at_targets.rows(rows)?)?;
            // Their gradient may then take their place.
            drop(logits);
            return weight.bounded_gradient(others, bound).map(Some);
        }
        match part {
            Some((first, log_sums)) => op.run_part(&used()?, first, log_sums, ids, loss)?,
            None => op.run(&used()?, ids, loss)?,
        }
        gradient_scale.map(|_| weight.output_gradient(self.tape.shards, logits)).transpose()
    }

    /// Adds the loss of these `rows` of `x`, and makes both gradients.
    fn add_with_products(&self, x: &Tensor, dx: &Tensor, rows: Range<usize>) -> Result<()> {
        let (Head { matrix, vocab, .. }, Targets { loss, gradient_scale, .. }) = (self.head, self.targets);
        let (shards, used) = (self.tape.shards, |matrix: Tensor| matrix.rows(0..padded(vocab.size())));
        let head = ops::Head {
            x: &x.rows(rows.clone())?,
            weight: &used(shards.weight(matrix)?)?,
            dx: &dx.rows(rows.clone())?,
            dweight: &used(shards.gradient(matrix)?)?,
        };
        Ok(CrossEntropy { vocab: vocab.size(), gradient_scale }.run_with_head(&head, &self.ids.rows(rows)?, loss)?)
    }

    fn log_sums_of_all(&self, op: CrossEntropy, logits: &Tensor) -> Result<Tensor> {
        let log_sums = Tensor::empty(logits.device(), DType::F32, 1, logits.height())?;
        op.log_sums(logits, &log_sums)?;
        self.tape.gather_rows(&log_sums)
    }

    /// What was kept apart has one entry in each row, so its two products are lookups.
    fn add_targets_gradients(&self, x: &Tensor, dx: &Tensor) -> Result<()> {
        let Some(TargetGrad { at_targets, .. }) = &self.apart else { return Ok(()) };
        let (shards, matrix, held) = (self.tape.shards, self.head.matrix, self.head.vocab.entries());
        let row = |&id: &i32| if held.contains(&(id as usize)) { id - held.start as i32 } else { NO_ROW };
        let rows: Vec<_> = self.targets.ids.iter().map(row).collect();
        ops::add(&ops::scale_rows(&ops::embed(&shards.weight(matrix)?, &rows)?, at_targets)?, dx)?;
        Ok(ops::embed_backward(&ops::scale_rows(x, at_targets)?, &rows, None, &shards.gradient(matrix)?)?)
    }
}
