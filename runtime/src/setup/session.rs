//! One rank's view of a job: what training, evaluation and benchmarks start from.

use std::ops::Range;

use primus_rt_collectives::{Axis, Group, Mesh};
use primus_rt_kernels::Device;
use primus_rt_model::Purpose;

use super::inputs::Inputs;
use super::layout::LayoutConstraints;
use super::workload::Workload;
use crate::checkpoint::Checkpoint;
use crate::config::Precision;
use crate::consensus::Consensus;
use crate::{Config, Event, Observer, Result};

/// A rank's config, device, mesh and opened inputs. Opening a session allocates no tensor and writes no file.
pub struct Session<'a> {
    /// The run's settings.
    pub config: &'a Config,
    /// This rank's device.
    pub device: &'a Device,
    /// This rank's process groups, in the config's layout.
    pub mesh: Mesh,
    pub(crate) purpose: Purpose,
    /// The config's precision, or else the device's default.
    pub precision: Precision,
    /// The model, the data and the starting weights.
    pub inputs: Inputs,
}

impl<'a> Session<'a> {
    /// Opens the inputs and checks the layout. `resumed` is the run's own newest checkpoint. Every rank must call it.
    pub fn open(
        config: &'a Config,
        device: &'a Device,
        mesh: &Mesh,
        purpose: Purpose,
        resumed: Option<Checkpoint>,
        observer: &mut dyn Observer,
    ) -> Result<Self> {
        let world = mesh.world();
        let global_batch = config.data.global_batch;
        // Before the inputs, which can take long to open, and again once the model is certain.
        world.agree(config.check_ranks(world.size()))?;
        let precision = config.precision(device)?;
        if let Some(Err(cause)) = (precision == Precision::Mxfp8).then(|| device.enable_mxfp8()) {
            observer.observe(Event::Warning(&format!("this GPU's own MXFP8 GEMMs are not used: {cause}")));
        }
        let inputs = Inputs::open(config, resumed, world, observer)?;
        let inputs = if purpose == Purpose::Train { inputs.for_training(config, world, observer)? } else { inputs };
        LayoutConstraints { ranks: world.size(), global_batch, model: Some(&inputs.model) }.check(&config.parallel)?;
        config.moe.check(&inputs.spec)?;
        Ok(Self { config, device, mesh: config.parallel.arrange(mesh)?, purpose, precision, inputs })
    }

    /// The group of all the job's ranks.
    pub fn world(&self) -> &Group {
        self.mesh.world()
    }

    /// This rank's sequences of each global batch.
    pub fn rows(&self) -> Range<usize> {
        let group = self.mesh.group(Axis::Dp);
        let share = self.config.data.global_batch / group.size();
        group.rank() * share..(group.rank() + 1) * share
    }

    /// Whether this rank counts the targets of its [rows](Self::rows). One of the ranks that share those rows does.
    pub(crate) fn counts_targets(&self) -> bool {
        [Axis::Pp, Axis::Context, Axis::Tp].into_iter().all(|axis| self.mesh.group(axis).is_rank_0())
    }

    /// The number of tokens in a global batch.
    pub fn tokens_per_step(&self) -> u64 {
        self.config.data.global_batch as u64 * self.config.data.seq_len as u64
    }

    /// Model FLOPs utilization at this speed: the model's FLOPs as a share of the peak of all the job's devices.
    pub fn mfu(&self, tokens_per_s: f64) -> Option<f64> {
        let peak = self.device.peak_flops()? * self.world().size() as f64;
        Some(
            self.inputs.model.trained_flops_per_token(self.config.data.seq_len, &self.inputs.groups) as f64
                * tokens_per_s
                / peak,
        )
    }

    /// The work that the config gives this rank in each step.
    pub fn workload(&self) -> Workload<'_> {
        let Self { config, inputs, .. } = self;
        Workload {
            spec: &inputs.spec,
            model: &inputs.model,
            export: &inputs.export,
            groups: &inputs.groups,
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
}
