//! Refuses to take the run in `output.dir` for that of another config: neither as its result, nor as its beginning.
//!
//! That happens when two points of a sweep, or two configs of the same file name, share an `output.dir`. Where a change
//! may as well be meant, it is applied, and the run as it was before is kept.

use std::path::Path;

use serde::Deserialize;

use super::resume;
use crate::checkpoint::{RunState, keep_for_good};
use crate::config::{Budget, Resolved};
use crate::setup::Session;
use crate::{Config, Error, Event, Observer, Result, output};

/// The keys and tables that change the trained weights by rounding at most. Every other key decides the result.
const NEUTRAL: [&str; 10] = [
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
const COMPARED_BY_CONTENTS: [&str; 4] = ["model.from", "model.init", "data.tokenizer", "data.chat_template"];
/// The lengths of the learning-rate schedule, which follow the budget unless they are set.
const SCHEDULE_LENGTHS: [&str; 2] = ["optimizer.decay_steps", "optimizer.cooldown_steps"];
const TEACHER: &str = "distill.teacher";
/// This decides the result only through the tensor names that `optimizer.groups` match.
const FAMILY: &str = "model.family";

/// The keys that one config's run commonly changes between its stages, so that another value suggests no sweep.
const STAGED: [&str; 4] = ["train.precision", "data.train", "data.seq_len", "data.split"];

/// A key that decides the result, as `[key, value in the config, value in the checkpoint]`.
type Change = [String; 3];

/// Refuses a resumed job that has no step to take, unless the config describes the weights that it has. `steps` is the
/// step at which the config's budget is used up.
pub(super) fn check_same_result(session: &Session, state: &RunState, steps: u64) -> Result<()> {
    let config = session.config;
    let mut changes = deciding_changes(session, state);
    let has_other_budget = changes.iter().any(|[key, ..]| Budget::KEYS.contains(&key.as_str()));
    if has_other_budget && state.step == steps {
        // Lowering the budget to the checkpoint's step ends a run early.
        changes.retain(|[key, ..]| !is_length(key));
    } else if has_other_budget {
        // A length that is not set has only followed the budget.
        changes.retain(|[key, ..]| !SCHEDULE_LENGTHS.contains(&key.as_str()) || config.resolved.has(key));
    }
    if changes.is_empty() {
        return Ok(());
    }
    let limit = if state.step < steps {
        format!("--stop-after above {}", state.step)
    } else {
        config.train.budget.above(state.step, state.tokens)
    };
    Err(Error::refused(format!(
        "output.dir = {:?} holds a run that has already reached step {step}, but this config has{}\n\
         give it another output.dir, start again with --fresh, or raise {limit} to continue that run",
        config.output_dir(),
        list(&changes),
        step = state.step,
    )))
}

/// Refuses to go on with a run under what looks like another run's settings: another config file's, or other values
/// for keys that the run's first command line set.
///
/// Any change is taken as meant if the command line names the run, by its `output.dir` or by its own `run.toml`.
pub(super) fn check_same_run(session: &Session, state: &RunState) -> Result<()> {
    let config = session.config;
    let Some(checkpoint) = session.inputs.resumed() else { return Ok(()) };
    let dir = config.output_dir();
    check_same_teacher(session, state, checkpoint.run())?;
    if names_its_run(config) {
        return Ok(());
    }
    let earlier = &checkpoint.run().config_source;
    // A file that has gone was moved, or was a temporary one.
    let is_other_file = earlier.file != config.source.file && Path::new(&earlier.file).is_file();
    let mut changes = deciding_changes(session, state);
    let is_swept = |key: &str| earlier.is_overridden(key) && !STAGED.contains(&key);
    changes.retain(|[key, ..]| !is_routine(key) && (is_other_file || is_swept(key)));
    if changes.is_empty() {
        return Ok(());
    }
    let origin =
        if is_other_file { format!("of {}", earlier.file) } else { "that began with other --set values".into() };
    Err(Error::refused(format!(
        "output.dir = {dir:?} holds a run {origin}, and this config has{}\n\
         give it another output.dir, or start again with --fresh. To continue that run with these changes, name it: \
         --set output.dir={dir:?}",
        list(&changes),
    )))
}

/// Refuses a `distill.teacher` that has the same value as in the `saved` state, but leads to other weights.
fn check_same_teacher(session: &Session, state: &RunState, saved: &RunState) -> Result<()> {
    let Some(place) = session.inputs.resolved.text(TEACHER) else { return Ok(()) };
    let has_other_weights = saved.teacher.is_some() && saved.teacher != state.teacher;
    if has_other_weights && Resolved::parse(&saved.config).text(TEACHER) == Some(place) {
        return Err(Error::refused(format!(
            "{TEACHER} = {place:?} has other weights than the run has learned from; name the checkpoint, folder or \
             owner/name@revision of the earlier weights, or that of the present ones to change teachers"
        )));
    }
    Ok(())
}

/// Makes a milestone of the checkpoint that the job resumes from, if it trains on under other settings and does not name
/// its run. The job may have been meant as a new experiment, and its saves must not remove what the earlier one reached.
pub(super) fn keep_before_change(session: &Session, state: &RunState, observer: &mut dyn Observer) -> Result<()> {
    let Some(checkpoint) = session.inputs.resumed() else { return Ok(()) };
    if names_its_run(session.config) || deciding_changes(session, state).iter().all(|[key, ..]| is_routine(key)) {
        return Ok(());
    }
    keep_for_good(checkpoint.folder())?;
    let folder = checkpoint.folder().display();
    observer.observe(Event::Note(&format!("{folder} is the last checkpoint of the earlier settings, so it is kept")));
    Ok(())
}

/// Whether the command line names the run, by its `output.dir` or by its own `run.toml`.
fn names_its_run(config: &Config) -> bool {
    let own_file = config.output_dir().join(output::CONFIG).canonicalize().ok();
    config.source.is_overridden("output.dir") || own_file.as_deref() == Some(Path::new(&config.source.file))
}

/// The keys that decide the result and differ from those of the checkpoint that the run resumes from.
fn deciding_changes(session: &Session, state: &RunState) -> Vec<Change> {
    let Some(checkpoint) = session.inputs.resumed() else { return Vec::new() };
    let before = &resume::with_new_defaults(&checkpoint.run().config);
    let now = &resume::with_defaults(session, state);

    let mut ignored = [&NEUTRAL[..], &COMPARED_BY_CONTENTS].concat();
    if session.config.optimizer.groups.is_empty() {
        ignored.push(FAMILY);
    }
    if is_same_mix(before, now) {
        ignored.push("data.train");
    }
    if state.teacher.is_some() && state.teacher == checkpoint.run().teacher {
        ignored.push(TEACHER);
    }
    // The default precision follows the device, and a finished run may be looked at from a host without a GPU.
    let has_default_precision = session.config.resolved.text("train.precision").is_none();
    if has_default_precision && before.text("train.device") != now.text("train.device") {
        ignored.push("train.precision");
    }
    let decides_result = |[key, ..]: &Change| {
        // The architecture has been compared, whichever keys gave it. What is left, such as `init_std`, is in both.
        let is_other_spelling = key.starts_with("model.") && key != FAMILY && !(before.has(key) && now.has(key));
        !is_other_spelling && !ignored.iter().any(|ignored| is_within(key, ignored))
    };
    now.differences(before).into_iter().filter(decides_result).collect()
}

/// Whether changing `key` is part of tending one run, and so never suggests another.
fn is_routine(key: &str) -> bool {
    is_length(key) || key == "data.skip"
}

fn is_length(key: &str) -> bool {
    Budget::KEYS.contains(&key) || SCHEDULE_LENGTHS.contains(&key)
}

fn list(changes: &[Change]) -> String {
    changes.iter().map(|[key, now, before]| format!("\n  {key} = {now}, where the run had {before}")).collect()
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
