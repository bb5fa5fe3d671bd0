//! When gradients are reduced: each FSDP unit's during the next unit's backward pass, and the rest at the end of the
//! step.

use primus_rt_collectives::Axis;
use primus_rt_kernels::Tensor;

use super::flat_buffer::FlatBuffer;
use super::replicated::{self, ReplicatedGrad};
use super::{ShardedParams, trainable, trainable_mut};
use crate::error::Result;

/// The most elements of a tied embedding's gradient that two stages exchange at once. It bounds the receive buffers.
const TIED_CHUNK: usize = 1 << 24;

impl ShardedParams {
    /// Starts the reduce-scatter of `unit`, whose backward pass is done. `last` says that it was the step's last one.
    ///
    /// The reduction overlaps the next unit's backward pass. The next call waits for it, if that frees memory.
    pub(crate) fn reduce(&mut self, unit: usize, last: bool) -> Result<()> {
        if let Some(earlier) = self.reducing.replace(unit) {
            trainable_mut(self.unit_mut(earlier)?).try_for_each(|(_, buffer)| buffer.gradients_mut()?.advance())?;
        }
        // The backward pass of a tied head has also added to this stage's copy of the embedding.
        let is_tied_head = self.tied_stages.is_some() && unit + 1 == self.units() && !self.units[unit].is_empty();
        for unit in [unit].into_iter().chain(is_tied_head.then_some(0)) {
            trainable_mut(self.unit_mut(unit)?).try_for_each(|(_, buffer)| buffer.gradients_mut()?.reduce(last))?;
        }
        Ok(())
    }

    /// Completes the sum of the gradients: over the shard group, the HSDP replicas, the tensor-parallel ranks that
    /// replicate a parameter, and the two stages of a tied embedding.
    pub(crate) fn finish_gradients(&mut self) -> Result<()> {
        (0..self.units()).rev().try_for_each(|unit| self.reduce(unit, true))?;
        for (_, buffer) in self.units.iter_mut().flat_map(trainable_mut).rev() {
            buffer.gradients_mut()?.finish()?;
        }
        self.all_trainable().try_for_each(|buffer| buffer.sum_tp_replicas(self.mesh.group(Axis::Tp)))?;
        self.tied_stages.map_or(Ok(()), |stages| self.sum_tied_embedding(stages))
    }

    /// Views of the finished gradients that this rank owns. Over all ranks, they cover each trainable element once.
    pub(crate) fn owned_gradients(&self) -> Result<Vec<Tensor>> {
        Ok(self.all_trainable().map(FlatBuffer::owned_gradients).collect::<Result<Vec<_>>>()?.concat())
    }

    /// Sums a tied embedding's gradient over its two stages. Both shard unit 0 alike, so their reduced shards line up.
    fn sum_tied_embedding(&self, stages: [usize; 2]) -> Result<()> {
        for (_, buffer) in trainable(&self.units[0]) {
            let sum = buffer.gradients()?.sum()?;
            for start in (0..sum.len()).step_by(TIED_CHUNK) {
                let gradient = sum.columns(start..sum.len().min(start + TIED_CHUNK))?;
                replicated::sum(self.mesh.group(Axis::Pp), &[ReplicatedGrad { gradient, ranks: stages.into() }])?;
            }
        }
        Ok(())
    }

    fn all_trainable(&self) -> impl Iterator<Item = &FlatBuffer> {
        self.units.iter().flat_map(trainable).map(|(_, buffer)| buffer)
    }
}
