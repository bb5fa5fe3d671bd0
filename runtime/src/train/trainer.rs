//! One rank's model and optimizer, and what it can do with a batch. The training step is in `step.rs`.
//!
//! Logging, dumps, traces and checkpoints belong to the caller.

use std::ops::Range;

use primus_rt_collectives::Axis;
use primus_rt_data::Batch;
use primus_rt_model::{Goal, Losses, MicroBatch, Optimizer, Region, Stage, State, Stored};

use crate::Result;
use crate::pipeline::{self, Executor, Instruction, ResolvedSchedule};
use crate::setup::{Session, Workload};

/// One rank's pipeline stage with its optimizer, and the programs that it runs.
pub struct Trainer<'a> {
    /// The part of the model that this rank holds.
    pub stage: Stage,
    /// The optimizer, unless the workload only evaluates.
    pub optimizer: Option<Optimizer>,
    pub(super) workload: Workload<'a>,
    /// The units of each pipeline chunk of the model.
    pub(super) chunks: Vec<Range<usize>>,
    /// The sequences of this rank's batch that make each micro-batch.
    pub(super) micro_batches: Vec<Range<usize>>,
    /// This rank's program for a training step.
    pub(super) training: Vec<Instruction>,
    /// The same program without its backward passes.
    evaluation: Vec<Instruction>,
}

impl<'a> Trainer<'a> {
    /// Allocates this rank's part of the model, with its weights unset.
    pub fn new(workload: Workload<'a>, micro_batch: usize) -> Result<Self> {
        let schedule = workload.schedule(micro_batch)?;
        Self::with_schedule(workload, micro_batch, &schedule)
    }

    /// Allocates this rank's part of the session's model, and loads its starting weights, optimizer state and teacher.
    pub fn load(session: &'a Session, micro_batch: usize) -> Result<Self> {
        let mut trainer = Self::new(session.workload(), micro_batch)?;
        session.inputs.weights.load(&mut trainer.stage, trainer.optimizer.as_mut())?;
        session.inputs.teacher.iter().try_for_each(|teacher| teacher.load_as_teacher(&mut trainer.stage))?;
        Ok(trainer)
    }

    /// A trainer that follows `schedule`, from which a dry run leaves micro-batches out.
    pub(crate) fn with_schedule(
        workload: Workload<'a>,
        micro_batch: usize,
        schedule: &ResolvedSchedule,
    ) -> Result<Self> {
        let rank = workload.mesh.group(Axis::Pp).rank();
        let evaluation = schedule.forwards().program(rank)?;
        let training =
            if workload.model.is_layerwise() { schedule.forwards().program(rank)? } else { schedule.program(rank)? };
        let chunks = workload.chunks();
        let stage = workload.stage(&chunks)?;
        let optimizer = workload.optimizer(&stage)?;
        let micro_batches = pipeline::micro_batches(workload.sequences, micro_batch);
        Ok(Self { stage, optimizer, workload, chunks, micro_batches, training, evaluation })
    }

    /// This rank's share of the cross-entropy, summed over the counted targets. It waits for the device.
    pub(crate) fn loss_sum(&mut self, batch: &Batch) -> Result<f64> {
        let loss = Losses::zeros(&self.workload.device)?;
        let batches = self.split(batch, &self.micro_batches);
        Executor::new(&mut self.stage, &self.workload.mesh, &self.chunks, &batches)
            .run(&self.evaluation, Goal::Evaluate { loss: &loss })?;
        Ok(loss.to_f32()?[0].into())
    }

    /// This rank's regions of each unit's output, for one of the batch's sequences.
    pub(crate) fn activations(&mut self, batch: &Batch, sequence: usize) -> Result<Vec<(Region, Vec<f32>)>> {
        let batches = self.split(batch, std::slice::from_ref(&(sequence..sequence + 1)));
        let rank = self.workload.mesh.group(Axis::Pp).rank();
        let schedule = self.workload.parallel.resolve_schedule(self.micro_batches.len(), self.workload.recompute)?;
        let program = schedule.of_micro_batches(|micro| micro == 0).forwards().program(rank)?;
        let mut found = Vec::new();
        Executor::new(&mut self.stage, &self.workload.mesh, &self.chunks, &batches)
            .run(&program, Goal::Observe(&mut found))?;
        Ok(found)
    }

    /// The tensors that this rank writes to a checkpoint, unit by unit: the weights that its base lacks, and the
    /// optimizer's states.
    pub(crate) fn checkpoint_state(&self) -> Result<Vec<(State, Stored)>> {
        let mut all = Vec::new();
        for unit in 0..self.stage.shards.units() {
            let shards = &self.stage.shards;
            let has_base = !self.workload.groups.frozen.is_empty();
            let weights = if has_base { shards.trainable_weights(unit) } else { shards.stored(unit, State::Weights) }?;
            all.extend(weights.into_iter().map(|stored| (State::Weights, stored)));
            all.extend(self.optimizer.iter().flat_map(|optimizer| optimizer.stored(unit)));
        }
        Ok(all)
    }

    /// One micro-batch for each range of the batch's sequences.
    pub(super) fn split<'b>(&self, batch: &'b Batch, ranges: &[Range<usize>]) -> Vec<MicroBatch<'b>> {
        let seq_len = self.workload.seq_len;
        let micro_batch = |sequences: &Range<usize>| {
            let part = |all: &'b [i32]| &all[sequences.start * seq_len..sequences.end * seq_len];
            let [tokens, targets, positions] = [&batch.tokens, &batch.targets, &batch.positions].map(|all| part(all));
            MicroBatch { seq_len, tokens, targets, positions }
        };
        ranges.iter().map(micro_batch).collect()
    }
}
