//! What a rank computes in each step, apart from the data and the weights.

use std::ops::Range;

use primus_rt_collectives::{Axis, Mesh};
use primus_rt_kernels::{DType, Device};
use primus_rt_model::{
    Balancing, Export, Fp8Recipe, KeptInBf16, Model, ModelSpec, Optimizer, OptimizerOptions, ParamGroups, Purpose,
    Recompute, Stage, StageOptions,
};

use crate::Result;
use crate::config::{MoeConfig, Parallel, emulation_note};
use crate::pipeline::{self, ResolvedSchedule, ScheduleKind};

/// The pipeline bubble, as a share of the step, from which the log says how to shrink it.
const LARGE_BUBBLE: f64 = 0.25;

/// Everything that decides a rank's work and memory in a step. A session has one, which dry runs and `verify` vary.
#[derive(Clone)]
pub struct Workload<'a> {
    /// The model's architecture.
    pub spec: &'a ModelSpec,
    /// The model that `spec` describes.
    pub model: &'a Model,
    /// The names and shapes that the model's tensors have in files.
    pub export: &'a Export,
    /// The tensors that train differently from the rest. It may name tensors that a shrunk model lacks.
    pub groups: &'a ParamGroups,
    /// This rank's device.
    pub device: Device,
    /// The rank's process groups, in the layout of `parallel`.
    pub mesh: Mesh,
    /// The parallel layout and the pipeline schedule.
    pub parallel: Parallel,
    /// How much activation checkpointing to use.
    pub recompute: Recompute,
    /// The type of the activations.
    pub dtype: DType,
    /// How GEMMs scale their FP8 operands, if they have any.
    pub fp8: Option<Fp8Recipe>,
    /// The parts of the model that stay in bf16 when the rest is in FP8.
    pub kept_in_bf16: KeptInBf16,
    /// How the experts' loads are balanced.
    pub moe: MoeConfig,
    /// Whether the rank trains, or only evaluates.
    pub purpose: Purpose,
    /// The optimizer's settings.
    pub optimizer: OptimizerOptions,
    /// Whether the run also measures the validation loss.
    pub evaluates: bool,
    /// The number of tokens per sequence.
    pub seq_len: usize,
    /// The number of sequences that this rank takes in each step.
    pub sequences: usize,
    /// The number of sequences per micro-batch, or `None` if a dry run is to choose.
    pub micro_batch: Option<usize>,
}

