//! The config's `[optimizer]` table.

use primus_rt_model::{AdamW, Algorithm, Muon, OptimizerOptions};
use serde::{Deserialize, Serialize};

use super::MAX_STEPS;
use super::reader::{Kind, Reader, number, whole, word};

/// The optimizer, and the schedule of its learning rate.
#[derive(Clone, Debug)]
pub struct OptimizerConfig {
    /// The algorithm, the weight decay and the gradient clipping.
    pub options: OptimizerOptions,
    /// The parameter groups. The first that matches a tensor applies to it.
    pub(crate) groups: Vec<GroupConfig>,
    /// The peak learning rate.
    pub lr: f64,
    schedule: LrDecay,
    min_lr: f64,
    warmup_steps: u64,
    decay_steps: Option<u64>,
    cooldown_steps: Option<u64>,
}

/// One table of `[[optimizer.groups]]`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct GroupConfig {
    /// A glob over the family's tensor names.
    #[serde(rename = "match")]
    pub pattern: String,
    #[serde(default = "unscaled")]
    pub lr_scale: f64,
    pub weight_decay: Option<f64>,
}

/// How the learning rate falls after its warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LrDecay {
    Constant,
    Linear,
    Cosine,
    /// Warm-up, stable, decay: constant, then linear over the last `cooldown_steps`.
    Wsd,
}

/// The keys of `[optimizer]` that set the learning rate, which `train/lr_schedule.rs` computes from them. Checkpoints
/// store these fields.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LrSchedule {
    pub schedule: LrDecay,
    pub lr: f64,
    pub min_lr: f64,
    pub warmup_steps: u64,
    pub decay_steps: u64,
    pub cooldown_steps: u64,
}

impl OptimizerConfig {
    pub(super) fn read(reader: &mut Reader) -> Self {
        let faults = reader.faults.len();
        let lr = reader.or("optimizer.lr", number(0.0..=1e30), 3e-4);
        let schedules = word("\"constant\", \"linear\", \"cosine\" or \"wsd\"");
        let schedule = reader.or("optimizer.schedule", schedules, LrDecay::Cosine);
        let min_lr = reader.or("optimizer.min_lr", number(0.0..=1e30), lr / 10.0);
        if min_lr > lr && schedule != LrDecay::Constant && reader.faults.len() == faults {
            reader.refuse("optimizer.min_lr", format!("it is above optimizer.lr = {lr}; lower it, or remove the key"));
        }
        Self {
            schedule,
            min_lr,
            warmup_steps: reader.or("optimizer.warmup_steps", whole(0..=MAX_STEPS), 0),
            decay_steps: reader.optional("optimizer.decay_steps", whole(1..=MAX_STEPS)),
            cooldown_steps: reader.optional("optimizer.cooldown_steps", whole(0..=MAX_STEPS)),
            groups: reader.optional("optimizer.groups", groups()).unwrap_or_default(),
            lr,
            options: OptimizerOptions {
                algorithm: algorithm(reader),
                weight_decay: reader.or("optimizer.weight_decay", number(0.0..=1e30), 0.1),
                max_grad_norm: reader.or("optimizer.clip", number(0.0..=1e30), 1.0),
            },
        }
    }

    /// Whether the config gives the decay's length in steps, rather than leaving it to the run's budget.
    pub(crate) fn has_decay_length(&self) -> bool {
        self.decay_steps.is_some() || self.cooldown_steps.is_some()
    }

    /// The learning-rate schedule of a run, in which `decay_steps` has the given default.
    pub(crate) fn learning_rate(&self, default_decay_steps: u64) -> LrSchedule {
        let &Self { schedule, lr, min_lr, warmup_steps, .. } = self;
        let decay_steps = self.decay_steps.unwrap_or(default_decay_steps);
        let cooldown_steps = self.cooldown_steps.unwrap_or(decay_steps / 10);
        LrSchedule { schedule, lr, min_lr, warmup_steps, decay_steps, cooldown_steps }
    }
}

fn algorithm(reader: &mut Reader) -> Algorithm {
    #[derive(Serialize, Deserialize)]
    #[serde(rename_all = "lowercase")]
    enum Name {
        AdamW,
        Muon,
    }

    let is_rate = |rate: &f64| (0.0..1.0).contains(rate);
    let betas = Kind::any("two numbers from 0 to below 1, such as [0.9, 0.95]")
        .such_that(move |betas: &[f64; 2]| betas.iter().all(is_rate));
    let adamw = AdamW {
        betas: reader.or("optimizer.betas", betas, [0.9, 0.95]),
        // Padding has zero moments, so an epsilon that is zero in f32 would give 0 / 0.
        eps: reader.or("optimizer.eps", number(1e-30..=1e30), 1e-8),
    };
    let momentum = Kind::any("a number from 0 to below 1").such_that(is_rate);
    match reader.or("optimizer.name", word("\"adamw\" or \"muon\""), Name::AdamW) {
        Name::Muon => Algorithm::Muon(Muon { momentum: reader.or("optimizer.momentum", momentum, 0.95), adamw }),
        Name::AdamW => {
            // Allowed, so that one config serves both optimizers.
            reader.take("optimizer.momentum", momentum);
            Algorithm::AdamW(adamw)
        }
    }
}

fn groups() -> Kind<Vec<GroupConfig>> {
    let is_in_range = |group: &GroupConfig| {
        [group.lr_scale].iter().chain(&group.weight_decay).all(|value| (0.0..=1e30).contains(value))
    };
    Kind::any(
        "[[optimizer.groups]] tables, each with match (a glob in quotes), and optionally lr_scale and weight_decay \
         (numbers from 0 to 1e30)",
    )
    .such_that(move |groups: &Vec<GroupConfig>| groups.iter().all(is_in_range))
}

fn unscaled() -> f64 {
    1.0
}
