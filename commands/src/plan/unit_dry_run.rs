//! One unit of a model (the embedding, a layer or the LM head), alone on a meta device.

use primus_rt_collectives::{Axis, Mesh};
use primus_rt_data::Batch;
use primus_rt_kernels::{Meta, Tensor};
use primus_rt_model::{Goal, Losses, MicroBatch, Optimizer, Pass, Purpose, Recompute, Stage, WeightPass};
use primus_rt_runtime::Result;
use primus_rt_runtime::config::Parallel;
use primus_rt_runtime::pipeline::ScheduleKind;
use primus_rt_runtime::setup::Workload;
use primus_rt_runtime::train::{Step, reduce_and_update};

use super::input::{PlanInput, blank_batch};
use super::space::scheduled;
use super::usage::{BytesSent, Time};

/// The indices of the units in a model of one layer.
const EMBEDDING: usize = 0;
const LAYER: usize = 1;
const HEAD: usize = 2;

/// A kind of unit. All units of a kind cost the same, wherever they are in the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum UnitKind {
    Embedding,
    /// The embedding and the head on one rank, where they may share their weights.
    Ends,
    /// Any layer that is like the one with this number.
    Layer(usize),
    Head,
}

/// The settings of a unit's dry run.
pub(super) struct DryRunSettings {
    /// The parallel layout. Its pipeline keys are ignored.
    pub parallel: Parallel,
    pub recompute: Recompute,
    pub purpose: Purpose,
    /// The number of ranks in a pipeline stage.
    pub ranks: usize,
    /// The axes along which collectives take time.
    pub timed: &'static [Axis],
    pub routes_evenly: bool,
    pub sequences: usize,
    pub seq_len: usize,
}

/// A unit on a meta device, whose passes can be run one at a time and measured.
pub(super) struct UnitDryRun {
    stage: Stage,
    units: &'static [usize],
    meta: Meta,
    mesh: Mesh,
    optimizer: Option<Optimizer>,
    batch: Batch,
    seq_len: usize,
    loss: Tensor,
    /// Whether a backward pass follows the forward, which it does not in layerwise distillation.
    has_backward: bool,
}

impl UnitDryRun {
    /// Makes the unit a stage in a pipeline, whose other stages hold the rest of a model of one layer.
    pub fn new(input: &PlanInput, kind: UnitKind, settings: &DryRunSettings) -> Result<Self> {
        let (units, layer): (&[_], _) = match kind {
            UnitKind::Embedding => (&[EMBEDDING], None),
            UnitKind::Ends => (&[EMBEDDING, HEAD], None),
            UnitKind::Layer(layer) => (&[LAYER], Some(layer)),
            UnitKind::Head => (&[HEAD], None),
        };
        let mut parallel = scheduled(&settings.parallel, ScheduleKind::Interleaved, units.len());
        parallel.layout.pp = if kind == UnitKind::Ends { 2 } else { 3 };
        let ranks = settings.ranks;
        let meta = Meta::of(input.node.card);
        let mesh = Mesh::meta_timed(parallel.layout.pp * ranks, units[0] * ranks, input.links, settings.timed)?;
        let meta = if settings.routes_evenly { meta.routing_evenly() } else { meta };

        let whole = input.workload(meta.clone(), &mesh, parallel, settings.recompute, settings.sequences)?;
        let (spec, kept_in_bf16) = input.spec.single_layer(layer, whole.kept_in_bf16);
        let model = input.model.reduced_to(&spec, layer)?;
        let groups = &input.model.single_layer_groups(layer, whole.groups);
        let workload =
            Workload { spec: &spec, model: &model, groups, kept_in_bf16, purpose: settings.purpose, ..whole };
        let mut stage = workload.stage(&[EMBEDDING, LAYER, HEAD].map(|unit| unit..unit + 1))?;
        // After its first step, `fp8` no longer measures a tensor before it quantizes it.
        let history = stage.running_stats().snapshot().into_keys().map(|name| (name, vec![1.0])).collect();
        stage.running_stats_mut().restore(&history)?;

        let optimizer = workload.optimizer(&stage)?;
        let Workload { device, mesh, .. } = workload;
        let batch = blank_batch(settings.sequences * settings.seq_len);
        let loss = Losses::zeros(&device)?;
        Ok(Self {
            stage,
            units,
            meta,
            mesh,
            optimizer,
            batch,
            seq_len: settings.seq_len,
            loss,
            has_backward: !model.is_layerwise(),
        })
    }

