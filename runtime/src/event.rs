//! The events that a run reports, and the trait that receives them.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;

/// Watches a run. Every rank's observer sees the same events, so a program shows those of rank 0.
pub trait Observer {
    /// Called between steps, on the rank's own thread.
    fn observe(&mut self, event: Event<'_>);
}

impl<F: FnMut(Event<'_>)> Observer for F {
    fn observe(&mut self, event: Event<'_>) {
        self(event);
    }
}

/// Something that happened in a run.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// Everything is checked and loaded, and the first step is next.
    Start(&'a Start),
    /// A step has ended.
    Step(&'a StepMetrics),
    /// The validation loss has been measured.
    Evaluation(&'a Evaluation),
    /// A checkpoint is complete.
    #[non_exhaustive]
    Checkpoint {
        /// The last step that the checkpoint includes.
        step: u64,
        /// The checkpoint's folder.
        path: &'a Path,
        /// How long the save took.
        took: Duration,
        /// The longest that the save blocked this rank's training, if it ran in the background.
        stall: Option<Duration>,
    },
    /// The next piece of a sample's text. The first is the prompt.
    Text(&'a str),
    /// A line for the log.
    Note(&'a str),
    /// A problem that the user should look at. The run goes on.
    Warning(&'a str),
}

/// The run that is about to train.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Start {
    /// The number of the model's parameters, tied ones counted once.
    pub parameters: u64,
    /// The number of steps already taken: 0, or the step of the checkpoint that the run resumes from.
    pub done_steps: u64,
    /// The step after which this job ends, unless its time limit comes first.
    pub last_step: u64,
    /// `train.steps`, or the number of steps that `train.tokens` or `train.epochs` comes to.
    pub steps: u64,
    /// Sequences per step, over all ranks.
    pub global_batch: usize,
    /// Sequences that a rank takes in one forward pass.
    pub micro_batch: usize,
    /// Tokens per sequence.
    pub seq_len: usize,
    /// `train.precision`, as resolved.
    pub precision: &'static str,
    /// The folder that the run writes to.
    pub output_dir: PathBuf,
}

/// A step's line in `metrics.jsonl`. Non-finite numbers are written as null.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StepMetrics {
    /// The step's number, counted from 1.
    pub step: u64,
    /// Mean cross-entropy over the counted targets, before the update; NaN if there are none.
    pub loss: f64,
    /// The mean z-loss times `train.z_loss`, if that is on. It is not included in `loss`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub z_loss: Option<f64>,
    /// With a teacher: the mean KL divergence before `distill.weight`, or the mixers' summed mean distances.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub distill_loss: Option<f64>,
    /// The gradient's L2 norm, before clipping.
    pub grad_norm: f64,
    /// The learning rate of this step.
    pub lr: f64,
    /// The number of targets that count towards this step's loss, over all ranks.
    pub targets: u64,
    /// The number of tokens trained on so far.
    pub tokens: u64,
    /// The whole job's speed in this step.
    pub tokens_per_s: f64,
    /// Model FLOPs utilization: the model's FLOPs as a share of the devices' peak, where that is known.
    pub mfu: Option<f64>,
    /// The most memory that any rank's tensors have taken.
    pub peak_memory_bytes: u64,
    /// In `fp8` alone: how many activations and gradients had values beyond their FP8 scale, which were clipped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub saturated_tensors: Option<u64>,
    /// The name of the one of those that was furthest beyond its scale.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub most_saturated: Option<String>,
    /// With experts: the busiest expert's tokens over its layer's mean, in the layer where that ratio is highest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expert_load: Option<f64>,
    /// With experts: how many experts, over all layers, took no token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_experts: Option<u64>,
    /// The load-balancing loss times `moe.aux_loss`, if that is on. It is not included in `loss`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub aux_loss: Option<f64>,
}

/// An evaluation's line in `metrics.jsonl`, which is also what `eval --json` prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The number of steps that the weights have been trained for.
    pub step: u64,
    /// Mean cross-entropy over the counted targets.
    pub valid_loss: f64,
    /// How many targets were counted.
    pub valid_targets: u64,
    /// Each source's part of the result, if the validation data has several.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub valid_sources: Vec<SourceEvaluation>,
}

/// The validation loss of one source.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SourceEvaluation {
    /// The entry of `data.valid`, or of `data.train` under `data.split`, as an absolute path.
    pub path: String,
    /// Mean cross-entropy over the source's counted targets; NaN if `eval.batches` reaches none.
    pub valid_loss: f64,
    /// How many of its targets were counted.
    pub valid_targets: u64,
}
