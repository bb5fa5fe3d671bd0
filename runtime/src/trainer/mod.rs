//! One step on one rank. Logging, evaluation and checkpoints belong to the caller.

mod executor;

use std::ops::Range;
use std::path::Path;

use primus_rt_collectives::Axis;
use primus_rt_data::Batch;
use primus_rt_kernels::ops::AdamW;
use primus_rt_kernels::{DType, Fence, Tensor};
use primus_rt_model::{Goal, MicroBatch, Region, Stage};

use self::executor::Executor;
use crate::Result;
use crate::output::dump;
use crate::output::trace::PASSES;
use crate::schedule::{self, Instruction, ResolvedSchedule};
use crate::step_stats::{PendingStepStats, StepFlags, StepStats};
use crate::workload::Workload;

pub(crate) struct Trainer<'a> {
    pub stage: Stage,
    workload: Workload<'a>,
    /// The blocks of each chunk of the model.
    chunks: Vec<Range<usize>>,
    /// The sequences of this rank's batch that make each micro-batch.
    micro_batches: Vec<Range<usize>>,
    training: Vec<Instruction>,
    evaluation: Vec<Instruction>,
}

pub(crate) struct Step<'a> {
    /// This rank's sequences.
    pub batch: &'a Batch,
    /// The counted targets of all ranks.
    pub targets: u64,
    pub adamw: AdamW,
    /// Where to write the gradients.
    pub dump: Option<&'a Path>,
    pub notice: StepFlags,
    /// Copies of the state that the update must not overtake.
    pub before_update: Option<&'a Fence>,
}

/// What a step's passes leave besides the gradients, each one f32 on the device.
pub(crate) struct Sums {
    /// This rank's share of the cross-entropy.
    pub loss: Tensor,
    /// The whole gradient's.
    pub norm_squared: Tensor,
}

impl<'a> Trainer<'a> {
    /// Allocates this rank's part of the model, with its weights unset.
    pub fn new(workload: Workload<'a>, micro_batch: usize) -> Result<Self> {
        let schedule = workload.schedule(micro_batch)?;
        Self::with_schedule(workload, micro_batch, &schedule)
    }

    /// A dry run leaves micro-batches out of the workload's schedule.
    pub fn with_schedule(workload: Workload<'a>, micro_batch: usize, schedule: &ResolvedSchedule) -> Result<Self> {
        let (rank, chunks) = (workload.mesh.group(Axis::Pp).rank(), workload.chunks());
        Ok(Self {
            training: schedule.program(rank)?,
            evaluation: schedule.forwards().program(rank)?,
            stage: workload.stage(&chunks)?,
            micro_batches: schedule::micro_batches(workload.sequences, micro_batch),
            chunks,
            workload,
        })
    }

    /// Weights and moments stay as they are if the report's norm is not finite.
    pub fn step(&mut self, step: &Step) -> Result<StepStats> {
        let Sums { loss, norm_squared } = self.gradients(step.batch, step.targets)?;
        let world = self.workload.mesh.world();
        if let Some(path) = step.dump {
            dump::gradients(path, self.workload.export, &self.stage.shards, world)?;
        }
        // Ahead of the update, whose gathers can then run on into the next step.
        let report = PendingStepStats::start(world, &loss, &norm_squared, step.notice)?;
        step.before_update.map_or(Ok(()), Fence::wait)?;
        self.workload.device.timed(
            PASSES,
            || "update".into(),
            || self.stage.shards.update(&step.adamw, &norm_squared),
        )?;
        let report = report.wait()?; // the only host wait in a step
        Ok(StepStats { end: self.stage.shards.end_step(report.grad_norm.is_finite())?, ..report })
    }

    /// A step up to its update. `step_targets` are those counted on all ranks.
    pub fn gradients(&mut self, batch: &Batch, step_targets: u64) -> Result<Sums> {
        let (loss, batches) = (self.zero()?, self.cut(batch, &self.micro_batches));
        let pipeline = Executor::new(&mut self.stage, &self.workload, &self.chunks, &batches);
        pipeline.run(&self.training, Goal::Train { loss: &loss, step_targets })?;
        let finish = || self.stage.shards.finish_gradients();
        Ok(Sums { loss, norm_squared: self.workload.device.timed(PASSES, || "finish gradients".into(), finish)? })
    }

    /// This rank's share of the cross-entropy, summed over the counted targets.
    pub fn loss_sum(&mut self, batch: &Batch) -> Result<f64> {
        let (loss, batches) = (self.zero()?, self.cut(batch, &self.micro_batches));
        let pipeline = Executor::new(&mut self.stage, &self.workload, &self.chunks, &batches);
        pipeline.run(&self.evaluation, Goal::Evaluate { loss: &loss })?;
        Ok(loss.to_f32()?.into_iter().map(f64::from).sum())
    }

    /// This rank's regions of what each block makes of one of the batch's sequences.
    pub fn activations(&mut self, batch: &Batch, sequence: usize) -> Result<Vec<(Region, Vec<f32>)>> {
        let (mut found, batches) = (Vec::new(), self.cut(batch, std::slice::from_ref(&(sequence..sequence + 1))));
        let rank = self.workload.mesh.group(Axis::Pp).rank();
        let timetable = self.workload.parallel.timetable(self.micro_batches.len())?;
        let program = timetable.of_micro_batches(|micro| micro == 0).forwards().program(rank)?;
        Executor::new(&mut self.stage, &self.workload, &self.chunks, &batches)
            .run(&program, Goal::Observe(&mut found))?;
        Ok(found)
    }

    fn zero(&self) -> Result<Tensor> {
        Ok(Tensor::zeros(&self.workload.device, DType::F32, 1, 1)?)
    }

    fn cut<'b>(&self, batch: &'b Batch, parts: &[Range<usize>]) -> Vec<MicroBatch<'b>> {
        let seq_len = self.workload.seq_len;
        let micro_batch = |sequences: &Range<usize>| {
            let part = |all: &'b [i32]| &all[sequences.start * seq_len..sequences.end * seq_len];
            let [tokens, targets, positions] = [&batch.tokens, &batch.targets, &batch.positions].map(|all| part(all));
            MicroBatch { seq_len, tokens, targets, positions }
        };
        parts.iter().map(micro_batch).collect()
    }
}
