//! Tensor parallelism (TP) with sequence parallelism, as in Megatron-LM.
//!
//! Between sublayers each TP rank holds a share of the tokens. [`Tape::column_linear`] all-gathers the tokens and
//! computes this rank's heads or channels. [`Tape::row_linear`] computes a partial sum, and reduce-scatters it back to
//! a share of the tokens. Both go [chunk by chunk](TokenLayout), and their GEMMs are in `nn`.

use std::sync::Arc;

use primus_rt_collectives::{Axis, Group};
use primus_rt_kernels::Tensor;

use super::head_selection::HeadSelection;
use super::row_collectives::{PendingRows, all_gather_rows, reduce_scatter_rows};
use super::token_chunks::TokenLayout;
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::partition::Partition;

/// The TP group over which an activation's tokens are sharded, if they are.
#[derive(Clone)]
pub(crate) struct SequenceParallel(Option<Group>);

impl SequenceParallel {
    /// Whether this rank holds only a share of the tokens.
    pub fn is_sharded(&self) -> bool {
        self.0.is_some()
    }

    /// The layout of an activation between sublayers.
    pub fn sharded(&self) -> TokenLayout {
        self.0.clone().map_or(TokenLayout::Local, TokenLayout::Sharded)
    }

    /// The layout of an activation between a column-parallel and a row-parallel linear.
    pub fn gathered(&self) -> TokenLayout {
        self.0.clone().map_or(TokenLayout::Local, TokenLayout::Gathered)
    }

    /// Starts gathering all ranks' tokens.
    pub fn all_gather(&self, own: &Tensor) -> Result<PendingRows> {
        match &self.0 {
            Some(group) => all_gather_rows(group, own),
            None => Ok(PendingRows::Ready(own.clone())),
        }
    }

    /// Starts summing all ranks' `partial` results into this rank's tokens. It overwrites `partial`.
    pub fn reduce_scatter(&self, partial: Tensor) -> Result<PendingRows> {
        match &self.0 {
            Some(group) => reduce_scatter_rows(group, partial),
            None => Ok(PendingRows::Ready(partial)),
        }
    }
}

/// The key/value heads (or Mamba2 groups) that a TP rank holds, and which of them each of its query heads reads.
#[derive(Clone)]
pub(crate) struct SharedHeads(Arc<HeadSelection>);

impl SharedHeads {
    /// The share of the rank `tp`, where the whole model has this number of key/value `heads`.
    pub fn new(heads: usize, tp: Partition) -> Self {
        let held = tp.of_heads(heads).range(heads);
        let read = tp.heads_read(heads).into_iter().map(|head| head - held.start).collect();
        Self(Arc::new(HeadSelection { heads: held.len(), outputs: vec![read] }))
    }

    /// The number of heads after [`Tape::repeat_heads`].
    pub fn count(&self) -> usize {
        self.0.outputs[0].len()
    }
}

impl Tape<'_> {
    /// How the residual stream's tokens are sharded.
    pub fn sequence_parallel(&self) -> SequenceParallel {
        let group = self.ctx.group(Axis::Tp);
        SequenceParallel((group.size() > 1).then(|| group.clone()))
    }

    /// All-gathers the TP ranks' rows, without recording a backward.
    pub fn all_gather_tp(&self, own: &Tensor) -> Result<Tensor> {
        self.sequence_parallel().all_gather(own)?.wait()
    }

    /// Sums `partial` over the TP ranks, and keeps this rank's tokens. The backward is an all-gather.
    pub fn reduce_scatter_tp(&mut self, partial: Var) -> Result<Var> {
        let sharding = self.sequence_parallel();
        let y = sharding.reduce_scatter(partial.value)?.wait()?;
        Ok(self.record(y, move |_, dy| partial.gradient.send(sharding.all_gather(&dy)?.wait()?)))
    }

    /// Repeats key/value heads until each has equally many of this rank's query heads, as the kernels require.
    ///
    /// It copies only if neither the number of those heads nor the TP size divides the other.
    pub fn repeat_heads(&mut self, x: Var, SharedHeads(selection): &SharedHeads) -> Result<Var> {
        if selection.is_one_to_one() {
            return Ok(x);
        }
        let y = selection.gather(&x.value)?.remove(0);
        let selection = Arc::clone(selection);
        let dx = x.gradient;
        Ok(self.record(y, move |_, dy| selection.scatter(&[dy], &dx.open()?)))
    }
}
