//! What a rank computes in each step, apart from the data and the weights.

use std::ops::Range;

use primus_rt_collectives::{Axis, Mesh};
use primus_rt_kernels::{DType, Device};
use primus_rt_model::{
    Balancing, Export, Fp8Recipe, KeptInBf16, Model, ModelSpec, Optimizer, OptimizerOptions, Purpose, Recompute, Stage,
    StageOptions,
};

use crate::Result;
use crate::config::{Moe, Parallel, emulation_note};
use crate::schedule::{self, ResolvedSchedule, ScheduleKind};

/// From this share of a step on, the log says how to shrink a pipeline's bubble.
const LARGE_BUBBLE: f64 = 0.25;

/// A session has one. Dry runs and `verify` vary it.
#[derive(Clone)]
pub(crate) struct Workload<'a> {
    pub spec: &'a ModelSpec,
    pub model: &'a Model,
    pub export: &'a Export,
    pub device: Device,
    /// In the layout of `parallel`.
    pub mesh: Mesh,
    pub parallel: Parallel,
    pub recompute: Recompute,
    pub dtype: DType,
    pub fp8: Option<Fp8Recipe>,
    pub kept_in_bf16: KeptInBf16,
    pub moe: Moe,
    pub purpose: Purpose,
    pub optimizer: OptimizerOptions,
    /// Whether it also measures the validation loss.
    pub evaluates: bool,
    pub seq_len: usize,
    /// This rank's sequences of each step.
    pub sequences: usize,
    /// Absent if it is to be chosen.
    pub micro_batch: Option<usize>,
}

impl Workload<'_> {
    /// The same rank on a device and a mesh that only keep the books.
    pub fn to_meta(&self) -> Result<Self> {
        let world = self.mesh.world();
        let mesh = self.parallel.arrange(&Mesh::meta(world.size(), world.rank())?)?;
        Ok(Self { device: self.device.to_meta(), mesh, ..self.clone() })
    }

    pub fn schedule(&self, micro_batch: usize) -> Result<ResolvedSchedule> {
        self.parallel.timetable(self.sequences.div_ceil(micro_batch))
    }

    /// The blocks of each chunk of the model.
    pub fn chunks(&self) -> Vec<Range<usize>> {
        schedule::balance(&self.model.unit_costs(self.seq_len), self.parallel.holders().len())
    }

    /// Allocates this rank's share of its `chunks`.
    pub fn stage(&self, chunks: &[Range<usize>]) -> Result<Stage> {
        let mut options = StageOptions::new(self.dtype, self.purpose);
        (options.zero, options.recompute) = (self.parallel.zero, self.recompute);
        (options.fp8, options.kept_in_bf16) = (self.fp8, self.kept_in_bf16);
        let step_sequences = self.sequences * self.mesh.group(Axis::Dp).size();
        let sequence_weight = self.moe.aux_loss(self.spec) / step_sequences as f64;
        options.balancing = Balancing { sequence_weight, bias_update: self.moe.bias_update(self.spec) };
        let holders = chunks.iter().zip(self.parallel.holders());
        options.holders = holders.flat_map(|(blocks, rank)| blocks.clone().map(move |_| rank)).collect();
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
        let (ranks, pp) = (self.mesh.world().size(), self.parallel.layout.pp);
        let layout = (ranks > 1).then(|| format!("layout: {}", self.parallel.describe(ranks)));
        let (chunks, holders, costs) = (self.chunks(), self.parallel.holders(), self.model.unit_costs(self.seq_len));
        let stage = |rank| {
            let held = || chunks.iter().zip(&holders).filter(|&(_, &holder)| holder == rank).map(|(blocks, _)| blocks);
            let names: Vec<_> = held().flat_map(|blocks| block_names(blocks, costs.len())).collect();
            let share = held().flat_map(|blocks| &costs[blocks.clone()]).sum::<f64>() / costs.iter().sum::<f64>();
            format!("stage {rank}: {} ({:.0}% of the work)", names.join(", "), 100.0 * share)
        };
        let emulation = self.fp8.and_then(|mode| emulation_note(mode, &self.device));
        let experts = (self.fp8.is_some() && self.spec.has_experts() && emulation.is_none())
            .then(|| "the routed experts' products are computed exactly through bf16, which gains no speed".into());
        layout.into_iter().chain((0..pp).filter(|_| pp > 1).map(stage)).chain(emulation).chain(experts).collect()
    }

    /// A line for the log on how long a pipeline idles, if there is one.
    pub fn describe_bubble(&self, micro_batch: usize) -> Result<Option<String>> {
        let Parallel { layout, virtual_stages, .. } = self.parallel;
        if layout.pp == 1 {
            return Ok(None);
        }
        let (idle, count) = (self.schedule(micro_batch)?.idle_share()?, self.sequences.div_ceil(micro_batch));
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

/// Some of a model's `count` blocks, in words. Layers are counted from 0, as in the names of tensors.
fn block_names(blocks: &Range<usize>, count: usize) -> impl Iterator<Item = String> {
    let (first, end) = (blocks.start.max(1) - 1, blocks.end.min(count - 1) - 1);
    let layers = match end.saturating_sub(first) {
        0 => None,
        1 => Some(format!("layer {first}")),
        _ => Some(format!("layers {first} to {}", end - 1)),
    };
    let (embedding, head) = (blocks.start == 0, blocks.end == count);
    [embedding.then(|| "embedding".into()), layers, head.then(|| "head".into())].into_iter().flatten()
}
