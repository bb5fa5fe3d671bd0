//! A pipeline stage: one rank's part of a model, and the forward and backward passes through its units. A *unit* is the
//! embedding, a layer or the LM head.

mod layerwise;
mod teacher;

use std::ops::Range;
use std::sync::Arc;

use primus_rt_collectives::{Axis, Mesh};
use primus_rt_kernels::{Device, NvtxRange, Tensor, padded};

use self::teacher::Teacher;
use crate::autograd::{Ctx, GradReader, Recording, Residual, ResidualGradWriter, Tape, WeightSteps};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::nn::{ContextExchange, Targets, UlyssesRing};
use crate::objective::LossSums;
use crate::observe::Observer;
use crate::optim::GradNorm;
use crate::options::{Purpose, Recompute, StageOptions};
use crate::parallel::ZigzagLayout;
use crate::params::{Adapters, Region};
use crate::partition::Partition;
use crate::spec::ModelSpec;
use crate::statistics::{RunningStats, StepEnd};
use crate::tokens::{LocalBatch, MicroBatch};
use crate::transformer::Transformer;
use crate::zero::{ShardedParams, WeightUse};

/// The purpose of a forward pass.
///
/// Each rank adds its share of the summed losses to `loss`, so the total is the sum over all ranks.
pub enum Goal<'a> {
    /// A backward will follow, unless the model [is layerwise](Model::is_layerwise).
    Train {
        /// A row of [`Losses::zeros`](crate::Losses::zeros), to which this rank's sums are added.
        loss: &'a Tensor,
        /// The number of targets in the whole step, on all ranks. The gradients are of the loss divided by it.
        step_targets: u64,
    },
    /// Nothing is saved, and the gradients are left alone.
    Evaluate {
        /// A row whose first f32 this rank's summed cross-entropy is added to.
        loss: &'a Tensor,
    },
    /// Collects this rank's regions of the residual stream after the `embedding` and after each layer (`block.N`),
    /// which are `[sequences, seq_len, hidden_size]`, and of the first sequence's `logits`. It waits for the device.
    Observe(&'a mut Vec<(Region, Vec<f32>)>),
}

/// The recorded forward of one micro-batch through some units, from which their backward runs.
#[must_use = "a forward may already have added to the head's gradient, so its backward must follow"]
pub struct Pass {
    /// The units that have a backward: none before the first one that trains.
    units: Range<usize>,
    recordings: Vec<Recording>,
    /// The gradient of the input, if there was one, and its shape.
    input: Option<(GradReader, [usize; 2])>,
    output: Option<ResidualGradWriter>,
}

/// The postponed half of a backward, which computes the weight gradients.
#[must_use = "the gradients are incomplete without it"]
pub struct WeightPass(Vec<(usize, WeightSteps)>);

