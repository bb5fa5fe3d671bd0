//! The losses of the LM head, computed in chunks of tokens so that whole logits never exist.

use std::ops::Range;

use primus_rt_kernels::gemm::{Gemm, HeadLoss, LogitsGrad, LogitsValues, QuantizedGrad, TeacherLoss};
use primus_rt_kernels::ops::{self, CrossEntropy, KlDivergence};
use primus_rt_kernels::{DType, Tensor};

use super::embedding::NO_ROW;
use super::head::Head;
use super::operands::Operands;
use super::target_rows::TargetRows;
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::objective::{Distillation, LossSums};
use crate::parallel::PendingRows;
use crate::zero::WeightUse;

/// The largest magnitude of a log-sum-exp that the FP8 scale of the logits' gradient leaves room for.
const LARGEST_LSE: f32 = 512.0;

/// What the head should predict for one micro-batch, and where its losses go.
pub(crate) struct Targets<'a> {
    /// The target id of each row, or −1 if the row has no loss.
    pub ids: &'a [i32],
    pub sums: LossSums<'a>,
    /// The factor by which the summed objective is scaled for the gradients. `None` in evaluation.
    pub gradient_scale: Option<f32>,
    /// The coefficient of the z-loss.
    pub z_loss: f32,
    pub teacher: Option<TeacherHead<'a>>,
}

/// The operands of a teacher's LM head, from which each chunk's logits are computed.
pub(crate) struct TeacherHead<'a> {
    /// The output of the teacher's final norm, for this rank's tokens.
    pub input: Tensor,
    /// The head's matrix, with the rows of the student's shard of the vocabulary.
    pub matrix: Tensor,
    pub settings: &'a Distillation,
}

/// One micro-batch's losses, over this rank's shard of the vocabulary.
struct Loss<'a> {
    tape: &'a Tape<'a>,
    head: Head,
    cross_entropy: CrossEntropy,
    sums: LossSums<'a>,
    /// The teacher, whose input has the selected rows.
    teacher: Option<TeacherHead<'a>>,
    /// The selected rows' target ids, on the device.
    ids: Tensor,
    /// The part of the logits' gradient that stays in f32, when the rest is quantized to FP8.
    target_grad: Option<TargetGrad>,
}

/// The cross-entropy's gradient at each row's target, which is never quantized. These entries outweigh all others, and
/// early in a run they are so alike that their rounding errors would not cancel.
///
/// It has one entry in each row, so its two GEMMs are embedding lookups.
struct TargetGrad {
    values: Tensor,
    /// An upper bound on the magnitude of all other entries, which sets their FP8 scale.
    bound: Tensor,
}

impl Tape<'_> {
    /// Runs the head and its losses on the rows that have a target. The logits are too large to save, so this also runs
    /// their backward.
    pub fn head_loss(&mut self, x: Var, head: Head, targets: Targets) -> Result<()> {
        let rows = TargetRows::new(targets.ids, self.ctx.device);
        let Var { value, gradient, .. } = x;
        let x = rows.select(self.all_gather_tp(&value)?)?;
        drop(value);
        let Some(dx) = Loss::new(self, head, targets, &rows)?.run(x, &rows)? else { return Ok(()) };
        gradient.send(dx.wait()?)
    }
}

impl Head {
    /// This head as a teacher's, whose final norm has given `input`. Its weights must be gathered.
    pub fn as_teacher<'a>(self, t: &Tape, input: Tensor, settings: &'a Distillation) -> Result<TeacherHead<'a>> {
        Ok(TeacherHead { input, matrix: t.ctx.params.weight(self.matrix)?, settings })
    }
}

impl<'a> Loss<'a> {
    fn new(tape: &'a Tape, head: Head, targets: Targets<'a>, rows: &TargetRows) -> Result<Self> {
        let Targets { sums, gradient_scale, z_loss, mut teacher, .. } = targets;
        let device = tape.ctx.device;
        let mut cross_entropy = CrossEntropy { z_loss, ..CrossEntropy::new(head.vocab.size(), gradient_scale) };
        let mut largest_entry = 1.0 + 2.0 * z_loss * LARGEST_LSE;
        if let Some(TeacherHead { input, settings, .. }) = &mut teacher {
            *input = rows.select(tape.all_gather_tp(input)?)?;
            cross_entropy.weight = 1.0 - settings.weight as f32;
            largest_entry += (settings.weight * (settings.temperature - 1.0)) as f32;
        }
        let target_grad = head.weight.recipe().and(gradient_scale).map(|scale| -> Result<_> {
            let values = Tensor::empty(device, DType::F32, rows.ids.len(), 1)?;
            Ok(TargetGrad { values, bound: Tensor::from_f32(device, DType::F32, 1, 1, &[scale * largest_entry])? })
        });
        let target_grad = target_grad.transpose()?;
        Ok(Self { tape, head, cross_entropy, sums, teacher, ids: Tensor::from_i32(device, &rows.ids)?, target_grad })
    }

