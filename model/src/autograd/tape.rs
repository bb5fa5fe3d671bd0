//! The tape, on which a forward records its backward.

use primus_rt_kernels::quantize::{Fp8Reader, Written};
use primus_rt_kernels::{DType, Tensor};

use super::backward::{Backward, Recording, Step};
use super::ctx::Ctx;
use super::pipelined_norm::PipelinedNorm;
use super::prefetch::Prefetches;
use super::replay::Replay;
use super::var::{GradWriter, Var};
use crate::error::Result;
use crate::options::Recompute;
use crate::params::ParamId;

/// Runs the forward ops of one unit (the embedding, a layer or the LM head), and records their backward steps.
///
/// The last three fields fuse a sublayer's first and last linear layers with what surrounds the sublayer. Only
/// [`Layer`](crate::layer::Layer) sets them, and only for a sublayer that has an input projection. `norm_after` alone
/// outlasts that sublayer, and becomes the next one's `norm_before`.
pub(crate) struct Tape<'a> {
    pub ctx: Ctx<'a>,
    /// The activation checkpointing policy. `None` in evaluation, which records nothing.
    recompute: Option<Recompute>,
    pub(super) steps: Vec<Step>,
    pub(super) replay: Replay,
    prefetches: Prefetches,
    /// The norm in front of the running sublayer, if it is pipelined. The sublayer's first linear layer takes it.
    pub norm_before: Option<PipelinedNorm>,
    /// The next sublayer's norm, if it is pipelined. The running sublayer's last linear layer writes to it.
    pub norm_after: Option<PipelinedNorm>,
    /// The residual stream, if the running sublayer's last linear layer may take it and add it to its output.
    pub residual: Option<Var>,
}

impl<'a> Tape<'a> {
    pub fn new(ctx: Ctx<'a>, recompute: Option<Recompute>) -> Self {
        let prefetches = Prefetches::default();
        Self {
            ctx,
            recompute,
            steps: Vec::new(),
            prefetches,
            replay: Replay::Never,
            norm_before: None,
            norm_after: None,
            residual: None,
        }
    }

    pub(super) fn replaying(self, replay: Replay) -> Self {
        Self { replay, ..self }
    }

    pub fn finish(self) -> Recording {
        Recording(self.steps)
    }

    /// The activation checkpointing policy, or `None` if no backward will follow.
    pub fn recompute(&self) -> Option<Recompute> {
        self.recompute
    }

    /// Whether a backward will follow this forward.
    pub fn is_recording(&self) -> bool {
        self.recompute.is_some()
    }

    /// Whether this forward is a replay under full recompute. Nothing then reads the value that it ends with.
    pub fn is_replay(&self) -> bool {
        matches!(self.replay, Replay::Now(_))
    }

    /// Returns the result of `compute`, which full recompute does not call a second time. No op may change that result.
    pub fn once<T: Clone + 'static>(&self, compute: impl FnOnce() -> Result<T>) -> Result<T> {
        self.replay.once(compute)
    }

    /// Offers `start` to the next op that [takes](Self::take_prefetches) it. There may be none, so the weight gradient
    /// must also work without it.
    pub fn prefetch_for_weight_grad(&mut self, start: impl FnOnce(Ctx) -> Result<()> + 'static) {
        self.prefetches.add(start);
    }

    /// The prefetches so far, if this op `ends_sublayer`. Its backward is then the sublayer's first.
    pub fn take_prefetches(&mut self, ends_sublayer: bool) -> Prefetches {
        if ends_sublayer { std::mem::take(&mut self.prefetches) } else { Prefetches::default() }
    }

    /// Whether the backward will compute the gradient of `id`. If not, an op saves nothing for that gradient.
    pub fn trains(&self, id: ParamId) -> bool {
        self.is_recording() && !self.ctx.params.is_frozen(id)
    }

    /// Records an op that has computed `output`. Its `backward` is given the gradient of that output.
    pub fn record(
        &mut self,
        output: Tensor,
        backward: impl FnOnce(&mut Backward, Tensor) -> Result<()> + 'static,
    ) -> Var {
        let (output, gradient) = Var::new(output);
        self.record_step(move |state| backward(state, gradient.take()?));
        output
    }

    /// As [`Self::record`], for an op that reads its output's gradient in FP8 if it has such a `reader`. The kernels that
    /// compute that gradient may then write it so.
    pub fn record_with_reader(
        &mut self,
        reader: Option<Fp8Reader>,
        output: Tensor,
        backward: impl FnOnce(&mut Backward, Written) -> Result<()> + 'static,
    ) -> Var {
        let (writer, gradient) = GradWriter::new(self.ctx.device, output.dtype(), output.shape(), reader);
        self.record_step(move |state| backward(state, gradient.take_written()?));
        Var::from_parts(output, writer)
    }

    /// As [`Self::record`], for an output that is not computed yet. Returns the writer of that output's gradient.
    pub fn record_deferred(
        &mut self,
        dtype: DType,
        shape: [usize; 2],
        backward: impl FnOnce(&mut Backward, Tensor) -> Result<()> + 'static,
    ) -> GradWriter {
        let (writer, gradient) = GradWriter::new(self.ctx.device, dtype, shape, None);
        self.record_step(move |state| backward(state, gradient.take()?));
        writer
    }

    /// Records a backward step that belongs to no output.
    pub fn record_step(&mut self, step: impl FnOnce(&mut Backward) -> Result<()> + 'static) {
        if self.is_recording() {
            self.steps.push(Box::new(step));
        }
    }
}
