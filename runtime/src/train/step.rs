//! One training step: forward, backward, reduce, update.

use primus_rt_data::Batch;
use primus_rt_kernels::Tensor;
use primus_rt_model::{Goal, GradNorm, Losses, Optimizer, ShardedParams, Stage, Update};

use super::step_stats::{PendingStepStats, StepFlags, StepStats};
use super::trainer::Trainer;
use crate::pipeline::{Executor, span};
use crate::{Error, Result};

/// The inputs of one training step.
pub struct Step<'a> {
    /// This rank's sequences.
    pub batch: &'a Batch,
    /// The number of counted targets on all ranks.
    pub targets: u64,
    /// The learning rate, and the number of this update.
    pub update: Update,
    /// What this rank tells the others along with the step's statistics.
    pub flags: StepFlags,
}

impl Trainer<'_> {
    /// Takes one step. The weights and the optimizer state stay as they are if the gradient norm is not finite.
    ///
    /// `before_update` runs when the gradients are complete and no weight has changed yet.
    pub fn step(&mut self, step: &Step, before_update: impl FnOnce(&ShardedParams) -> Result<()>) -> Result<StepStats> {
        let loss = self.forward_and_backward(step.batch, step.targets)?;
        let stats = reduce_and_update(&mut self.stage, self.optimizer.as_mut(), step.update, |shards, grad_norm| {
            // Queued ahead of the update, so that the update's all-gathers can run on into the next step.
            let stats = PendingStepStats::start(self.workload.mesh.world(), &loss, grad_norm.squared(), step.flags)?;
            before_update(shards).map(|()| stats)
        })?;
        let stats = stats.wait()?; // the host waits here for the device to finish the step
        let end = self.stage.end_step(stats.grad_norm.is_finite())?;
        Ok(StepStats { end, ..stats })
    }

    /// Runs each micro-batch forward and backward, in the order of the pipeline schedule, and accumulates the
    /// gradients.
    ///
    /// Returns this rank's share of the summed [`Losses`], as a row on the device.
    pub fn forward_and_backward(&mut self, batch: &Batch, step_targets: u64) -> Result<Tensor> {
        self.workload.device.start_step();
        let loss = Losses::zeros(&self.workload.device)?;
        let batches = self.split(batch, &self.micro_batches);
        Executor::new(&mut self.stage, &self.workload.mesh, &self.chunks, &batches)
            .run(&self.training, Goal::Train { loss: &loss, step_targets })?;
        Ok(loss)
    }
}

/// Sums the gradients over the ranks, runs `between`, and updates the weights. The planner times this alone.
pub fn reduce_and_update<T>(
    stage: &mut Stage,
    optimizer: Option<&mut Optimizer>,
    update: Update,
    between: impl FnOnce(&ShardedParams, &GradNorm) -> Result<T>,
) -> Result<T> {
    let optimizer = optimizer.ok_or_else(|| Error::failed("internal error: a step needs an optimizer"))?;
    let device = stage.shards.device().clone();
    let grad_norm = span(&device, || "finish gradients".into(), || Ok(stage.reduce_gradients()?))?;
    let result = between(&stage.shards, &grad_norm)?;
    span(&device, || "update".into(), || Ok(optimizer.update(&mut stage.shards, &grad_norm, update)?))?;
    Ok(result)
}

impl<'a> Step<'a> {
    /// The update of a dry run, in which values do not matter.
    pub const DRY_UPDATE: Update = Update { lr: 0.0, number: 1 };

    /// A step for a dry run, which measures memory, time or traffic.
    pub fn dry(batch: &'a Batch) -> Self {
        Self { batch, targets: 1, update: Self::DRY_UPDATE, flags: StepFlags::default() }
    }
}
