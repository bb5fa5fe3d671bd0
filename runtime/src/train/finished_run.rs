//! Refuses to present a finished run as the result of another config.
//!
//! That happens when two points of a sweep, or two configs of the same file name, share an `output.dir`.

use std::path::Path;

use serde::Deserialize;

use super::resume;
use crate::checkpoint::RunState;
use crate::config::Resolved;
use crate::setup::Session;
use crate::{Config, Error, Result};

/// The keys and tables that change the trained weights by rounding at most. Every other key decides the result.
const NEUTRAL: [&str; 11] = [
    "model.family",
    "model.max_length",
    "data.valid",
    "train.micro_batch",
    "train.recompute",
    "train.device",
    "train.time_limit_s",
    "parallel",
    "eval",
    "checkpoint",
    "output",
];
/// The keys whose paths may move. Opening the checkpoint has already compared the files that they lead to.
const COMPARED_BY_CONTENTS: [&str; 3] = ["model.from", "model.init", "data.tokenizer"];
/// The keys that change when a run is ended early, by lowering `train.steps` to its checkpoint's step.
const LENGTH: [&str; 3] = ["train.steps", "optimizer.decay_steps", "optimizer.cooldown_steps"];

/// Refuses a resumed job that has no step to take, unless the config describes the weights that it has.
pub(super) fn check_same_result(session: &Session, state: &RunState) -> Result<()> {
    let config = session.config;
    let Some(checkpoint) = session.inputs.resumed() else { return Ok(()) };
    let before = &with_new_defaults(&checkpoint.run().config);
    let now = &resume::with_defaults(session, state);

    let mut ignored = [&NEUTRAL[..], &COMPARED_BY_CONTENTS].concat();
    if state.step == config.train.steps && before.get("train.steps") != Some(state.step) {
        ignored.extend(LENGTH);
    }
    if is_same_mix(before, now) {
        ignored.push("data.train");
    }
    // The default precision follows the device, and a finished run may be looked at from a host without a GPU.
    if config.resolved.text("train.precision").is_none() && before.text("train.device") != now.text("train.device") {
        ignored.push("train.precision");
    }
    let decides_result = |[key, ..]: &[String; 3]| {
        // The architecture has been compared, whichever keys gave it. What is left, such as `init_std`, is in both.
        let is_other_spelling = key.starts_with("model.") && !(before.has(key) && now.has(key));
        !is_other_spelling && !ignored.iter().any(|ignored| is_within(key, ignored))
    };
    let differences = now.differences(before).into_iter().filter(decides_result);
    let lines: Vec<_> =
        differences.map(|[key, now, before]| format!("\n  {key} = {now}, where the run had {before}")).collect();
    if lines.is_empty() {
        return Ok(());
    }
    let limit = if state.step >= config.train.steps { "train.steps" } else { "--stop-after" };
    Err(Error::refused(format!(
        "output.dir = {:?} holds a run that has already reached step {step}, but this config has{}\n\
         give it another output.dir, start again with --fresh, or raise {limit} above {step} to continue that run",
        config.output_dir(),
        lines.concat(),
        step = state.step,
    )))
}

/// A checkpoint's config, with the defaults of the keys that its release did not have.
fn with_new_defaults(saved: &str) -> Resolved {
    let mut resolved = Resolved::parse(saved);
    if let Ok(config) = Config::parse(saved, Path::new("run.toml"), &[]) {
        resolved.fill_from(config.resolved);
    }
    resolved
}

/// Whether the two values of `data.train` differ only in where their sources lie.
fn is_same_mix(before: &Resolved, now: &Resolved) -> bool {
    #[derive(Deserialize)]
    struct MixEntry {
        path: String,
        weight: Option<f64>,
    }

    let mix = |config: &Resolved| {
        let single = || vec![MixEntry { path: config.text("data.train").unwrap_or_default().into(), weight: None }];
        config.get::<Vec<MixEntry>>("data.train").unwrap_or_else(single)
    };
    let old_mix = mix(before);
    let new_mix = mix(now);
    let is_same = |(old, new): (&MixEntry, &MixEntry)| {
        let is_reordered = old.path != new.path && old_mix.iter().any(|other| other.path == new.path);
        old.weight == new.weight && !is_reordered
    };
    old_mix.len() == new_mix.len() && old_mix.iter().zip(&new_mix).all(is_same)
}

fn is_within(key: &str, key_or_table: &str) -> bool {
    key.strip_prefix(key_or_table).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}
