//! One rank's part of a model, and passes through its blocks.

use std::ops::Range;
use std::sync::Arc;

use primus_rt_collectives::{Axis, Mesh};
use primus_rt_kernels::{Device, Tensor, padded};

use crate::api::ContextExchange;
use crate::autograd::{GradReader, Recording, Residual, SumGradient, Tape, WeightSteps};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::nn::Targets;
use crate::observe::Observer;
use crate::optim::GradNorm;
use crate::options::{Recompute, StageOptions};
use crate::params::Region;
use crate::partition::Partition;
use crate::spec::ModelSpec;
use crate::statistics::{RunningStats, StepEnd};
use crate::tokens::{MicroBatch, Tokens, ZigzagLayout};
use crate::transformer::Transformer;
use crate::zero::{ShardedParams, WeightUse};

/// What a forward is for. Each rank adds its share of the cross-entropy, summed over the counted targets, to the one
/// f32 in `loss`; the sum over the world is the total.
pub enum Goal<'a> {
    /// A backward will follow.
    Train {
        /// Added to.
        loss: &'a Tensor,
        /// The step's counted targets on all ranks. Gradients are those of the summed loss over this count.
        step_targets: u64,
    },
    /// Nothing is saved, and the gradients are left alone.
    Evaluate {
        /// Added to.
        loss: &'a Tensor,
    },
    /// Collects this rank's regions of the stream after the `embedding` and after each `block.N`, which are
    /// `[sequences, seq_len, hidden_size]`, and of the first sequence's `logits`. It waits for the device.
    Observe(&'a mut Vec<(Region, Vec<f32>)>),
}

/// A micro-batch whose forward through some blocks has run: what their backward needs.
#[must_use = "a forward may already have added to the head's gradient, so its backward must follow"]
pub struct Pass {
    blocks: Range<usize>,
    recordings: Vec<Recording>,
    input: Option<GradReader>,
    output: Option<SumGradient>,
}

/// The half of a backward that makes the matrices' gradients, put off.
#[must_use = "the gradients are incomplete without it"]
pub struct WeightPass(Vec<(usize, WeightSteps)>);

/// A block, and the products that are about to read its matrices.
type Visit = (usize, WeightUse);

/// The blocks that one rank runs, and their state.
///
/// Tensor, context, expert and data parallelism happen inside its calls, which all ranks of a pipeline stage make alike.
/// Carrying tensors between stages is the caller's work.
pub struct Stage {
    /// The weights and their gradients.
    pub shards: ShardedParams,
    pub(crate) spec: ModelSpec,
    pub(crate) transformer: Transformer,
    options: StageOptions,
    /// Present under context parallelism.
    exchange: Option<Arc<dyn ContextExchange>>,
}

impl Stage {
    /// Allocates this rank's share. Its weights are unspecified until they are initialized or loaded.
    pub fn new(model: &Model, device: &Device, mesh: &Mesh, options: &StageOptions) -> Result<Self> {
        let mut faults = model.faults(&mesh.layout());
        faults.extend(options.groups.faults(model.tensors().map(|tensor| tensor.name)));
        let holders = &options.holders;
        if !faults.is_empty() {
            return Err(Error::Invalid(faults));
        }
        if ![0, model.units()].contains(&holders.len()) || holders.iter().any(|&rank| rank >= mesh.layout().pp) {
            return Err(Error::Misuse(format!("{holders:?} does not give each of {} blocks a stage", model.units())));
        }
        let shares = [Axis::Tp, Axis::Ep].map(|axis| Partition::in_group(mesh.group(axis)));
        let transformer = Transformer::new(&model.spec, shares, options.fp8, options.kept_in_bf16, &options.groups)?;
        let exchange = options.exchange.open(mesh, device)?;
        let shards = ShardedParams::new(&transformer.layout, model.spec.tie_embeddings, device, mesh, options)?;
        Ok(Self { shards, spec: model.spec.clone(), transformer, options: options.clone(), exchange })
    }

    /// An empty tensor for what passes between stages: a forward's input, or the gradient of its output.
    pub fn boundary(&self, batch: &MicroBatch) -> Result<Tensor> {
        let rows = self.runs(batch)?.rows() / self.shards.group(Axis::Tp).size();
        Ok(Tensor::empty(self.shards.device(), self.options.precision, rows, padded(self.spec.hidden_size))?)
    }

    /// ZigzagLayout this rank's tokens of `batch`, which holds whole sequences, through `blocks`.
    ///
    /// There is an `input` unless they start with the embedding, and an output unless they end with the head.
    pub fn forward(
        &mut self,
        blocks: Range<usize>,
        batch: &MicroBatch,
        input: Option<Tensor>,
        goal: Goal,
    ) -> Result<(Option<Tensor>, Pass)> {
        let (runs, last, head) = (self.runs(batch)?, self.transformer.last_unit(), self.transformer.head);
        let tokens = &Tokens::new(batch, runs, &self.shards, self.exchange.clone())?;
        let (loss, gradient_scale) = match goal {
            Goal::Train { loss, step_targets } => (loss, Some((step_targets.max(1) as f64).recip() as f32)),
            Goal::Evaluate { loss } => (loss, None),
            Goal::Observe(found) => {
                let mut observer = Observer::new(self, batch, runs, found);
                return self.run(blocks, tokens, input, false, |t, block, stream| observer.see(t, block, stream));
            }
        };
        self.run(blocks, tokens, input, gradient_scale.is_some(), |t, block, stream| {
            if block < last {
                return Ok(Some(stream));
            }
            t.head_loss(stream.residual, head, Targets { ids: &tokens.targets, loss, gradient_scale }).map(|()| None)
        })
    }

