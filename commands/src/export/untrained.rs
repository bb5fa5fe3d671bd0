//! Keeping the tensors of a run's source that training skips, such as a vision tower or multi-token prediction layers.

use std::path::{Path, PathBuf};

use primus_rt_model::{Export, read_spec, untrained_by_config};
use primus_rt_runtime::checkpoint::{BaseSource, Checkpoint, Store};
use primus_rt_runtime::config::{Init, Resolved};
use primus_rt_runtime::{Error, Event, Observer, Result};

use super::base::Base;

/// The most earlier runs through which the source is traced. It ends the search among runs that name each other.
const MAX_ANCESTORS: usize = 64;

/// The run's source as a base, and the export that is modelled on it, if the source has untrained tensors.
///
/// If they cannot be kept in an export as `family`, a warning names them.
pub(super) fn keep(checkpoint: &Checkpoint, family: &str, observer: &mut dyn Observer) -> Option<(Base, Export)> {
    let source = source_of(checkpoint)?;
    let run = checkpoint.run();
    // Checkpoints of format 1 do not record these patterns.
    let patterns = [
        run.model.untrained().to_vec(),
        read_spec(&source).map(|spec| spec.untrained().to_vec()).unwrap_or_default(),
        checkpoint.source_config().and_then(|path| untrained_by_config(&path).ok()).unwrap_or_default(),
    ];
    let patterns = patterns.into_iter().find(|patterns| !patterns.is_empty())?;

    let modelled = || -> Result<_> {
        let base = Base::open(&source, run)?;
        let export = Export::like(checkpoint.merged_model(), &base.folder)?;
        match read_spec(&base.folder)?.untrained() {
            [] if run.model.untrained().is_empty() => Ok(None),
            [] => Err(Error::refused("it has lost them")),
            _ if export.family != family => Err(Error::refused(format!("the {family} family has no place for them"))),
            _ => Ok(Some((base, export))),
        }
    };
    modelled().unwrap_or_else(|cause| {
        observer.observe(Event::Warning(&format!(
            "the export lacks the untrained tensors {} of {}: {cause}; to keep them, give a copy of that model as --base",
            patterns.join(", "),
            source.display()
        )));
        None
    })
}

/// The folder or hub id that the weights first came from, through any earlier runs that can still be read.
fn source_of(checkpoint: &Checkpoint) -> Option<PathBuf> {
    let mut source = weights_from(checkpoint)?;
    for _ in 0..MAX_ANCESTORS {
        let Some(parent) = checkpoint_in(&source) else { break };
        source = weights_from(&parent)?;
    }
    Some(source)
}

/// The run's base or else its `model.from`, unless it started from random weights.
fn weights_from(checkpoint: &Checkpoint) -> Option<PathBuf> {
    if let Some(BaseSource::Pretrained { folder, hub_id: None, .. } | BaseSource::Checkpoint { folder, .. }) =
        checkpoint.base().map(|base| base.source)
    {
        return Some(folder);
    }
    let config = Resolved::parse(&checkpoint.run().config);
    config.text("model.from").filter(|_| config.get("model.init") != Some(Init::Random)).map(PathBuf::from)
}

/// The checkpoint at `folder`, or the newest of the run there.
fn checkpoint_in(folder: &Path) -> Option<Checkpoint> {
    let store = Store::of_run(folder);
    let newest = store.steps().ok().and_then(|steps| steps.last().map(|&step| store.folder(step)));
    Checkpoint::open_unchecked(newest.as_deref().unwrap_or(folder)).ok()
}
