//! The input of a linear layer, which may be an op that is fused into the layer's FP8 quantization.

use primus_rt_kernels::DType;
use primus_rt_kernels::quantize::Source;

use crate::autograd::{Ctx, GradWriter, Saved, Var};
use crate::error::Result;

/// An activation that may not exist in memory yet. Linear layers take it as it is; other ops need [`Self::into_var`].
pub(crate) enum LinearInput {
    Computed(Var),
    Deferred(Box<DeferredOp>),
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
        }
    }
}
