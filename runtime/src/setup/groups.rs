//! Turns the config's globs over tensor names into parameter groups.

use primus_rt_model::{Export, ParamGroup, ParamGroups};

use crate::config::GroupConfig;
use crate::{Config, Error, Result};

/// The parameter groups of `config`, for the model that `export` names. A glob that matches no tensor is refused.
pub fn param_groups(config: &Config, export: &Export) -> Result<ParamGroups> {
    let group = |&GroupConfig { ref pattern, lr_scale, weight_decay }: &GroupConfig| {
        let refuse = |problem| Error::refused(format!("optimizer.groups has match = {pattern:?}: {problem}"));
        Ok(ParamGroup { names: export.matching_with_gradients(pattern).map_err(refuse)?, lr_scale, weight_decay })
    };
    let groups = config.optimizer.groups.iter().map(group).collect::<Result<_>>()?;
    Ok(ParamGroups { groups, ..ParamGroups::default() })
}
