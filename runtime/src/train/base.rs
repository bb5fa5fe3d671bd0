//! The base of a run that freezes tensors: recording it, keeping it, and saying how much trains.

use crate::checkpoint::{Base, BaseSource, RunState, keep_for_good};
use crate::config::{ModelConfig, ModelLocation};
use crate::consensus::Consensus;
use crate::setup::{Session, Weights, checksum_of};
use crate::{Event, Observer, Result};

/// What the run's checkpoints record in place of its frozen tensors, if it has any. Every rank must call it.
pub(super) fn identify(session: &Session) -> Result<Option<Base>> {
    let frozen = &session.inputs.groups.frozen;
    let source = match &session.inputs.weights {
        _ if frozen.is_empty() => return Ok(None),
        Weights::Resumed(checkpoint) | Weights::Continued(checkpoint) => return Ok(checkpoint.base()),
        &Weights::Random { seed } => BaseSource::Random { seed },
        Weights::Pretrained(weights) => {
            let checksum = checksum_of(weights, session.world())?;
            let hub_id = match &session.config.model {
                ModelConfig::From { place: ModelLocation::Hub(id), .. } => Some(id.clone()),
                _ => None,
            };
            BaseSource::Pretrained { folder: weights.folder().into(), hub_id, checksum }
        }
        Weights::Borrowed(checkpoint) => {
            BaseSource::Checkpoint { folder: checkpoint.folder().into(), checksum: checkpoint.weights_checksum() }
        }
    };
    Ok(Some(Base::new(source, frozen)))
}

/// Keeps another run from removing the checkpoint that is this run's base.
pub(super) fn protect(session: &Session, state: &RunState, observer: &mut dyn Observer) {
    if let Some(BaseSource::Checkpoint { folder, .. }) = state.base.as_ref().map(|base| &base.source)
        && session.world().is_rank_0()
        && let Err(cause) = keep_for_good(folder)
    {
        observer.observe(Event::Warning(&format!("this run needs its base, which its own run may remove: {cause}")));
    }
}

/// A line for the log on how much of the model trains, unless all of it does.
pub(super) fn describe(session: &Session) -> Option<String> {
    let groups = &session.inputs.groups;
    let count = session.inputs.model.trained_parameter_count(groups);
    match &groups.adapters {
        Some(adapters) => Some(format!("lora: {count} parameters train, in adapters of rank {}", adapters.rank)),
        None => (!groups.frozen.is_empty()).then(|| format!("train.freeze: {count} parameters train")),
    }
}
