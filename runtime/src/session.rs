//! One rank's view of a job: what training, evaluation and benchmarks start from.

use std::ops::Range;

use primus_rt_collectives::{Axis, Group, Mesh};
use primus_rt_kernels::Device;
use primus_rt_model::Purpose;

use crate::checkpoint::Checkpoint;
use crate::config::Precision;
use crate::inputs::Inputs;
use crate::memory::Plan;
use crate::trainer::Trainer;
use crate::{Config, Observer, Result, schedule};

/// Opening one takes no device memory and writes no file.
pub(crate) struct Session<'a> {
    pub config: &'a Config,
    pub device: &'a Device,
    pub mesh: &'a Mesh,
    pub purpose: Purpose,
    pub precision: Precision,
    pub inputs: Inputs,
}

impl<'a> Session<'a> {
    pub fn open(
        config: &'a Config,
        device: &'a Device,
        mesh: &'a Mesh,
        purpose: Purpose,
        resumed: Option<Checkpoint>,
        observer: &mut dyn Observer,
    ) -> Result<Self> {
        config.check_ranks(mesh.group(Axis::Dp).size())?;
        let precision = config.precision(device)?;
        let inputs = Inputs::open(config, resumed, mesh.world(), observer)?;
        Ok(Self { config, device, mesh, purpose, precision, inputs })
    }

    pub fn world(&self) -> &'a Group {
        self.mesh.world()
    }

    /// This rank's sequences of each global batch.
    pub fn rows(&self) -> Range<usize> {
        let group = self.mesh.group(Axis::Dp);
        let share = self.config.data.global_batch / group.size();
        group.rank() * share..(group.rank() + 1) * share
    }

    pub fn tokens_per_step(&self) -> u64 {
        self.config.data.global_batch as u64 * self.config.data.seq_len as u64
    }

    /// The model's FLOPs at this speed, as a share of the peak of all the job's devices.
    pub fn mfu(&self, tokens_per_s: f64) -> Option<f64> {
        let peak = self.device.peak_flops()? * self.world().size() as f64;
        Some(self.inputs.model.flops_per_token(self.config.data.seq_len) as f64 * tokens_per_s / peak)
    }

    /// Allocates the model on the device, and loads it.
    pub fn trainer(&self, plan: &Plan) -> Result<Trainer<'_>> {
        let micro_batches = schedule::micro_batches(self.rows().len(), plan.micro_batch);
        let mut trainer = Trainer::new(self, self.device, self.mesh, micro_batches)?;
        self.inputs.weights.load(&mut trainer.shards, self.purpose)?;
        Ok(trainer)
    }
}
