//! The LM head's forward GEMM and its losses, with the softmax as the GEMM's epilogue where that is faster.

use super::hopper::softmax::{FP8_EXPONENTIALS, Spans};
use super::inputs::Inputs;
use super::{Gemm, hopper, run};
use crate::ops::{CrossEntropy, KlDivergence, KlInputs, scale_rows, scale_rows_in_place};
use crate::quantize::{Fp8Matrix, QuantizedTensor, Source};
use crate::validate::Check;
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
    /// What a gradient needs that will be quantized.
    pub quantized: Option<QuantizedGrad<'a>>,
}

/// The arguments of a logits' gradient in FP8.
#[derive(Clone, Copy)]
pub struct QuantizedGrad<'a> {
    /// Dense f32 `[tokens, 1]`, which is set to the cross-entropy's gradient at each row's target. The [`LogitsGrad`]
    /// lacks those entries.
    pub at_targets: &'a Tensor,
    /// One f32: an upper bound on the magnitude of all other entries.
    pub bound: &'a Tensor,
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
    pub values: LogitsValues,
    /// The factors, which the backward applies to its far smaller matrices.
    pub factors: RowFactors,
}

/// The values of a [`LogitsGrad`].
pub enum LogitsValues {
    /// A matrix that is yet to be stored or quantized.
    Source(Source),
    /// FP8 bytes. In the weight-gradient GEMM, the head's input must have a transposed copy.
    Quantized(Box<QuantizedTensor>),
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
        let op = self.cross_entropy;
        let inputs = gemm.inputs()?;
        if inputs.groups.is_some() {
            return Err(Error::argument("cross_entropy", "a head has no experts").into());
        }
        if op.gradient_scale.is_some() && self.teacher.is_none() && hopper::fuses_epilogue(&inputs) {
            match self.quantized {
                Some(quantized) if inputs.is_fp8() => return self.run_in_fp8(&inputs, quantized, all_gather).map(Some),
                None if self.first_class.is_none() => return Ok(Some(self.run_in_bf16(&inputs)?)),
                _ => {}
            }
        }
        let (logits, lse) = logits(inputs, op.vocab)?;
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
        let values = match (self.teacher.zip(lse), self.quantized, part) {
            (Some((teacher, lse)), _, _) => {
                self.distill(teacher, &used()?, lse, part, all_gather)?;
                logits.into()
            }
            (None, Some(QuantizedGrad { at_targets, .. }), _) => {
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
        Ok(op.gradient_scale.map(|_| LogitsGrad { values: LogitsValues::Source(values), factors: RowFactors(None) }))
    }

    /// Has the GEMM's epilogue store the exponentials in bf16, which no later kernel passes over.
    fn run_in_bf16(self, inputs: &Inputs) -> Result<LogitsGrad> {
        let op = self.cross_entropy;
        let values = Tensor::empty(inputs.device(), inputs.dtype(), inputs.m, inputs.n)?;
        self.check(&op.check(&values)?, inputs)?;
        let spans = Spans::compute(inputs, op.vocab, None, Some(self.targets), &values)?;
        let factors = spans.bf16_gradient(&values, op, self.total)?;
        Ok(LogitsGrad { values: LogitsValues::Source(values.into()), factors: RowFactors(Some(factors)) })
    }

    /// Has the GEMM's epilogue store the exponentials in FP8, which one more pass brings to a common scale.
    fn run_in_fp8<E: From<Error>>(
        self,
        inputs: &Inputs,
        QuantizedGrad { at_targets, bound }: QuantizedGrad,
        all_gather: impl Fn(&Tensor) -> Result<Tensor, E>,
    ) -> Result<LogitsGrad, E> {
        let op = self.cross_entropy;
        let copy = Fp8Matrix::allocate(inputs.device(), [inputs.m, inputs.n], Some(FP8_EXPONENTIALS), None)?;
        let check = Check::new("cross_entropy", &copy.values);
        self.check(&check, inputs)?;
        check.dense("at_targets", at_targets, DType::F32, [inputs.m, 1])?.parameter("the bound", bound, 1)?;
        let spans = Spans::compute(inputs, op.vocab, self.first_class, Some(self.targets), &copy.values)?;
        let all_lse = all_gather(&spans.lse()?)?;
        check.dense("lse", &all_lse, DType::F32, [all_lse.height().max(1), inputs.m])?;
        let factors = spans.fp8_gradient(&copy, &all_lse, op, self.total, [at_targets, bound])?;
        let values = LogitsValues::Quantized(QuantizedTensor::of_rowwise(copy).into());
        Ok(LogitsGrad { values, factors: RowFactors(Some(factors)) })
    }

    fn check(self, check: &Check, inputs: &Inputs) -> Result<()> {
        let op = self.cross_entropy;
        check
            .that((1..=inputs.n).contains(&op.vocab), || format!("{} logits are not {} classes", inputs.n, op.vocab))?;
        check.dense("targets", self.targets, DType::I32, [inputs.m, 1])?;
        check.parameter("total", self.total, op.terms()).map(drop)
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
        let at_targets = match self.quantized {
            Some(quantized) => quantized.at_targets.clone(),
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
            at_targets: self.quantized.is_none().then_some(&at_targets),
        };
        Ok(divergence.run(&inputs, teacher.total)?)
    }
}

/// Runs the GEMM, and returns the logits. Where fusing it into the epilogue is faster, it also returns f32
/// `[1, tokens]`: each row's log-sum-exp over its first `vocab` columns.
pub(super) fn logits(inputs: Inputs, vocab: usize) -> Result<(Tensor, Option<Tensor>)> {
    let logits = Tensor::empty(inputs.device(), inputs.dtype(), inputs.m, inputs.n)?;
    // In bf16, the library's GEMM and a separate log-sum-exp kernel are as fast as the fused one.
    if !(inputs.is_fp8() && hopper::fuses_epilogue(&inputs) && vocab <= inputs.n) {
        return run(&inputs, &logits, false).map(|()| (logits, None));
    }
    inputs.check_out(&logits, false)?;
    let lse = Spans::compute(&inputs, vocab, None, None, &logits)?.lse()?;
    Ok((logits, Some(lse)))
}
