//! Turns the config's globs and module names into frozen tensors, adapters and parameter groups.

use std::collections::BTreeSet;

use primus_rt_model::{Adapters, Export, Model, ParamGroup, ParamGroups};

use crate::config::{GroupConfig, LoraConfig};
use crate::{Config, Error, Result};

/// The parameter groups of `config`, for the `model` that `export` names. A glob that matches no tensor is refused.
///
/// It also tells `export` which tensors train.
pub fn param_groups(config: &Config, model: &Model, export: &mut Export) -> Result<ParamGroups> {
    let tuned = freeze_and_adapt(config, model, export)?;
    export.train_only(model, &tuned)?;
    if export.with_gradients().next().is_none() {
        let freeze = &config.tuning.freeze;
        return Err(Error::refused(format!("train.freeze = {freeze:?}: nothing is left to train; freeze less")));
    }
    let group = |&GroupConfig { ref pattern, lr_scale, weight_decay }: &GroupConfig| {
        let refuse = |problem| Error::refused(format!("optimizer.groups has match = {pattern:?}: {problem}"));
        Ok(ParamGroup { names: export.matching_with_gradients(pattern).map_err(refuse)?, lr_scale, weight_decay })
    };
    let groups = config.optimizer.groups.iter().map(group).collect::<Result<_>>()?;
    Ok(ParamGroups { groups, ..tuned })
}

/// A warning for each of the config's `groups` whose tensors all belong to earlier ones.
pub(crate) fn unused_groups(config: &Config, groups: &ParamGroups) -> Vec<String> {
    let mut taken = BTreeSet::new();
    let mut warnings = Vec::new();
    for (GroupConfig { pattern, .. }, group) in config.optimizer.groups.iter().zip(&groups.groups) {
        if group.names.iter().all(|name| taken.contains(name)) {
            warnings.push(format!(
                "optimizer.groups has match = {pattern:?}, but earlier groups take all its tensors; move it before them"
            ));
        }
        taken.extend(&group.names);
    }
    warnings
}

fn freeze_and_adapt(config: &Config, model: &Model, export: &Export) -> Result<ParamGroups> {
    let mut frozen = BTreeSet::new();
    for pattern in &config.tuning.freeze {
        let refuse = |problem| Error::refused(format!("train.freeze has {pattern:?}: {problem}"));
        frozen.extend(export.matching(pattern).map_err(refuse)?);
    }
    let Some(&LoraConfig { rank, alpha, ref targets }) = config.tuning.lora.as_ref() else {
        return Ok(ParamGroups { frozen, ..ParamGroups::default() });
    };
    let modules = export.adapted_modules(model, targets.as_deref(), &frozen);
    let modules = modules.map_err(|problem| Error::refused(format!("lora.targets: {problem}")))?;
    Ok(ParamGroups {
        frozen: model.tensors().map(|tensor| tensor.name).collect(),
        adapters: Some(Adapters { rank, alpha, seed: config.data.seed, modules }),
        ..ParamGroups::default()
    })
}
