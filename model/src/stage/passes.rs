//! The forward and backward passes through a stage's units.

use std::ops::Range;

use primus_rt_kernels::{NvtxRange, Tensor};

use super::Stage;
use crate::autograd::{GradReader, Recording, Residual, ResidualGradWriter, Tape, WeightSteps};
use crate::error::{Error, Result};
use crate::nn::Targets;
use crate::objective::LossSums;
use crate::observe::Observer;
use crate::options::Recompute;
use crate::params::Region;
use crate::tokens::{LocalBatch, MicroBatch};
use crate::zero::WeightUse;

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

impl Stage {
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
    pub(super) fn run_to_loss(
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
    pub(super) fn unshard_and_prefetch(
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
}