/// A unit, and the GEMMs that are about to read its weights.
type Visit = (usize, WeightUse);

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

    /// Runs this rank's tokens of `batch`, which holds whole sequences, through `units`.
    ///
    /// It takes an `input` unless the units start with the embedding, and returns an output unless they end with the
    /// head.
    pub fn forward(
        &mut self,
        units: Range<usize>,
        batch: &MicroBatch,
        input: Option<Tensor>,
        goal: Goal,
    ) -> Result<(Option<Tensor>, Pass)> {
        let zigzag = self.zigzag(batch)?;
        let batch = &LocalBatch::new(self.ctx(), batch, zigzag, &self.exchange)?;
        let (loss, gradient_scale) = match goal {
            Goal::Train { loss, step_targets } => (loss, Some((step_targets.max(1) as f64).recip() as f32)),
            Goal::Evaluate { loss } => (loss, None),
            Goal::Observe(found) => {
                let mut observer = Observer::new(&self.transformer, zigzag, self.spec.hidden_size, found);
                return self.run(units, batch, input, false, |t, unit, stream| observer.see(t, unit, stream));
            }
        };
        let z_loss = gradient_scale.map_or(0.0, |_| self.z_loss);
        let targets = Targets { ids: &batch.targets, sums: LossSums(loss), gradient_scale, z_loss, teacher: None };
        let Some(mut teacher) = self.teacher.take_if(|_| gradient_scale.is_some()) else {
            return self.run_to_loss(units, batch, input, targets);
        };
        let result = self.distill(&mut teacher, units, batch, input, targets);
        self.teacher = Some(teacher);
        result
    }

    /// Runs `units`, and the head's losses if they end with the head.
    fn run_to_loss(
        &mut self,
        units: Range<usize>,
        batch: &LocalBatch,
        input: Option<Tensor>,
        targets: Targets,
    ) -> Result<(Option<Tensor>, Pass)> {
        let last = self.transformer.last_unit();
        let head = self.transformer.head;
        let records = targets.gradient_scale.is_some();
        let mut targets = Some(targets);
        self.run(units, batch, input, records, |t, unit, stream| match targets.take_if(|_| unit == last) {
            Some(targets) => t.head_loss(stream.residual, head, targets).map(|()| None),
            None => Ok(Some(stream)),
        })
    }

    /// Runs the backward of `pass` from the gradient of its output, and returns the gradient of its input. Weight
    /// gradients are accumulated in the shards.
    ///
    /// If this is the step's `last` backward through these units, each unit's gradient reduction starts as it finishes.
    pub fn backward(&mut self, pass: Pass, d_output: Option<Tensor>, last: bool) -> Result<Option<Tensor>> {
        self.run_backward(pass, d_output, |stage, unit, recording| {
            recording.backward(stage.ctx())?;
            stage.shards.reduce(unit, last)
        })
    }

    /// The half of [`backward`](Self::backward) that computes the input's gradient, which the previous stage waits for.
    ///
    /// The head's forward has added to its weight gradient already, so the head is reduced here, and the order of its
    /// sums does not depend on when the other half runs. `last` says that only such other halves are left.
    pub fn backward_inputs(
        &mut self,
        pass: Pass,
        d_output: Option<Tensor>,
        last: bool,
    ) -> Result<(Option<Tensor>, WeightPass)> {
        let mut postponed = Vec::new();
        let d_input = self.run_backward(pass, d_output, |stage, unit, recording| {
            if unit == stage.transformer.last_unit() {
                recording.backward(stage.ctx())?;
                return stage.shards.reduce(unit, last);
            }
            recording.backward_inputs(stage.ctx()).map(|steps| postponed.push((unit, steps)))
        })?;
        Ok((d_input, WeightPass(postponed)))
    }

    /// The half that computes the weight gradients. It reads no weight matrix, so FSDP all-gathers nothing for it.
    pub fn backward_weights(&mut self, pass: WeightPass, last: bool) -> Result<()> {
        for (unit, steps) in pass.0 {
            let _range = self.nvtx_range(unit);
            steps.run(self.ctx())?;
            self.shards.reduce(unit, last)?;
        }
        Ok(())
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

    /// The forward loop of training, evaluation and decoding.
    ///
    /// `after` is given each unit's output. It passes that on, or consumes it by running the head. In a pass
    /// that `records`, it must not read a layer's output, which may still be on its way.
    pub(crate) fn run(
        &mut self,
        units: Range<usize>,
        batch: &LocalBatch,
        input: Option<Tensor>,
        records: bool,
        mut after: impl FnMut(&mut Tape, usize, Residual) -> Result<Option<Residual>>,
    ) -> Result<(Option<Tensor>, Pass)> {
        let shape = input.as_ref().map(Tensor::shape);
        let (mut stream, input) = input.map(Residual::from_input).unzip();
        let trained = units.start.max(self.first_trained).min(units.end)..units.end;
        let mut recordings = Vec::new();
        let mut norm_after = None;
        for unit in units.clone() {
            let _range = self.nvtx_range(unit);
            let on_return = records.then_some((unit.wrapping_sub(1), self.backward_use()));
            self.unshard_and_prefetch((unit, WeightUse::Forward), &units, unit + 1, on_return)?;
            // A unit without a backward is still recorded, since only that counts amaxes and the experts' loads.
            let recompute = if trained.contains(&unit) { self.options.recompute } else { Recompute::None };
            let mut tape = Tape::new(self.ctx(), records.then_some(recompute));
            tape.norm_after = norm_after;
            let start_next = records && self.options.recompute != Recompute::Full && unit + 1 < units.end;
            let output = self.transformer.forward(&mut tape, unit, stream, batch, start_next)?;
            norm_after = tape.norm_after.take();
            stream = after(&mut tape, unit, output)?;
            recordings.extend(trained.contains(&unit).then(|| tape.finish()));
        }
        let (value, output) = stream.map(Residual::into_output).transpose()?.unzip();
        Ok((value, Pass { units: trained, recordings, input: input.zip(shape), output }))
    }

    /// The backward loop: calls `backward` with each unit's recording, last unit first.
    fn run_backward(
        &mut self,
        Pass { units, recordings, input, output }: Pass,
        d_output: Option<Tensor>,
        mut backward: impl FnMut(&mut Self, usize, Recording) -> Result<()>,
    ) -> Result<Option<Tensor>> {
        match (output, d_output) {
            (Some(output), Some(gradient)) => output.send(&gradient)?,
            (None, None) => {}
            _ => return Err(Error::Misuse("a backward takes a gradient exactly if its forward gave an output".into())),
        }
        for (unit, recording) in units.clone().zip(recordings).rev() {
            let _range = self.nvtx_range(unit);
            let on_return = Some((unit + 1, WeightUse::Forward));
            self.unshard_and_prefetch((unit, self.backward_use()), &units, unit.wrapping_sub(1), on_return)?;
            backward(self, unit, recording)?;
        }
        let Some((gradient, [rows, columns])) = input else { return Ok(None) };
        if units.start > self.first_trained {
            return gradient.take().map(Some);
        }
        // Nothing before these units trains, but the schedule still sends the stage before a gradient.
        Ok(Some(Tensor::zeros(&self.device, self.options.precision, rows, columns)?))
    }

    /// All-gathers the weights of the unit that runs `now`, and prefetches those of the `next` unit (FSDP).
    ///
    /// At the end of `units` it prefetches `on_return` instead, since a pass in the other direction usually follows.
    fn unshard_and_prefetch(
        &mut self,
        now: Visit,
        units: &Range<usize>,
        next: usize,
        on_return: Option<Visit>,
    ) -> Result<()> {
        let next = [(next, now.1)].into_iter().chain(on_return).find(|(unit, _)| units.contains(unit)).unwrap_or(now);
        self.shards.unshard_and_prefetch(
            (&self.transformer.weights_of(now.0), now.1),
            (&self.transformer.weights_of(next.0), next.1),
        )
    }

    /// The GEMMs that read the weights in a backward. Full recompute also runs the forward's, and so may experts under
    /// expert parallelism.
    fn backward_use(&self) -> WeightUse {
        let runs_forward = self.options.recompute == Recompute::Full || self.mesh.layout().ep > 1;
        if runs_forward { WeightUse::Both } else { WeightUse::Backward }
    }

    /// Names the work on `unit` for a profiler.
    fn nvtx_range(&self, unit: usize) -> Option<NvtxRange> {
        NvtxRange::start(|| match unit.checked_sub(1) {
            None => "embedding".into(),
            Some(layer) if layer < self.spec.layers.len() => format!("layer {layer}"),
            Some(_) => "head".into(),
        })
    }

    fn zigzag(&self, batch: &MicroBatch) -> Result<ZigzagLayout> {
        batch.zigzag(&self.mesh, self.halo)
    }
}
