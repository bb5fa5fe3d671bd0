//! Where a job starts: at step 0, at its run's own checkpoint, or at another run's.

use std::path::Path;

use primus_rt_collectives::Group;
use serde::Serialize;

use super::micro_batch::MicroBatchChoice;
use crate::checkpoint::{Checkpoint, RunState, Store};
use crate::config::Resolved;
use crate::output::FolderState;
use crate::setup::{Session, was_trained_by};
use crate::{DeviceChoice, Error, Event, Observer, Result};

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

/// The state that the job starts in. Its `config` is still to be filled in.
pub(super) fn state(session: &Session) -> Result<RunState> {
    let Session { config, inputs, .. } = session;
    let new = RunState {
        step: 0,
        updates: 0,
        skipped_in_a_row: 0,
        tokens: 0,
        model: inputs.spec.clone(),
        family: config.family.clone(),
        data: inputs.data.start(),
        learning_rate: config.optimizer.learning_rate(config.train.steps),
        config: String::new(),
        statistics: Default::default(),
    };
    let Some(checkpoint) = inputs.carried_on() else { return Ok(new) };
    let saved = checkpoint.run();
    let &RunState { step, skipped_in_a_row, tokens, .. } = saved;
    let updates = updates(session, checkpoint)?;
    let steps = config.train.steps;
    let data = match inputs.resumed() {
        Some(_) => inputs.data.resume(&saved.data)?,
        None if step < steps => inputs.data.branch(&saved.data)?,
        None => {
            return Err(Error::refused(format!(
                "train.steps = {steps}: model.init = \"continue\" goes on counting from step {step}; raise it above that"
            )));
        }
    };
    Ok(RunState { step, updates, skipped_in_a_row, tokens, data, ..new })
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
    let before = Resolved::parse(&checkpoint.run().config);
    let is_own = session.inputs.resumed().is_some();
    let verb = if is_own { "resuming" } else { "branching" };
    observer.observe(Event::Note(&format!("{verb} from {}", checkpoint.folder().display())));
    // A branch has the same model under other keys.
    for change in resolved.changes_since(&before).iter().filter(|change| is_own || !change.starts_with("model.")) {
        observer.observe(Event::Note(change));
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

/// The config with the defaults that follow from the device, the model, the data and `train.steps`.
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
