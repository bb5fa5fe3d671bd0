//! Resuming or branching a run that trains only part of its model.

use std::path::Path;

use primus_rt_collectives::Group;
use primus_rt_model::{Adapters, Model, ParamGroups};

use super::base::open_base;
use crate::checkpoint::Checkpoint;
use crate::config::{Init, ModelConfig, ModelLocation, Resolved};
use crate::{Config, Error, Result};

/// Checks that `groups` trains what the run of `checkpoint` did, and opens that run's base. Every rank must call it.
pub(super) fn carry_on(
    config: &Config,
    checkpoint: &Checkpoint,
    model: &Model,
    groups: &ParamGroups,
    world: &Group,
) -> Result<()> {
    let saved = checkpoint.run();
    let unseeded = |adapters: &Option<Adapters>| adapters.clone().map(|adapters| Adapters { seed: 0, ..adapters });
    let freezes_alike = saved.base.as_ref().map_or(groups.frozen.is_empty(), |base| base.holds(&groups.frozen));
    if !freezes_alike || unseeded(&saved.adapters) != unseeded(&groups.adapters) {
        let mut changes = config.resolved.changes_since(&Resolved::parse(&saved.config));
        changes.retain(|change| ["lora.", "train.freeze", "model.family"].iter().any(|key| change.starts_with(key)));
        return Err(Error::refused(format!(
            "the tensors that train are not those of {}: {}; change it back, or start a new run from its weights, with \
             that folder as model.from and model.init = \"pretrained\"",
            checkpoint.folder().display(),
            changes.join(", ")
        )));
    }
    open_base(checkpoint, model, named_base(config), world)
}

/// The folder that the config gives for the starting weights, to which a run's base may have moved.
pub(super) fn named_base(config: &Config) -> Option<&Path> {
    match &config.model {
        ModelConfig::From { place: ModelLocation::Folder(folder), init: Init::Pretrained } => Some(folder),
        _ => None,
    }
}
