//! The output of a linear layer, chunk by chunk. Under tensor parallelism it may leave by a reduce-scatter, and go
//! straight on through the next sublayer's norm.

use primus_rt_kernels::quantize::{Fp8Rows, Output, Scaling};
use primus_rt_kernels::{Tensor, ops};

use super::arriving::Role;
use super::linear::{Linear, biased_columns};
use super::norm::Norm;
use crate::autograd::{Ctx, Gathering, PipelinedNorm, Tape};
use crate::error::{Error, Result};
use crate::parallel::{PendingRows, TokenLayout};
use crate::params::ParamId;

/// The chunks that a linear layer's forward GEMMs have computed so far.
pub(super) struct OutputChunks {
    layout: TokenLayout,
    bias: Option<ParamId>,
    chunks: Vec<PendingRows>,
    /// The norm that takes the chunks instead, if the layer ends a sublayer and one is pipelined after it.
    next_norm: Option<PipelinedNorm>,
}

impl OutputChunks {
    pub fn new(t: &Tape, linear: Linear, layout: &TokenLayout) -> Self {
        let next_norm = t.norm_after.clone().filter(|_| layout.is_sharded());
        Self { layout: layout.clone(), bias: linear.bias, chunks: Vec::new(), next_norm }
    }

    /// The bias for each chunk's GEMM. A partial sum gets none, since that is added after the reduce-scatter.
    pub fn gemm_bias(&self) -> Option<ParamId> {
        self.bias.filter(|_| !self.layout.is_sharded())
    }

    /// Starts writing the next chunk, which it may overwrite.
    pub fn write(&mut self, ctx: Ctx, chunk: Tensor) -> Result<()> {
        let Some(norm) = &self.next_norm else {
            self.chunks.push(self.layout.write(chunk)?);
            return Ok(());
        };
        // The chunk may be waited for in the next layer, when FSDP has freed this layer's weights.
        let bias = ctx.params.optional_weight(self.bias)?;
        norm.push(ctx, || {
            let own = self.layout.write(chunk)?;
            Ok(Box::new(move || with_bias(own.wait_for_view()?, bias)))
        })
    }

    /// Waits for all chunks, and returns the layer's output. If a norm has taken them, only its shape is of use.
    pub fn join(self, ctx: Ctx) -> Result<Tensor> {
        if let Some(norm) = self.next_norm {
            return Ok(norm.sum);
        }
        let bias = ctx.params.optional_weight(self.bias.filter(|_| self.layout.is_sharded()))?;
        with_bias(self.layout.join(self.chunks)?, bias)
    }
}

fn with_bias(y: Tensor, bias: Option<Tensor>) -> Result<Tensor> {
    if let Some(bias) = bias {
        ops::add_bias(&bias, &biased_columns(&bias, &y)?)?;
    }
    Ok(y)
}

impl Tape<'_> {
    /// The `norm` of `residual` plus the coming sublayer's output, pipelined into the linear layer `reader`.
    ///
    /// There is none if the tokens are one chunk, if the norm belongs to the next layer and its weights are still on
    /// their way, or if `reader` gathers FP8 under a scale that it has yet to measure over all chunks.
    pub fn pipelined_norm(&self, residual: &Tensor, norm: Norm, reader: Linear) -> Result<Option<PipelinedNorm>> {
        let parallel = self.sequence_parallel();
        let layout = &parallel.sharded();
        if layout.heights(residual).len() == 1 || !norm.is_gathered(self.ctx)? {
            return Ok(None);
        }
        let role = Role::Input { records_amax: self.is_recording() };
        let quantizer = role.gather_quantizer(self.ctx, reader.weight, residual, layout)?;
        if quantizer.as_ref().is_some_and(|quantizer| matches!(quantizer.scaling, Scaling::Current)) {
            return Ok(None);
        }
        let sum = residual.empty_like()?;
        let output = residual.empty_like()?;
        let [whole_sum, whole_output] = [sum.clone(), output.clone()];
        let residual = residual.clone();
        let mut rows = 0..0;
        let normalize = move |ctx: Ctx, update: &Tensor| -> Result<Gathering> {
            rows = rows.end..rows.end + update.height();
            let residual = residual.rows(rows.clone())?;
            let output = whole_output.rows(rows.clone())?;
            let sum = norm.with_op(ctx, None, |op| op.forward_to(&residual, Some(update), &Output::of(&output)))?;
            let fp8 = quantizer.clone().map(|it| it.rows_to_gather::<Error>(&output, Ok)).transpose()?;
            let gathered = parallel.all_gather(fp8.as_ref().map_or(&output, Fp8Rows::bytes))?;
            ops::copy(&sum, &whole_sum.rows(rows.clone())?)?;
            Ok((Box::new(move || gathered.wait()), fp8))
        };
        Ok(Some(PipelinedNorm::new(sum, output, Box::new(normalize))))
    }
}
