//! Where a job starts: at step 0, at its run's own checkpoint, or at another run's.

use std::num::NonZeroU64;
use std::path::Path;

use primus_rt_collectives::Group;
use serde::Serialize;

use super::base;
use super::micro_batch::MicroBatchChoice;
use crate::checkpoint::{Checkpoint, Checksum, RunState, Store};
use crate::config::{Budget, ConfigSource, MAX_STEPS, Resolved};
use crate::output::FolderState;
use crate::setup::{Session, Weights, checksum_of, was_trained_by};
use crate::{Config, DeviceChoice, Error, Event, Observer, Result};

/// The checkpoint that the run in `dir` resumes from, if any. Work that has been lost gets a warning.
pub(super) fn checkpoint(
    dir: &Path,
    found: &FolderState,
    world: &Group,
    observer: &mut dyn Observer,
) -> Result<Option<Checkpoint>> {
    let newest = if found.moves_aside { None } else { Store::of_run(dir).newest(world, observer)? };
    let loss = match (&newest, found.status) {
        (None, Some(status)) => {
            status.check_never_saved(dir)?;
            Some("ended before its first checkpoint: starting again".into())
        }
        _ => found.lost_step().map(|step| format!("saved step {step}, but that checkpoint is gone: going back")),
    };
    if let Some(loss) = loss {
        observer.observe(Event::Warning(&format!("the run in {} {loss}", dir.display())));
    }
    Ok(newest)
}

/// The state that the job starts in, whose `config` is still to be filled in, and the step at which the run is finished.
pub(super) fn state(session: &Session) -> Result<(RunState, u64)> {
    let Session { config, inputs, .. } = session;
    let mut state = RunState {
        step: 0,
        updates: 0,
        skipped_in_a_row: 0,
        tokens: 0,
        model: inputs.spec.clone(),
        family: config.family.clone(),
        data: inputs.data.start(),
        token_files: Default::default(),
        config_source: config.source.clone(),
        learning_rate: config.optimizer.learning_rate(1),
        schedule_step_tokens: schedule_step_tokens(session),
        config: String::new(),
        statistics: Default::default(),
        base: base::identify(session)?,
        adapters: inputs.groups.adapters.clone(),
        teacher: teacher_checksum(session)?,
    };
    if let Some(checkpoint) = inputs.carried_on() {
        let saved = checkpoint.run();
        let &RunState { step, skipped_in_a_row, tokens, .. } = saved;
        let updates = updates(session, checkpoint)?;
        state = RunState { step, updates, skipped_in_a_row, tokens, ..state };
        if inputs.resumed().is_some() {
            state.data = inputs.data.resume(&saved.data)?;
            state.token_files = saved.token_files.clone();
            state.config_source = ConfigSource { file: config.source.file.clone(), ..saved.config_source.clone() };
        } else {
            state.data = inputs.data.branch(&saved.data)?;
        }
    }
    let steps = steps_of_budget(session, &state)?;
    if inputs.resumed().is_none() && steps <= state.step {
        let problem = match state.step {
            0 => "data.skip leaves no batch of it; raise it".into(),
            step => format!(
                "model.init = \"continue\" goes on counting from step {step}; raise {}",
                config.train.budget.above(step, state.tokens)
            ),
        };
        return Err(Error::refused(format!("{}: {problem}", config.train.budget)));
    }
    let schedule_steps = state.schedule_step(steps, session.tokens_per_step()) as u64;
    state.learning_rate = config.optimizer.learning_rate(schedule_steps);
    Ok((state, steps))
}

/// The tokens in a step of the learning-rate schedule, if that follows a budget of tokens or epochs.
///
/// They are those of the run's first steps, so the rate depends on the tokens so far and another batch makes no jump.
fn schedule_step_tokens(session: &Session) -> Option<NonZeroU64> {
    let config = session.config;
    if matches!(config.train.budget, Budget::Steps(_)) || config.optimizer.has_decay_length() {
        return None;
    }
    let saved = session.inputs.carried_on().map(Checkpoint::run);
    let earlier = saved.and_then(|run| run.schedule_step_tokens.or(NonZeroU64::new(run.tokens / run.step.max(1))));
    earlier.or(NonZeroU64::new(session.tokens_per_step()))
}

/// The checksum of the teacher's weights, if the run has a teacher. Every rank must call it.
fn teacher_checksum(session: &Session) -> Result<Option<Checksum>> {
    match &session.inputs.teacher {
        Some(Weights::Pretrained(weights)) => checksum_of(weights, session.world()).map(Some),
        other => Ok(other.as_ref().and_then(Weights::checkpoint).map(Checkpoint::weights_checksum)),
    }
}

