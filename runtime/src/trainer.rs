//! One step on one rank. Logging, evaluation and checkpoints belong to the caller.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use primus_rt_collectives::{Group, Mesh};
use primus_rt_data::Batch;
use primus_rt_kernels::ops::AdamW;
use primus_rt_kernels::{DType, Device, Tensor};
use primus_rt_model::{Export, MicroBatch, Model, Shards};

use crate::output::dump;
use crate::report::{Notice, PendingReport, Report};
use crate::schedule::{self, Action};
use crate::session::Session;
use crate::{Error, Result};

pub(crate) struct Trainer<'a> {
    pub shards: Shards,
    model: &'a Model,
    export: &'a Export,
    device: Device,
    world: Group,
    seq_len: usize,
    /// The sequences of this rank's batch that make each micro-batch.
    micro_batches: Vec<Range<usize>>,
    overlap: bool,
}

pub(crate) struct Step<'a> {
    /// This rank's sequences.
    pub batch: &'a Batch,
    /// The counted targets of all ranks.
    pub targets: u64,
    pub adamw: AdamW,
    /// Where to write the gradients.
    pub dump: Option<&'a Path>,
    pub notice: Notice,
}

impl<'a> Trainer<'a> {
    /// Allocates the session's model, with its weights unset. A dry run passes another device and mesh.
    pub fn new(session: &'a Session, device: &Device, mesh: &Mesh, micro_batches: Vec<Range<usize>>) -> Result<Self> {
        Ok(Self {
            shards: Shards::new(&session.inputs.model, device, mesh, session.precision.dtype(), session.purpose)?,
            model: &session.inputs.model,
            export: &session.inputs.export,
            device: device.clone(),
            world: mesh.world().clone(),
            seq_len: session.config.data.seq_len,
            micro_batches,
            overlap: session.config.parallel.overlap,
        })
    }

    /// Weights and moments stay as they are if the report's norm is not finite.
    pub fn step(&mut self, step: &Step) -> Result<Report> {
        let loss = Tensor::zeros(&self.device, DType::F32, 1, 1)?;
        let mut passes = BTreeMap::new();
        for action in schedule::one_stage(self.micro_batches.len()) {
            match action {
                Action::Forward(micro) => {
                    let batch = sequences(step.batch, self.seq_len, &self.micro_batches[micro]);
                    passes.insert(micro, self.model.forward(&mut self.shards, &batch, &loss, step.targets)?);
                }
                Action::Backward { micro, last } => {
                    let pass =
                        passes.remove(&micro).ok_or_else(|| Error::failed(format!("{action:?} comes too soon")))?;
                    pass.backward(&mut self.shards, last && self.overlap)?;
                }
            }
        }
        let norm_squared = self.shards.finish_gradients()?;
        if let Some(path) = step.dump {
            dump::gradients(path, self.export, &mut self.shards, &self.world)?;
        }
        // Ahead of the update, whose gathers can then run on into the next step.
        let report = PendingReport::start(&self.world, &loss, &norm_squared, step.notice)?;
        self.shards.update(&step.adamw, &norm_squared)?;
        report.wait() // the only host wait in a step
    }

    /// The cross-entropy of this rank's sequences, summed over their counted targets.
    pub fn loss_sum(&mut self, batch: &Batch) -> Result<f64> {
        let loss = Tensor::zeros(&self.device, DType::F32, 1, 1)?;
        for range in &self.micro_batches {
            self.model.evaluate(&mut self.shards, &sequences(batch, self.seq_len, range), &loss)?;
        }
        Ok(loss.to_f32()?.into_iter().map(f64::from).sum())
    }
}

pub(crate) fn sequences<'a>(batch: &'a Batch, seq_len: usize, range: &Range<usize>) -> MicroBatch<'a> {
    let part = |all: &'a [i32]| &all[range.start * seq_len..range.end * seq_len];
    MicroBatch {
        seq_len,
        tokens: part(&batch.tokens),
        targets: part(&batch.targets),
        positions: part(&batch.positions),
    }
}
