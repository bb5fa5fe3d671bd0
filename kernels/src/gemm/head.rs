//! The LM head's forward GEMM and its losses, with the softmax as the GEMM's epilogue where that is faster.

use super::{Gemm, hopper, run};
use crate::ops::{CrossEntropy, KlDivergence, KlInputs, scale_rows, scale_rows_in_place};
use crate::quantize::Source;
use crate::{DType, Error, Result, Tensor, padded};

/// The losses of some tokens, over a vocabulary or one shard of it.
#[derive(Clone, Copy)]
pub struct HeadLoss<'a> {
    /// The cross-entropy and the z-loss, over this shard's classes.
    pub cross_entropy: CrossEntropy,
    /// The shard's first class, if the vocabulary is sharded.
    pub first_class: Option<usize>,
    /// The target ids, as [`CrossEntropy::run`] takes them.
    pub targets: &'a Tensor,
    /// The sums that [`CrossEntropy::run`] adds to.
    pub total: &'a Tensor,
    /// The distillation term, if there is one.
    pub teacher: Option<TeacherLoss<'a>>,
    /// For a gradient that will be quantized: dense f32 `[tokens, 1]`, which is set to the cross-entropy's gradient at
    /// each row's target. The [`LogitsGrad`] then lacks those entries.
    pub at_targets: Option<&'a Tensor>,
}

/// The KL divergence from a teacher, whose vocabulary is sharded as the student's.
#[derive(Clone, Copy)]
pub struct TeacherLoss<'a> {
    /// The divergence, over this shard's classes.
    pub divergence: KlDivergence,
    /// The forward GEMM of the teacher's head.
    pub logits: Gemm<'a>,
    /// One f32, to which the summed divergence is added.
    pub total: &'a Tensor,
}

/// The gradient of the logits: each row of `values`, times that row's factor.
pub struct LogitsGrad {
    /// The gradient, short of the factors.
    pub values: Source,
    /// The factors, which the backward applies to its far smaller matrices.
    pub factors: RowFactors,
}

/// A factor for each row of a [`LogitsGrad`], unless all are 1.
pub struct RowFactors(Option<Tensor>);

impl RowFactors {
    /// Completes the input's gradient `dx`, which was computed from the [`LogitsGrad::values`].
    pub fn scale_input_grad(&self, dx: &Tensor) -> Result<()> {
        self.0.iter().try_for_each(|factors| scale_rows_in_place(dx, factors))
    }

    /// What the weight gradient must read in place of the input `x`, unless that is `x` itself.
    pub fn scaled_input(&self, x: &Tensor) -> Result<Option<Tensor>> {
        self.0.as_ref().map(|factors| scale_rows(x, factors)).transpose()
    }
}

impl HeadLoss<'_> {
    /// Runs the head's forward `gemm`, and adds the losses. With a gradient scale it returns the logits' gradient.
    ///
    /// `all_gather` stacks a row of f32 from every shard of the vocabulary.
    pub fn run<E: From<Error>>(
        self,
        gemm: Gemm,
        all_gather: impl Fn(&Tensor) -> Result<Tensor, E>,
    ) -> Result<Option<LogitsGrad>, E> {
        if let Some(gradient) = self.run_fused(gemm)? {
            return Ok(Some(gradient));
        }
        let op = self.cross_entropy;
        let (logits, lse) = gemm.logits(op.vocab)?;
        // The padding's logits are zero, which is also their gradient, so the kernels can skip them.
        let used = || logits.columns(0..padded(op.vocab));
        let lse = match lse {
            None if self.first_class.is_some() || self.teacher.is_some() => {
                let lse = Tensor::empty(logits.device(), DType::F32, 1, logits.height())?;
                op.lse(&used()?, &lse)?;
                Some(lse)
            }
            fused => fused,
        };
        let all_lse = lse.as_ref().map(&all_gather).transpose()?;
        let part = all_lse.as_ref().map(|lse| (self.first_class.unwrap_or(0), lse));
        let values = match (self.teacher.zip(lse), self.at_targets, part) {
            (Some((teacher, lse)), _, _) => {
                self.distill(teacher, &used()?, lse, part, all_gather)?;
                logits.into()
            }
            (None, Some(at_targets), _) => {
                Source::cross_entropy_grad(op, &logits, part, self.targets, self.total, at_targets)?
            }
            (None, None, Some((first, lse))) => {
                op.run_part(&used()?, first, lse, self.targets, self.total)?;
                logits.into()
            }
            (None, None, None) => {
                op.run(&used()?, self.targets, self.total)?;
                logits.into()
            }
        };
        Ok(op.gradient_scale.map(|_| LogitsGrad { values, factors: RowFactors(None) }))
    }

    /// Has the GEMM's epilogue store the exponentials, which no later kernel passes over, if it can.
    fn run_fused(self, gemm: Gemm) -> Result<Option<LogitsGrad>> {
        let Self { cross_entropy: op, first_class: None, targets, total, teacher: None, at_targets: None } = self
        else {
            return Ok(None);
        };
        if op.gradient_scale.is_none() {
            return Ok(None);
        }
        let inputs = gemm.inputs()?;
        if !hopper::fuses_epilogue(&inputs) {
            return Ok(None);
        }
        let values = Tensor::empty(inputs.device(), inputs.dtype(), inputs.m, inputs.n)?;
        let check = op.check(&values)?;
        check.dense("targets", targets, DType::I32, [inputs.m, 1])?.parameter("total", total, op.terms())?;
        let factors = hopper::exponentials_and_loss(&inputs, op, targets, total, &values)?;
        Ok(Some(LogitsGrad { values: values.into(), factors: RowFactors(Some(factors)) }))
    }

    /// Adds all losses, and overwrites `logits` with their gradient. `lse` is this shard's log-sum-exp.
    fn distill<E: From<Error>>(
        self,
        teacher: TeacherLoss,
        logits: &Tensor,
        lse: Tensor,
        part: Option<(usize, &Tensor)>,
        all_gather: impl Fn(&Tensor) -> Result<Tensor, E>,
    ) -> Result<(), E> {
        let Self { cross_entropy: op, targets, total, .. } = self;
        let divergence = teacher.divergence;
        let at_targets = match self.at_targets {
            Some(at_targets) => at_targets.clone(),
            None => Tensor::empty(logits.device(), DType::F32, logits.height(), 1)?,
        };
        let softmax = op.run_without_gradient(logits, part, targets, total, &at_targets)?;
        let is_plain_softmax = divergence.temperature == 1.0 && divergence.shared == op.vocab;
        let student_lse = if is_plain_softmax { lse } else { divergence.lse(logits)? };
        let teacher_logits = teacher.logits.compute(logits.dtype())?.columns(0..logits.width())?;
        let inputs = KlInputs {
            logits,
            teacher_logits: &teacher_logits,
            lse: [&all_gather(&student_lse)?, &all_gather(&divergence.lse(&teacher_logits)?)?],
            targets,
            classes: [self.first_class.unwrap_or(0), op.vocab],
            softmax: &softmax,
            at_targets: self.at_targets.is_none().then_some(&at_targets),
        };
        Ok(divergence.run(&inputs, teacher.total)?)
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
