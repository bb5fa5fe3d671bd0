//! The input of a linear layer, which may be an op that is fused into the layer's FP8 quantization.

use primus_rt_kernels::quantize::{Fp8Reader, Output, OutputBuffer, Source};
use primus_rt_kernels::{DType, Tensor};

use super::linear::Linear;
use super::operands::Operands;
use crate::autograd::{Ctx, GradWriter, Saved, Tape, Var};
use crate::error::{Error, Result};
use crate::options::Recompute;

/// An activation that may not exist in memory yet. Linear layers take it as it is; other ops need [`Self::into_var`].
pub(crate) enum LinearInput {
    Computed(Var),
    Deferred(Box<DeferredOp>),
    Quantized(Box<QuantizedInput>),
}

/// An activation that its op has written in FP8, for the one linear layer that may read it.
pub(crate) struct QuantizedInput {
    pub(super) operands: Operands,
    pub(super) gradient: GradWriter,
}

/// A linear layer for which an op can write its result in FP8.
pub(super) struct InputReader {
    linear: Linear,
    fp8: Fp8Reader,
}

/// A norm or a permutation that has not been computed, so that a quantize kernel can compute it straight into FP8.
pub(crate) struct DeferredOp {
    /// The op as an input of the quantize kernel.
    pub(super) source: Source,
    /// The op as a kernel of its own, for any other reader.
    pub(super) unfused: Saved,
    pub(super) dtype: DType,
    pub(super) gradient: GradWriter,
}

impl From<Var> for LinearInput {
    fn from(x: Var) -> Self {
        Self::Computed(x)
    }
}

impl LinearInput {
    /// The activation as an ordinary variable. A deferred op is computed now.
    pub fn into_var(self, ctx: Ctx) -> Result<Var> {
        match self {
            Self::Computed(x) => Ok(x),
            Self::Deferred(op) => Ok(Var::from_parts(op.unfused.take(ctx)?, op.gradient)),
            Self::Quantized(_) => Err(Error::Misuse("an op read what was quantized for a linear layer".into())),
        }
    }
}

impl Tape<'_> {
    /// The `linear` layer as the reader of an input in the shape of `like`, if an op can write that in FP8.
    ///
    /// It cannot if an all-gather comes between, nor under selective recompute, which saves no quantized input.
    pub(super) fn input_reader(&self, linear: Option<Linear>, like: &Tensor) -> Result<Option<InputReader>> {
        let is_direct = !self.sequence_parallel().is_sharded() && self.recompute() != Some(Recompute::Selective);
        let Some(linear) = linear.filter(|_| is_direct) else { return Ok(None) };
        let quantizer = linear.weight.input_quantizer(self.ctx, self.is_recording())?;
        let reads_plain = !linear.weight.is_all_fp8();
        let fp8 = quantizer.and_then(|quantizer| Fp8Reader::new(self.ctx.device, quantizer, like.shape(), reads_plain));
        Ok(fp8.map(|fp8| InputReader { linear, fp8 }))
    }
}

impl InputReader {
    /// Has `kernel` write the input, in the dtype and shape of `like`. Returns that, and what `kernel` returns.
    pub fn write<T>(self, like: &Tensor, kernel: impl FnOnce(&Output) -> Result<T>) -> Result<(Operands, T)> {
        let weight = self.linear.weight;
        let mut buffer = OutputBuffer::new(like.device(), like.dtype(), like.shape(), Some(self.fp8));
        let result = kernel(&buffer.output(0..like.width(), false)?)?;
        let written = buffer.finish()?;
        let plain = (!weight.is_all_fp8()).then(|| written.plain()).transpose()?;
        let quantized = written.quantized.and_then(|x| weight.fp8_operand(x, true).quantized);
        Ok((Operands { quantized, plain }, result))
    }
}
