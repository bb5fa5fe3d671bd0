//! A pipeline stage: the units of a model that one rank runs, and their state. A *unit* is the embedding, a layer or the
//! LM head.

mod layerwise;
mod passes;
mod teacher;

use std::sync::Arc;

use primus_rt_collectives::{Axis, Mesh};
use primus_rt_kernels::{Device, Tensor, padded};

pub use self::passes::{Goal, Pass, WeightPass};
use self::teacher::Teacher;
use crate::autograd::Ctx;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::nn::{ContextExchange, UlyssesRing};
use crate::optim::GradNorm;
use crate::options::{Purpose, StageOptions};
use crate::parallel::ZigzagLayout;
use crate::params::Adapters;
use crate::partition::Partition;
use crate::spec::ModelSpec;
use crate::statistics::{RunningStats, StepEnd};
use crate::tokens::MicroBatch;
use crate::transformer::Transformer;
use crate::zero::ShardedParams;

/// The units that one rank runs, and their state.
///
/// Tensor, context, expert and data parallelism happen inside its calls, so all ranks of a stage must make the same
/// calls. The caller sends tensors between stages.
pub struct Stage {
    /// The weights and their gradients.
    pub shards: ShardedParams,
    pub(crate) spec: ModelSpec,
    pub(crate) transformer: Transformer,
    /// How attention crosses ranks under context parallelism.
    pub(crate) exchange: Arc<dyn ContextExchange>,
    z_loss: f32,
    /// The teacher's share of this stage, if the stage trains by distillation.
    teacher: Option<Box<Teacher>>,
    /// The number of earlier tokens that the widest convolution reads, in this model or its teacher.
    halo: usize,
    /// The first unit in which anything trains.
    first_trained: usize,
    stats: RunningStats,
    device: Device,
    mesh: Mesh,
    options: StageOptions,
}

impl Stage {
    /// Allocates this rank's share of `model`. The weights are unspecified until they are initialized or loaded.
    pub fn new(model: &Model, device: &Device, mesh: &Mesh, options: &StageOptions) -> Result<Self> {
        let mut faults = model.faults(&mesh.layout());
        faults.extend(options.groups.faults(model.tensors().map(|tensor| tensor.name)));
        if !faults.is_empty() {
            return Err(Error::Invalid(faults));
        }
        let holders = &options.holders;
        if ![0, model.units()].contains(&holders.len()) || holders.iter().any(|&rank| rank >= mesh.layout().pp) {
            return Err(Error::Misuse(format!("{holders:?} does not give each of {} units a stage", model.units())));
        }
        let mut options = options.clone();
        options.groups.frozen.extend(model.untrained_by_objective());
        options.saves_frozen = model.is_layerwise() && options.purpose == Purpose::Train;
        Self::allocate(model, device, mesh, &options)
    }

    fn allocate(model: &Model, device: &Device, mesh: &Mesh, options: &StageOptions) -> Result<Self> {
        let teacher = if options.purpose == Purpose::Train { Teacher::of(model, device, mesh, options)? } else { None };
        let shares = [Axis::Tp, Axis::Ep].map(|axis| Partition::in_group(mesh.group(axis)));
        let transformer = Transformer::new(&model.spec, shares, options.fp8, options.kept_in_bf16, &options.groups)?;
        let shards = ShardedParams::new(&transformer.layout, model.spec.tie_embeddings, device, mesh, options)?;
        // Layerwise distillation trains no router, and so counts no expert's load.
        let purpose = if model.is_layerwise() { Purpose::Evaluate } else { options.purpose };
        Ok(Self {
            shards,
            z_loss: model.objective().z_loss as f32,
            halo: model.spec.halo().max(model.teacher.as_ref().map_or(0, |teacher| teacher.spec.halo())),
            teacher,
            stats: RunningStats::new(&transformer.layout, device, &StageOptions { purpose, ..options.clone() })?,
            spec: model.spec.clone(),
            transformer,
            exchange: Arc::new(UlyssesRing),
            first_trained: model.first_trained_unit(&options.groups),
            device: device.clone(),
            mesh: mesh.clone(),
            options: options.clone(),
        })
    }

    /// Allocates a receive buffer for the gradient of a forward's output, or for its input outside training.
    pub fn boundary(&self, batch: &MicroBatch) -> Result<Tensor> {
        self.buffer(batch, 0)
    }

    /// Allocates a receive buffer for a forward's input in training. A teacher's stream lies beside the model's own.
    pub fn training_input(&self, batch: &MicroBatch) -> Result<Tensor> {
        self.buffer(batch, self.teacher.as_ref().map_or(0, |teacher| teacher.width()))
    }

    fn buffer(&self, batch: &MicroBatch, more_columns: usize) -> Result<Tensor> {
        let rows = self.zigzag(batch)?.rows() / self.mesh.group(Axis::Tp).size();
        Ok(Tensor::empty(&self.device, self.options.precision, rows, padded(self.spec.hidden_size) + more_columns)?)
    }

    /// Completes the sums of the step's gradients and running statistics over the ranks, and returns the gradient's
    /// norm.
    ///
    /// A step is any number of passes, this call, [`Optimizer::update`](crate::Optimizer::update) and
    /// [`end_step`](Self::end_step). Only the last may wait for the device.
    pub fn reduce_gradients(&mut self) -> Result<GradNorm> {
        self.shards.finish_gradients()?;
        let world = self.mesh.world();
        self.running_stats().reduce(world)?;
        GradNorm::measure(&self.shards, world)
    }

    /// Reads back the step's running statistics. If its update was `applied`, they move the routers' biases and later
    /// FP8 scales. With neither experts nor delayed scaling, it does not wait for the device.
    pub fn end_step(&mut self, applied: bool) -> Result<StepEnd> {
        if applied {
            for (bias, update) in self.running_stats().router_bias_updates()? {
                self.shards.add_to_vector(bias, &update)?;
            }
        }
        // Under expert parallelism the sizes of activations follow the routing.
        if self.mesh.layout().ep > 1 {
            self.device.defragment()?;
        }
        self.running_stats_mut().end_step(applied)
    }

    /// The FP8 amax histories and the experts' loads.
    pub fn running_stats(&self) -> &RunningStats {
        &self.stats
    }

    /// The FP8 amax histories and the experts' loads, for changing.
    pub fn running_stats_mut(&mut self) -> &mut RunningStats {
        &mut self.stats
    }

    /// The LoRA adapters that the shards hold beside the model's own tensors.
    pub fn adapters(&self) -> Option<&Adapters> {
        self.options.groups.adapters.as_ref()
    }

    /// The context in which this stage's ops run.
    pub(crate) fn ctx(&self) -> Ctx<'_> {
        Ctx { device: &self.device, mesh: &self.mesh, params: &self.shards, stats: &self.stats }
    }

    fn zigzag(&self, batch: &MicroBatch) -> Result<ZigzagLayout> {
        batch.zigzag(&self.mesh, self.halo)
    }
}
