//! One rank's view of a job: what training, evaluation and benchmarks start from.

use std::ops::Range;

use primus_rt_collectives::{Axis, Group, Mesh};
use primus_rt_kernels::Device;
use primus_rt_model::Purpose;

use crate::checkpoint::Checkpoint;
use crate::config::Precision;
use crate::inputs::Inputs;
use crate::layout::Demands;
use crate::memory::Plan;
use crate::together::Together;
use crate::trainer::Trainer;
use crate::workload::Workload;
use crate::{Config, Event, Observer, Result};

/// Opening one allocates no tensor and writes no file.
pub(crate) struct Session<'a> {
    pub config: &'a Config,
    pub device: &'a Device,
    /// In the config's layout.
    pub mesh: Mesh,
    pub purpose: Purpose,
    pub precision: Precision,
    pub inputs: Inputs,
}

impl<'a> Session<'a> {
    pub fn open(
        config: &'a Config,
        device: &'a Device,
        mesh: &Mesh,
        purpose: Purpose,
        resumed: Option<Checkpoint>,
        observer: &mut dyn Observer,
    ) -> Result<Self> {
        let (world, global_batch) = (mesh.world(), config.data.global_batch);
        // Before the inputs, which can take long to open, and again once the model is certain.
        world.agree(config.check_ranks(world.size()))?;
        let precision = config.precision(device)?;
        if let Some(Err(cause)) = (precision == Precision::Mxfp8).then(|| device.enable_mxfp8()) {
            observer.observe(Event::Warning(&format!("this GPU's own MXFP8 products are not used: {cause}")));
        }
        let inputs = Inputs::open(config, resumed, world, observer)?;
        Demands { ranks: world.size(), global_batch, model: Some(&inputs.model) }.check(&config.parallel)?;
        config.moe.check(&inputs.spec)?;
        Ok(Self { config, device, mesh: config.parallel.arrange(mesh)?, purpose, precision, inputs })
    }

    pub fn world(&self) -> &Group {
        self.mesh.world()
    }

    /// This rank's sequences of each global batch.
    pub fn rows(&self) -> Range<usize> {
        let group = self.mesh.group(Axis::Dp);
        let share = self.config.data.global_batch / group.size();
        group.rank() * share..(group.rank() + 1) * share
    }

    /// Of the ranks that work on the same [rows](Self::rows), whether this is the one that counts their targets.
    pub fn counts_targets(&self) -> bool {
        [Axis::Pp, Axis::Context, Axis::Tp].into_iter().all(|axis| self.mesh.group(axis).is_lead())
    }

    pub fn tokens_per_step(&self) -> u64 {
        self.config.data.global_batch as u64 * self.config.data.seq_len as u64
    }

    /// The model's FLOPs at this speed, as a share of the peak of all the job's devices.
    pub fn mfu(&self, tokens_per_s: f64) -> Option<f64> {
        let peak = self.device.peak_flops()? * self.world().size() as f64;
        Some(self.inputs.model.flops_per_token(self.config.data.seq_len) as f64 * tokens_per_s / peak)
    }

    pub fn workload(&self) -> Workload<'_> {
        let Self { config, inputs, .. } = self;
        Workload {
            spec: &inputs.spec,
            model: &inputs.model,
            export: &inputs.export,
            device: self.device.clone(),
            mesh: self.mesh.clone(),
            parallel: config.parallel.clone(),
            recompute: config.train.recompute,
            dtype: self.precision.dtype(),
            fp8: self.precision.fp8(),
            kept_in_bf16: config.train.kept_in_bf16,
            moe: config.moe,
            purpose: self.purpose,
            optimizer: config.optimizer.options,
            evaluates: inputs.data.valid_batch_count() > 0,
            seq_len: config.data.seq_len,
            sequences: self.rows().len(),
            micro_batch: config.train.micro_batch,
        }
    }

    /// Allocates the model on the device, and loads it.
    pub fn trainer(&self, plan: &Plan) -> Result<Trainer<'_>> {
        let mut trainer = Trainer::new(self.workload(), plan.micro_batch)?;
        self.inputs.weights.load(&mut trainer.stage, trainer.optimizer.as_mut())?;
        Ok(trainer)
    }
}