    /// Adds a pass's gradients to those in the shards, from the gradient of its output. Returns that of its input.
    ///
    /// If it is the step's `last` through these blocks, each one's sum over the ranks starts as soon as it is done.
    pub fn backward(&mut self, pass: Pass, d_output: Option<Tensor>, last: bool) -> Result<Option<Tensor>> {
        self.unwind(pass, d_output, |shards, block, recording| {
            recording.backward(shards)?;
            shards.reduce(block, last)
        })
    }

    /// The half of [`backward`](Self::backward) that the stage before waits for.
    pub fn backward_inputs(&mut self, pass: Pass, d_output: Option<Tensor>) -> Result<(Option<Tensor>, WeightPass)> {
        let mut put_off = Vec::new();
        let d_input = self.unwind(pass, d_output, |shards, block, recording| {
            recording.backward_inputs(shards).map(|steps| put_off.push((block, steps)))
        })?;
        Ok((d_input, WeightPass(put_off)))
    }

    /// The other half. It reads no matrix, so ZeRO 3 gathers nothing for it.
    pub fn backward_weights(&mut self, pass: WeightPass, last: bool) -> Result<()> {
        pass.0.into_iter().try_for_each(|(block, steps)| {
            steps.run(&self.shards)?;
            self.shards.reduce(block, last)
        })
    }

    /// Completes the sums of the step's gradients and running statistics over the ranks, and returns the gradient's norm.
    ///
    /// A step is any number of passes, this call, [`Optimizer::update`](crate::Optimizer::update) and
    /// [`end_step`](Self::end_step). Only the last may wait for the device.
    pub fn reduce_gradients(&mut self) -> Result<GradNorm> {
        self.shards.finish_gradients()?;
        let world = self.shards.world();
        self.running_stats().reduce(world)?;
        GradNorm::measure(&self.shards, world)
    }

    /// Reads back the step's running statistics. If its update was `applied`, they move the routers' biases and later FP8
    /// scales. With neither experts nor delayed scaling, it does not wait for the device.
    pub fn end_step(&mut self, applied: bool) -> Result<StepEnd> {
        if applied {
            for (bias, update) in self.running_stats().router_bias_updates()? {
                self.shards.add_to_vector(bias, &update)?;
            }
        }
        self.running_stats_mut().end_step(applied)
    }

    /// The FP8 amax histories and the experts' loads.
    pub fn running_stats(&self) -> &RunningStats {
        &self.shards.running_stats
    }

    /// The FP8 amax histories and the experts' loads, for changing.
    pub fn running_stats_mut(&mut self) -> &mut RunningStats {
        &mut self.shards.running_stats
    }

    /// The one forward. `after` gets each block's output, and returns it unless that was the final norm's.
    pub(crate) fn run(
        &mut self,
        blocks: Range<usize>,
        tokens: &Tokens,
        input: Option<Tensor>,
        records: bool,
        mut after: impl FnMut(&mut Tape, usize, Residual) -> Result<Option<Residual>>,
    ) -> Result<(Option<Tensor>, Pass)> {
        let (mut stream, input) = input.map(Residual::entering).unzip();
        let mut recordings = Vec::new();
        for block in blocks.clone() {
            let back = records.then_some((block.wrapping_sub(1), self.backward_reading()));
            self.focus((block, WeightUse::Forward), &blocks, block + 1, back)?;
            let mut tape = Tape::new(&self.shards, records.then_some(self.options.recompute));
            let output = self.transformer.forward(&mut tape, block, stream, tokens)?;
            stream = after(&mut tape, block, output)?;
            recordings.push(tape.finish());
        }
        let (value, output) = stream.map(Residual::leave).transpose()?.unzip();
        Ok((value, Pass { blocks, recordings, input, output }))
    }

    fn unwind(
        &mut self,
        Pass { blocks, recordings, input, output }: Pass,
        d_output: Option<Tensor>,
        mut backward: impl FnMut(&mut ShardedParams, usize, Recording) -> Result<()>,
    ) -> Result<Option<Tensor>> {
        match (output, d_output) {
            (Some(output), Some(gradient)) => output.send(&gradient)?,
            (None, None) => {}
            _ => return Err(Error::Misuse("a backward takes a gradient exactly if its forward gave an output".into())),
        }
        for (block, recording) in blocks.clone().zip(recordings).rev() {
            let back = Some((block + 1, WeightUse::Forward));
            self.focus((block, self.backward_reading()), &blocks, block.wrapping_sub(1), back)?;
            backward(&mut self.shards, block, recording)?;
        }
        input.map(GradReader::take).transpose()
    }

    /// Readies a block, and fetches the one `ahead` if it is among `blocks`, or else the one on the way `back`,
    /// since a pass that ends here is mostly followed by one in the other direction.
    fn focus(&mut self, now: Visit, blocks: &Range<usize>, ahead: usize, back: Option<Visit>) -> Result<()> {
        let next = [(ahead, now.1)].into_iter().chain(back).find(|(next, _)| blocks.contains(next)).unwrap_or(now);
        self.shards.unshard_and_prefetch(
            (&self.transformer.weights_of(now.0), now.1),
            (&self.transformer.weights_of(next.0), next.1),
        )
    }

    fn backward_reading(&self) -> WeightUse {
        if self.options.recompute == Recompute::Full { WeightUse::Both } else { WeightUse::Backward }
    }

    fn runs(&self, batch: &MicroBatch) -> Result<ZigzagLayout> {
        ZigzagLayout::new(batch, &self.shards, self.spec.halo())
    }
}