impl Workload<'_> {
    /// The same workload on a meta device and mesh, which track memory and traffic but compute nothing.
    pub(crate) fn to_meta(&self) -> Result<Self> {
        let world = self.mesh.world();
        let mesh = self.parallel.arrange(&Mesh::meta(world.size(), world.rank())?.with_nodes_of(&self.mesh))?;
        Ok(Self { device: self.device.to_meta(), mesh, ..self.clone() })
    }

    /// The pipeline schedule of a step, with `micro_batch` sequences per micro-batch.
    pub(crate) fn schedule(&self, micro_batch: usize) -> Result<ResolvedSchedule> {
        let parallel = &self.parallel;
        let schedule = parallel.resolve_schedule(self.sequences.div_ceil(micro_batch), self.recompute)?;
        let is_interleaved = parallel.has_schedule(ScheduleKind::Interleaved) && parallel.virtual_stages > 1;
        Ok(if is_interleaved && self.mesh.has_one_queue() { schedule.in_rounds() } else { schedule })
    }

    /// The units of each pipeline chunk of the model.
    pub(crate) fn chunks(&self) -> Vec<Range<usize>> {
        pipeline::balance(&self.model.unit_costs(self.seq_len), self.parallel.holders().len())
    }

    /// Allocates this rank's shards of the `chunks` that its pipeline stage holds.
    pub fn stage(&self, chunks: &[Range<usize>]) -> Result<Stage> {
        let mut options = StageOptions::new(self.dtype, self.purpose);
        options.zero = self.parallel.zero;
        options.recompute = self.recompute;
        options.groups = self.groups.restricted_to(self.model.tensors().map(|tensor| tensor.name));
        options.fp8 = self.fp8;
        options.kept_in_bf16 = self.kept_in_bf16;
        let step_sequences = self.sequences * self.mesh.group(Axis::Dp).size();
        let sequence_weight = self.moe.aux_loss(self.spec) / step_sequences as f64;
        options.balancing = Balancing { sequence_weight, bias_update: self.moe.bias_update(self.spec) };
        let holders = chunks.iter().zip(self.parallel.holders());
        options.holders = holders.flat_map(|(units, rank)| units.clone().map(move |_| rank)).collect();
        let mut stage = Stage::new(self.model, &self.device, &self.mesh, &options)?;
        self.parallel.exchange.install(&mut stage)?;
        Ok(stage)
    }

    /// Allocates the optimizer state for `stage`, unless the workload only evaluates.
    pub fn optimizer(&self, stage: &Stage) -> Result<Option<Optimizer>> {
        Ok((self.purpose == Purpose::Train).then(|| Optimizer::new(&stage.shards, &self.optimizer)).transpose()?)
    }

    /// Lines for the log: the layout, unless it is one rank, what each stage of a pipeline holds, and what is emulated.
    pub fn describe(&self) -> Vec<String> {
        let ranks = self.mesh.world().size();
        let pp = self.parallel.layout.pp;
        let layout = (ranks > 1).then(|| format!("layout: {}", self.parallel.describe(ranks)));
        let chunks = self.chunks();
        let holders = self.parallel.holders();
        let costs = self.model.unit_costs(self.seq_len);
        let stage = |rank| {
            let held = || chunks.iter().zip(&holders).filter(|&(_, &holder)| holder == rank).map(|(units, _)| units);
            let names: Vec<_> = held().flat_map(|units| unit_names(units, costs.len())).collect();
            let share = held().flat_map(|units| &costs[units.clone()]).sum::<f64>() / costs.iter().sum::<f64>();
            format!("stage {rank}: {} ({:.0}% of the work)", names.join(", "), 100.0 * share)
        };
        let emulation = self.fp8.and_then(|mode| emulation_note(mode, &self.device));
        let simulates_experts = self.fp8.is_some_and(|recipe| !recipe.has_hopper_kernels(&self.device));
        let experts = (simulates_experts && self.spec.has_experts() && emulation.is_none())
            .then(|| "the routed experts' GEMMs are computed exactly through bf16, which gains no speed".into());
        layout.into_iter().chain((0..pp).filter(|_| pp > 1).map(stage)).chain(emulation).chain(experts).collect()
    }

    /// A line for the log on how long a pipeline idles, if there is one.
    pub(crate) fn describe_bubble(&self, micro_batch: usize) -> Result<Option<String>> {
        let Parallel { layout, virtual_stages, .. } = self.parallel;
        if layout.pp == 1 {
            return Ok(None);
        }
        let idle = self.schedule(micro_batch)?.idle_share()?;
        let count = self.sequences.div_ceil(micro_batch);
        let advice = if self.parallel.has_schedule(ScheduleKind::Interleaved) && virtual_stages == 1 {
            "; nothing is interleaved until parallel.virtual_stages is 2 or more"
        } else if idle < LARGE_BUBBLE {
            ""
        } else if micro_batch > 1 {
            "; lower train.micro_batch"
        } else {
            "; raise train.global_batch, or lower parallel.pp"
        };
        Ok(Some(format!("micro-batches per step: {count}, so even stages idle {:.0}% of it{advice}", 100.0 * idle)))
    }
}

/// The names of some of a model's `count` units, for the log. Layers are counted from 0, as in the names of tensors.
fn unit_names(units: &Range<usize>, count: usize) -> impl Iterator<Item = String> {
    let first = units.start.max(1) - 1;
    let end = units.end.min(count - 1) - 1;
    let layers = match end.saturating_sub(first) {
        0 => None,
        1 => Some(format!("layer {first}")),
        _ => Some(format!("layers {first} to {}", end - 1)),
    };
    let embedding = units.start == 0;
    let head = units.end == count;
    [embedding.then(|| "embedding".into()), layers, head.then(|| "head".into())].into_iter().flatten()
}