    /// Adds the losses of `x`, which has the `selected` rows. In training it also adds to the head's gradient, and
    /// returns the gradient of this rank's tokens.
    fn run(self, x: Tensor, selected: &TargetRows) -> Result<Option<PendingRows>> {
        let ctx = self.tape.ctx;
        let weight = self.head.weight;
        let is_trained = weight.is_trained(self.tape);
        let dx = self.cross_entropy.gradient_scale.map(|_| x.empty_like()).transpose()?;
        let matrix = weight.matrix(ctx, WeightUse::Both)?;
        let (chunk, keeps_copies) = self.head.chunk(self.tape, x.height(), &matrix, self.teacher.is_some())?;
        let matrix = if keeps_copies && dx.is_some() { self.head.written(self.tape, matrix)? } else { matrix };
        if is_trained && weight.recipe().is_none() {
            // The gradient outlives the logits, so it gets the first choice of the allocator's free blocks.
            ctx.params.allocate_gradient(self.head.matrix)?;
        }
        let mut scattering = None;
        for first in (0..x.height()).step_by(chunk) {
            let rows = first..x.height().min(first + chunk);
            let is_last = rows.end == x.height();
            let x = x.rows(rows.clone())?;
            let input = weight.input(ctx, x.clone(), dx.is_some())?;
            let input = if is_trained { input.written_if_free()? } else { input };
            let gradient = self.add(weight.forward_gemm(&input, &matrix, None)?, rows.clone())?;
            let Some((LogitsGrad { values, factors }, dx)) = gradient.zip(dx.as_ref()) else { continue };
            let dlogits: Operands = match (values, &self.target_grad) {
                (LogitsValues::Quantized(values), _) => weight.quantized_operand(*values),
                (LogitsValues::Source(values), Some(TargetGrad { bound, .. })) => {
                    weight.quantize_bounded_gradient(ctx, values, bound)?
                }
                (LogitsValues::Source(values), None) => weight.output_gradient(ctx, values.stored()?)?,
            };
            let of_chunk = &dx.rows(rows)?;
            weight.input_grad(&dlogits, &matrix, None, of_chunk)?;
            factors.scale_input_grad(of_chunk)?;
            if is_last && self.tape.sequence_parallel().is_sharded() {
                // The reduce-scatter overlaps the last weight-gradient GEMM.
                scattering = Some(self.finish_input_grad(dx.clone(), selected)?);
            }
            if is_trained {
                let input = factors.scaled_input(&x)?.map_or(Ok(input), |x| weight.input(ctx, x, false))?;
                weight.weight_grad(ctx, &dlogits, &input, None)?;
            }
        }
        let Some(dx) = dx else { return Ok(None) };
        self.add_target_weight_grad(&x, selected)?;
        drop((x, matrix));
        scattering.map_or_else(|| self.finish_input_grad(dx, selected), Ok).map(Some)
    }

    /// Adds the losses of these `rows`, whose logits `gemm` computes. In training it returns the logits' gradient, less
    /// any [`TargetGrad`].
    fn add(&self, gemm: Gemm, rows: Range<usize>) -> Result<Option<LogitsGrad>> {
        let vocab = self.head.vocab;
        let classes = vocab.entries();
        let teacher = self.teacher.as_ref().map(|teacher| -> Result<_> {
            Ok((teacher, teacher.input.rows(rows.clone())?, self.sums.distillation()?))
        });
        let teacher = teacher.transpose()?;
        let teacher = teacher.as_ref().map(|(TeacherHead { matrix, settings, .. }, input, total)| TeacherLoss {
            divergence: KlDivergence {
                shared: settings.teacher.vocab_size().clamp(classes.start, classes.end) - classes.start,
                temperature: settings.temperature as f32,
                gradient_scale: settings.weight as f32 * self.cross_entropy.gradient_scale.unwrap_or(0.0),
            },
            logits: Gemm::forward(input, matrix),
            total,
        });
        let at_targets = self.target_grad.as_ref().map(|grad| grad.values.rows(rows.clone())).transpose()?;
        let loss = HeadLoss {
            cross_entropy: self.cross_entropy,
            first_class: (vocab.size() < vocab.whole()).then_some(classes.start),
            targets: &self.ids.rows(rows)?,
            total: &self.sums.of(self.cross_entropy)?,
            teacher,
            quantized: at_targets
                .as_ref()
                .zip(self.target_grad.as_ref())
                .map(|(at_targets, grad)| QuantizedGrad { at_targets, bound: &grad.bound }),
        };
        loss.run(gemm, |lse| self.tape.all_gather_tp(lse))
    }

    /// Adds the [`TargetGrad`]'s part to `dx`, and starts summing that over the tensor-parallel ranks.
    fn finish_input_grad(&self, dx: Tensor, selected: &TargetRows) -> Result<PendingRows> {
        if let Some(TargetGrad { values, .. }) = &self.target_grad {
            let matrix = self.tape.ctx.params.weight(self.head.matrix)?;
            ops::add(&ops::scale_rows(&ops::embed(&matrix, &self.matrix_rows(selected), 1.0)?, values)?, &dx)?;
        }
        self.tape.sequence_parallel().reduce_scatter(selected.scatter(dx)?)
    }

    /// Adds the [`TargetGrad`]'s part to the head's gradient.
    fn add_target_weight_grad(&self, x: &Tensor, selected: &TargetRows) -> Result<()> {
        let Some(TargetGrad { values, .. }) = &self.target_grad else { return Ok(()) };
        let Some(dweight) = self.tape.ctx.params.gradient(self.head.matrix)? else { return Ok(()) };
        Ok(ops::embed_backward(&ops::scale_rows(x, values)?, &self.matrix_rows(selected), 1.0, None, &dweight)?)
    }

    /// The row of this rank's matrix for each `selected` row's target.
    fn matrix_rows(&self, selected: &TargetRows) -> Vec<i32> {
        let held = self.head.vocab.entries();
        let row = |&id: &i32| if held.contains(&(id as usize)) { id - held.start as i32 } else { NO_ROW };
        selected.ids.iter().map(row).collect()
    }
}
