//! The interface of a pipeline schedule. `primus-rt` exports all that is public here.

use primus_rt_model::Recompute;
use primus_rt_model::api::{Options, Result};

/// Where the chunks of a model live, and the order in which each rank works on them: `parallel.schedule`.
///
/// It lists computations alone. The runtime adds the transfers, and refuses a schedule that is incomplete or could
/// deadlock. Every rank asks it the same questions, and must get the same answers.
pub trait Schedule: Send + Sync {
    /// Every action of a step. Each rank takes those of its own chunks, in this order; the rest of the order is
    /// ignored.
    ///
    /// Each chunk must take each micro-batch forward and then backward, whole or in its two halves, once.
    fn actions(&self, pipeline: &Pipeline, micro_batches: usize) -> Result<Vec<Action>>;

    /// The rank of each chunk, in the model's order. The model is split into that many chunks, of about equal cost.
    ///
    /// The default assigns `virtual_stages` chunks to each rank, round-robin.
    fn placement(&self, pipeline: &Pipeline) -> Vec<usize> {
        (0..pipeline.ranks * pipeline.virtual_stages).map(|chunk| chunk % pipeline.ranks).collect()
    }

    /// Refuses a pipeline that this schedule cannot run. It is called before the other methods.
    fn check(&self, _pipeline: &Pipeline) -> Result<()> {
        Ok(())
    }
}

/// A config's pipeline settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pipeline {
    /// The number of pipeline ranks: `parallel.pp`.
    pub ranks: usize,
    /// The number of chunks per rank: `parallel.virtual_stages`.
    pub virtual_stages: usize,
    /// The config's `[custom]` table.
    pub custom: Options,
    /// `train.recompute`, which decides how many weight passes the zero-bubble schedule has room to put off.
    pub(crate) recompute: Recompute,
}

/// What an [`Action`] computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Work {
    /// The forward pass: the chunk's output, from that of the chunk before.
    Forward,
    /// The whole backward pass: the gradients of the input and of the weights.
    Backward,
    /// The input's gradient: the half of a backward pass that the chunk before waits for.
    BackwardInputs,
    /// The weights' gradients: the half of a backward pass that no other chunk waits for.
    BackwardWeights,
}

/// One chunk's work on one micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Action {
    /// The pass to run.
    pub work: Work,
    /// The chunk, counted from 0. Chunk 0 has the embedding.
    pub chunk: usize,
    /// The micro-batch, counted from 0.
    pub micro: usize,
}

impl Action {
    /// The `work` of a `chunk` on the micro-batch `micro`.
    pub fn new(work: Work, chunk: usize, micro: usize) -> Self {
        Self { work, chunk, micro }
    }
}
