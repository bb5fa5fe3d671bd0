//! The operands of a linear layer's GEMMs, chunk by chunk. Under tensor parallelism they arrive from an all-gather.

use std::cell::RefCell;

use primus_rt_collectives::{Axis, Reduce};
use primus_rt_kernels::Tensor;
use primus_rt_kernels::quantize::{Fp8Rows, Quantizer};

use super::operands::Operands;
use super::weight::Weight;
use crate::autograd::{Ctx, PipelinedNorm, Saved};
use crate::error::{Error, Result};
use crate::parallel::{PendingRows, TokenLayout};
use crate::zero::WeightUse;

/// Which operand of a weight's GEMMs an activation is.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Input { records_amax: bool },
    OutputGradient,
}

/// One chunk of an input or of an output's gradient, which may still be on its way.
pub(super) enum Arriving {
    Ready(Operands),
    Rows {
        rows: PendingRows,
        weight: Weight,
        role: Role,
        /// This rank's rows in FP8, if it is their bytes that are gathered.
        fp8: Option<Fp8Rows>,
    },
    /// The next chunk of a norm's output, whose all-gather may not have started yet.
    Normalized {
        norm: PipelinedNorm,
        weight: Weight,
        role: Role,
    },
}

impl Arriving {
    /// Starts reading each chunk of `x`. Where `weight` reads only FP8 with one scale for the tensor, each rank
    /// quantizes its own tokens and the all-gather moves half the bytes.
    pub fn start(ctx: Ctx, x: Tensor, layout: &TokenLayout, weight: Weight, role: Role) -> Result<Vec<Self>> {
        let quantizer = role.gather_quantizer(ctx, weight, &x, layout)?;
        let largest = |amax| -> Result<_> { Ok(ctx.group(Axis::Tp).all_reduce(amax, Reduce::Max)?.wait()?) };
        let fp8 = quantizer.map(|quantizer| quantizer.rows_to_gather(&x, largest)).transpose()?;
        let chunks = layout.read(fp8.as_ref().map_or(&x, Fp8Rows::bytes))?;
        Ok(chunks.into_iter().map(|rows| Self::Rows { rows, weight, role, fp8: fp8.clone() }).collect())
    }

    /// The chunks that a pipelined `norm` will all-gather. They must be waited for in order.
    pub fn from_norm(norm: PipelinedNorm, layout: &TokenLayout, weight: Weight, role: Role) -> Vec<Self> {
        layout.heights(&norm.output).iter().map(|_| Self::Normalized { norm: norm.clone(), weight, role }).collect()
    }

    /// Makes later work on the device wait for the chunk, and returns it as an operand.
    pub fn wait(self, ctx: Ctx) -> Result<Operands> {
        let (rows, weight, role, fp8) = match self {
            Self::Ready(operands) => return Ok(operands),
            Self::Rows { rows, weight, role, fp8 } => (rows.wait()?, weight, role, fp8),
            Self::Normalized { norm, weight, role } => {
                let (wait, fp8) = norm.take_gathering(ctx)?;
                (wait()?, weight, role, fp8)
            }
        };
        match (fp8, role) {
            (Some(fp8), role) => Ok(weight.fp8_operand(fp8.operand(rows), matches!(role, Role::Input { .. }))),
            (None, Role::Input { records_amax }) => weight.input(ctx, rows, records_amax),
            (None, Role::OutputGradient) => weight.output_gradient(ctx, rows),
        }
    }
}

impl Role {
    /// The quantizer of this rank's tokens `x`, if they are all-gathered in FP8 for `weight`.
    pub fn gather_quantizer(
        self,
        ctx: Ctx,
        weight: Weight,
        x: &Tensor,
        layout: &TokenLayout,
    ) -> Result<Option<Quantizer>> {
        if !(layout.is_sharded() && weight.is_all_fp8() && layout.heights(x).into_iter().all(Fp8Rows::can_have)) {
            return Ok(None);
        }
        let quantizer = match self {
            Self::Input { records_amax } => weight.input_quantizer(ctx, records_amax)?,
            Self::OutputGradient => weight.gradient_quantizer(ctx)?,
        };
        Ok(quantizer.filter(|quantizer| quantizer.can_gather(ctx.device)))
    }
}

/// An input that was saved as the layer got it, and whose chunks the weight gradient reads again.
pub(super) struct SavedChunks {
    weight: Weight,
    layout: TokenLayout,
    /// The input, until its reading starts.
    input: RefCell<Option<Saved>>,
    chunks: RefCell<Vec<Option<Arriving>>>,
}

impl SavedChunks {
    pub fn new(input: Saved, layout: &TokenLayout, weight: Weight) -> Self {
        Self { weight, layout: layout.clone(), input: RefCell::new(Some(input)), chunks: RefCell::default() }
    }

    /// Computes the input now, if it was saved as a recomputation, and keeps it in place of what that needs.
    pub fn keep_input(&self, ctx: Ctx) -> Result<()> {
        self.input.replace(self.input.take().map(|input| input.take(ctx).map(Saved::keep)).transpose()?);
        Ok(())
    }

    /// Starts reading all chunks, unless that has happened.
    pub fn prefetch(&self, ctx: Ctx) -> Result<()> {
        let Some(input) = self.input.take() else { return Ok(()) };
        // The forward has recorded this input's amax already.
        let role = Role::Input { records_amax: false };
        let chunks = Arriving::start(ctx, input.take(ctx)?, &self.layout, self.weight, role)?;
        self.chunks.replace(chunks.into_iter().map(Some).collect());
        Ok(())
    }

    /// Returns one chunk, which can be taken once.
    pub fn take(&self, ctx: Ctx, chunk: usize) -> Result<Operands> {
        self.prefetch(ctx)?;
        let arriving = self.chunks.borrow_mut().get_mut(chunk).and_then(Option::take);
        arriving.ok_or_else(|| Error::Misuse(format!("chunk {chunk} of an input was read twice")))?.wait(ctx)
    }
}

/// A weight as the operand of one GEMM for each chunk. It is merged and quantized once, and freed with the last.
pub(super) struct SharedMatrix {
    weight: Weight,
    weight_use: WeightUse,
    uses_left: usize,
    matrix: Option<Operands>,
}

impl SharedMatrix {
    pub fn new(weight: Weight, weight_use: WeightUse, chunks: usize) -> Self {
        Self { weight, weight_use, uses_left: chunks, matrix: None }
    }

    /// The operand for the next chunk.
    pub fn get(&mut self, ctx: Ctx) -> Result<Operands> {
        let matrix = self.matrix.take().map_or_else(|| self.weight.matrix(ctx, self.weight_use), Ok)?;
        self.uses_left = self.uses_left.saturating_sub(1);
        if self.uses_left == 0 {
            return Ok(matrix);
        }
        Ok(self.matrix.insert(matrix.with_copy(self.weight_use == WeightUse::Backward)?).clone())
    }
}