/// The first step at which a run that goes on from `state` has used up its budget.
fn steps_of_budget(session: &Session, state: &RunState) -> Result<u64> {
    let budget = session.config.train.budget;
    let steps_left = match budget {
        Budget::Steps(steps) => return Ok(steps),
        // The division rounds up. Earlier jobs may have had other batches.
        Budget::Tokens(tokens) => {
            -(i128::from(state.tokens) - i128::from(tokens)).div_euclid(session.tokens_per_step().into())
        }
        Budget::Epochs(epochs) => session.inputs.data.steps_to_epochs(&state.data, epochs).ok_or_else(|| {
            Error::refused(format!("{budget}: mock data has no end; use train.steps or train.tokens"))
        })?,
    };
    match (i128::from(state.step) + steps_left).max(0) {
        steps if steps <= MAX_STEPS.into() => Ok(steps as u64),
        steps => Err(Error::refused(format!("{budget}: that is {steps} steps, and a run has at most {MAX_STEPS}"))),
    }
}

/// The number of updates that the optimizer has made: none, if a branch starts another one. A resumed run may not.
fn updates(session: &Session, checkpoint: &Checkpoint) -> Result<u64> {
    let algorithm = session.config.optimizer.options.algorithm;
    match session.inputs.resumed() {
        _ if was_trained_by(checkpoint, algorithm) => Ok(checkpoint.run().updates),
        None => Ok(0),
        Some(_) => Err(Error::refused(format!(
            "optimizer.name = {:?}: {folder} holds the state of another optimizer; change it back, or branch into a new \
             output.dir with model = {{ from = {folder:?}, init = \"continue\" }}",
            algorithm.name(),
            folder = checkpoint.folder().display(),
        ))),
    }
}

/// Whether the global batch or the sequence length differs from that of the checkpoint. The gradients then have other
/// magnitudes, so the FP8 amax histories do not carry over.
pub(super) fn has_other_batch(session: &Session) -> bool {
    session.inputs.carried_on().is_some_and(|checkpoint| {
        let before = Resolved::parse(&checkpoint.run().config);
        let data = &session.config.data;
        ["train.global_batch", "data.seq_len"].map(|key| before.get(key)) != [data.global_batch, data.seq_len].map(Some)
    })
}

/// Fills in the last defaults, and logs how the config differs from that of the checkpoint.
pub(super) fn resolve(
    session: &Session,
    state: &RunState,
    choice: &MicroBatchChoice,
    observer: &mut dyn Observer,
) -> Resolved {
    let mut resolved = with_defaults(session, state);
    resolved.set("train.micro_batch", session.config.train.micro_batch.unwrap_or(choice.micro_batch));
    let Some(checkpoint) = session.inputs.carried_on() else { return resolved };
    let before = with_new_defaults(&checkpoint.run().config);
    let is_own = session.inputs.resumed().is_some();
    let verb = if is_own { "resuming" } else { "branching" };
    observer.observe(Event::Note(&format!("{verb} from {}", checkpoint.folder().display())));
    // A branch has the same model and tokenizer under other keys.
    let is_of_model = |change: &str| change.starts_with("model.") || change.starts_with("data.tokenizer ");
    for change in resolved.changes_since(&before).iter().filter(|change| is_own || !is_of_model(change)) {
        observer.observe(Event::Note(change));
    }
    if !was_trained_by(checkpoint, session.config.optimizer.options.algorithm) {
        observer.observe(Event::Note("the new optimizer starts with zeroed moments"));
    }
    let skipped_before = before.get::<Vec<[u64; 2]>>("data.skip").unwrap_or_default();
    let behind = state.data.batches();
    for range in session.config.data.skip.iter().filter(|range| range[0] <= behind && !skipped_before.contains(range)) {
        observer.observe(Event::Warning(&format!(
            "data.skip has {range:?}, but the checkpoint is already past batch {behind}; to do without earlier \
             batches, branch from an earlier checkpoint with model.init = \"continue\""
        )));
    }
    resolved
}

/// A checkpoint's config, with the defaults of the keys that its release did not have.
pub(super) fn with_new_defaults(saved: &str) -> Resolved {
    let mut resolved = Resolved::parse(saved);
    if let Ok(config) = Config::parse(saved, Path::new("run.toml"), &[]) {
        resolved.fill_from(config.resolved);
    }
    resolved
}

/// The config with the defaults that follow from the device, the model, the data and the run's length.
pub(super) fn with_defaults(session: &Session, state: &RunState) -> Resolved {
    #[derive(Serialize)]
    #[serde(untagged)]
    enum Mark<'a> {
        Token(&'a str),
        Off(bool),
    }

    let mut resolved = session.inputs.resolved.clone();
    resolved.set("train.precision", session.precision);
    let gpu = session.device.as_gpu().map(|gpu| [DeviceChoice::Cuda, DeviceChoice::Rocm][gpu.vendor()]);
    resolved.set("train.device", gpu.unwrap_or(DeviceChoice::Cpu));
    resolved.set("moe.aux_loss", session.config.moe.aux_loss(&session.inputs.spec));
    resolved.set("moe.bias_update", session.config.moe.bias_update(&session.inputs.spec));
    resolved.set_all("optimizer", state.learning_rate);
    for (key, token) in ["data.bos", "data.eos"].into_iter().zip(session.inputs.data.marks().into_iter().flatten()) {
        resolved.set(key, token.map_or(Mark::Off(false), Mark::Token));
    }
    resolved
}