    pub fn forward(&mut self) -> Result<Vec<Pass>> {
        let batch = micro_batch(&self.batch, self.seq_len);
        let loss = &self.loss;
        let forward = |&unit: &usize| {
            let input = (unit > EMBEDDING).then(|| self.stage.training_input(&batch)).transpose()?;
            let (_, pass) = self.stage.forward(unit..unit + 1, &batch, input, Goal::Train { loss, step_targets: 1 })?;
            Ok(pass)
        };
        let passes = self.units.iter().map(forward).collect();
        self.stage.shards.release()?;
        passes
    }

    pub fn backward(&mut self, passes: Vec<Pass>, last: bool) -> Result<()> {
        self.unwind(passes, |stage, pass, gradient| Ok(stage.backward(pass, gradient, last).map(drop)?)).map(drop)
    }

    pub fn backward_inputs(&mut self, passes: Vec<Pass>) -> Result<Vec<WeightPass>> {
        self.unwind(passes, |stage, pass, gradient| Ok(stage.backward_inputs(pass, gradient, false)?.1))
    }

    pub fn backward_weights(&mut self, passes: Vec<WeightPass>) -> Result<()> {
        Ok(passes.into_iter().try_for_each(|pass| self.stage.backward_weights(pass, false))?)
    }

    pub fn update(&mut self) -> Result<()> {
        update(&mut self.stage, self.optimizer.as_mut())
    }

    pub fn time(&self) -> Time {
        Time::of(&self.meta)
    }

    /// The bytes sent so far. Those across the replicas are not among its network bytes, since a layout may have more.
    pub fn sent(&self) -> BytesSent {
        let others = BytesSent::in_groups(&self.mesh, |axis| axis != Some(Axis::Replicas));
        BytesSent { network: others.network, ..BytesSent::by(&self.mesh) }
    }

    /// The bytes sent so far along some `axes`.
    pub fn sent_along(&self, axes: &[Axis]) -> BytesSent {
        BytesSent::in_groups(&self.mesh, |axis| axis.is_some_and(|axis| axes.contains(&axis)))
    }

    pub fn live_bytes(&self) -> f64 {
        self.meta.usage().live_bytes as f64
    }

    pub fn peak_bytes(&self) -> f64 {
        self.loss.device().peak_memory() as f64
    }

    /// The size of the activations that pass between pipeline stages.
    pub fn boundary_bytes(&self) -> Result<f64> {
        let boundary = self.boundary()?;
        Ok((boundary.len() * boundary.dtype().size()) as f64)
    }

    fn boundary(&self) -> Result<Tensor> {
        Ok(self.stage.boundary(&micro_batch(&self.batch, self.seq_len))?)
    }

    fn unwind<T>(
        &mut self,
        passes: Vec<Pass>,
        backward: impl Fn(&mut Stage, Pass, Option<Tensor>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut results = Vec::new();
        for (&unit, pass) in self.units.iter().zip(passes).rev().filter(|_| self.has_backward) {
            let gradient = (unit < HEAD).then(|| self.boundary()).transpose()?;
            results.push(backward(&mut self.stage, pass, gradient)?);
        }
        self.stage.shards.release()?;
        Ok(results)
    }
}

/// Ends a step, whether or not it had passes.
pub(super) fn update(stage: &mut Stage, optimizer: Option<&mut Optimizer>) -> Result<()> {
    reduce_and_update(stage, optimizer, Step::DRY_UPDATE, |_, _| Ok(()))?;
    Ok(stage.end_step(true).map(drop)?)
}

fn micro_batch(Batch { tokens, targets, positions, .. }: &Batch, seq_len: usize) -> MicroBatch<'_> {
    MicroBatch { seq_len, tokens, targets, positions }
}
