//! The executor of pipeline schedules: it runs a rank's forward and backward passes, and the transfers between stages.

use std::collections::HashMap;
use std::ops::Range;

use primus_rt_collectives::{Axis, Mesh};
use primus_rt_kernels::{Device, NvtxRange, Tensor};
use primus_rt_model::{Goal, MicroBatch, Pass, Stage, WeightPass};

use super::p2p::P2pBuffers;
use super::{Action, Instruction, Work};
use crate::{Error, Result};

/// The state of one run through a rank's program.
pub(crate) struct Executor<'a> {
    stage: &'a mut Stage,
    /// The units of each pipeline chunk of the model.
    chunks: &'a [Range<usize>],
    batches: &'a [MicroBatch<'a>],
    p2p: P2pBuffers<'a>,
    /// The forward passes that await their backward pass, by chunk and micro-batch.
    passes: HashMap<(usize, usize), Pass>,
    /// The weight-gradient passes that a zero-bubble schedule has deferred, by chunk and micro-batch.
    weight_passes: HashMap<(usize, usize), WeightPass>,
}

impl<'a> Executor<'a> {
    pub fn new(
        stage: &'a mut Stage,
        mesh: &'a Mesh,
        chunks: &'a [Range<usize>],
        batches: &'a [MicroBatch<'a>],
    ) -> Self {
        Self {
            stage,
            chunks,
            batches,
            p2p: P2pBuffers::new(mesh.group(Axis::Pp)),
            passes: HashMap::new(),
            weight_passes: HashMap::new(),
        }
    }

    /// Runs `program`. Without pipeline parallelism, that is a forward and a backward pass for each micro-batch.
    pub fn run(mut self, program: &[Instruction], mut goal: Goal) -> Result<()> {
        let device = self.stage.shards.device().clone();
        for instruction in program {
            match instruction {
                &Instruction::Compute { action, last } => {
                    let input = action.input(self.chunks.len()).map(|message| self.p2p.take(message)).transpose()?;
                    let output = span(&device, || title(action), || self.compute(action, input, last, &mut goal))?;
                    self.p2p.put(action.output(self.chunks.len()).zip(output));
                }
                Instruction::P2pBatch(exchange) => {
                    self.p2p.start(exchange, |message| {
                        let is_training_input = matches!(goal, Goal::Train { .. }) && !message.is_gradient;
                        let allocate = if is_training_input { Stage::training_input } else { Stage::boundary };
                        Ok(allocate(self.stage, &self.batches[message.micro])?)
                    })?;
                }
            }
        }
        self.p2p.finish()
    }

    /// Runs one pass, from the tensor that a neighbouring chunk sent to the one that the next needs.
    fn compute(
        &mut self,
        action: Action,
        input: Option<Tensor>,
        last: bool,
        goal: &mut Goal,
    ) -> Result<Option<Tensor>> {
        let Action { work, chunk, micro } = action;
        let key = (chunk, micro);
        let too_soon = || Error::failed(format!("internal error: {action:?} comes too soon"));
        Ok(match work {
            Work::Forward => {
                let (output, pass) =
                    self.stage.forward(self.chunks[chunk].clone(), &self.batches[micro], input, reborrow(goal))?;
                self.passes.insert(key, pass);
                output
            }
            Work::Backward => self.stage.backward(self.passes.remove(&key).ok_or_else(too_soon)?, input, last)?,
            Work::BackwardInputs => {
                let (output, rest) =
                    self.stage.backward_inputs(self.passes.remove(&key).ok_or_else(too_soon)?, input, last)?;
                self.weight_passes.insert(key, rest);
                output
            }
            Work::BackwardWeights => {
                self.stage.backward_weights(self.weight_passes.remove(&key).ok_or_else(too_soon)?, last)?;
                None
            }
        })
    }
}

/// An action's name in a trace.
fn title(Action { work, chunk, micro }: Action) -> String {
    let pass = match work {
        Work::Forward => "forward",
        Work::Backward => "backward",
        Work::BackwardInputs => "input backward",
        Work::BackwardWeights => "weight backward",
    };
    format!("{pass} {micro} of chunk {chunk}")
}

fn reborrow<'a>(goal: &'a mut Goal) -> Goal<'a> {
    match *goal {
        Goal::Train { loss, step_targets } => Goal::Train { loss, step_targets },
        Goal::Evaluate { loss } => Goal::Evaluate { loss },
        Goal::Observe(ref mut found) => Goal::Observe(found),
    }
}

/// Runs `work` as an NVTX range, and as a span on the trace's track of passes. Unless a profiler or the caller is
/// recording, it only runs `work`.
pub(crate) fn span<T>(device: &Device, name: impl Fn() -> String, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let _range = NvtxRange::start(&name);
    device.timed("passes", name, work)
}
