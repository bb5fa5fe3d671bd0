//! One part of a model, alone on a meta device.

use primus_rt_collectives::{Axis, Mesh};
use primus_rt_data::Batch;
use primus_rt_kernels::{DType, Meta, Tensor};
use primus_rt_model::{Goal, MicroBatch, Model, Optimizer, Pass, Purpose, Recompute, Stage, WeightPass};

use super::space::scheduled;
use super::subject::{Subject, blank_batch};
use super::tally::{Sent, Time};
use crate::Result;
use crate::config::Parallel;
use crate::schedule::ScheduleKind;
use crate::trainer::{self, Step};
use crate::workload::Workload;

/// The blocks of a model of one layer.
const EMBEDDING: usize = 0;
const LAYER: usize = 1;
const HEAD: usize = 2;

/// Blocks that cost the same wherever they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Part {
    Embedding,
    /// The embedding and the head on one rank, where they may share their weights.
    Ends,
    /// Any layer that is like the one with this number.
    Layer(usize),
    Head,
}

/// How a part is run.
pub(super) struct Setting {
    /// Its pipeline is ignored.
    pub parallel: Parallel,
    pub recompute: Recompute,
    pub purpose: Purpose,
    /// The ranks of a stage.
    pub ranks: usize,
    /// The axes along which collectives take time.
    pub timed: &'static [Axis],
    pub routes_evenly: bool,
    pub sequences: usize,
    pub seq_len: usize,
}

pub(super) struct Rig {
    stage: Stage,
    blocks: &'static [usize],
    meta: Meta,
    mesh: Mesh,
    optimizer: Option<Optimizer>,
    batch: Batch,
    seq_len: usize,
    loss: Tensor,
}

impl Rig {
    /// The part is a stage in a pipeline, whose other stages hold the rest of a model of one layer.
    pub fn new(subject: &Subject, part: Part, setting: &Setting) -> Result<Self> {
        let (blocks, layer): (&[_], _) = match part {
            Part::Embedding => (&[EMBEDDING], None),
            Part::Ends => (&[EMBEDDING, HEAD], None),
            Part::Layer(layer) => (&[LAYER], Some(layer)),
            Part::Head => (&[HEAD], None),
        };
        let mut parallel = scheduled(&setting.parallel, ScheduleKind::Interleaved, blocks.len());
        parallel.layout.pp = if part == Part::Ends { 2 } else { 3 };
        let (ranks, meta) = (setting.ranks, Meta::of(subject.node.card));
        let mesh = Mesh::meta_timed(parallel.layout.pp * ranks, blocks[0] * ranks, subject.links, setting.timed)?;
        let meta = if setting.routes_evenly { meta.routing_evenly() } else { meta };

        let whole = subject.workload(meta.clone(), &mesh, parallel, setting.recompute, setting.sequences)?;
        let (spec, kept_in_bf16) = subject.spec.single_layer(layer, whole.kept_in_bf16);
        let model = Model::new(&spec)?;
        let workload = Workload { spec: &spec, model: &model, kept_in_bf16, purpose: setting.purpose, ..whole };
        let mut stage = workload.stage(&[EMBEDDING, LAYER, HEAD].map(|block| block..block + 1))?;
        // After its first step, `fp8` no longer measures a tensor before it quantizes it.
        let history = stage.running_stats().snapshot().into_keys().map(|name| (name, vec![1.0])).collect();
        stage.running_stats_mut().restore(&history)?;

        let optimizer = workload.optimizer(&stage)?;
        let Workload { device, mesh, .. } = workload;
        let (batch, loss) =
            (blank_batch(setting.sequences * setting.seq_len), Tensor::empty(&device, DType::F32, 1, 1)?);
        Ok(Self { stage, blocks, meta, mesh, optimizer, batch, seq_len: setting.seq_len, loss })
    }

    pub fn forward(&mut self) -> Result<Vec<Pass>> {
        let (batch, loss) = (micro_batch(&self.batch, self.seq_len), &self.loss);
        let forward = |&block: &usize| {
            let input = (block > EMBEDDING).then(|| self.stage.boundary(&batch)).transpose()?;
            let (_, pass) =
                self.stage.forward(block..block + 1, &batch, input, Goal::Train { loss, step_targets: 1 })?;
            Ok(pass)
        };
        let passes = self.blocks.iter().map(forward).collect();
        self.stage.shards.release()?;
        passes
    }

    pub fn backward(&mut self, passes: Vec<Pass>, last: bool) -> Result<()> {
        self.unwind(passes, |stage, pass, gradient| Ok(stage.backward(pass, gradient, last).map(drop)?)).map(drop)
    }

    pub fn backward_inputs(&mut self, passes: Vec<Pass>) -> Result<Vec<WeightPass>> {
        self.unwind(passes, |stage, pass, gradient| Ok(stage.backward_inputs(pass, gradient)?.1))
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

    pub fn sent(&self) -> Sent {
        Sent::by(&self.mesh)
    }

    pub fn live_bytes(&self) -> f64 {
        self.meta.usage().live_bytes as f64
    }

    pub fn peak_bytes(&self) -> f64 {
        self.loss.device().peak_memory() as f64
    }

    /// The size of what passes between stages.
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
        for (&block, pass) in self.blocks.iter().zip(passes).rev() {
            let gradient = (block < HEAD).then(|| self.boundary()).transpose()?;
            results.push(backward(&mut self.stage, pass, gradient)?);
        }
        self.stage.shards.release()?;
        Ok(results)
    }
}

/// Ends a step, whether or not it had passes.
pub(super) fn update(stage: &mut Stage, optimizer: Option<&mut Optimizer>) -> Result<()> {
    trainer::reduce_and_update(stage, optimizer, Step::DRY_UPDATE, |_, _| Ok(()))?;
    Ok(stage.end_step(true).map(drop)?)
}

fn micro_batch(Batch { tokens, targets, positions, .. }: &Batch, seq_len: usize) -> MicroBatch<'_> {
    MicroBatch { seq_len, tokens, targets, positions }
}
