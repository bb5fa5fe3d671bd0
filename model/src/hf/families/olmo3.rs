//! `olmo3`: attention with norms after each sublayer, and a sliding window in three layers of four.

use serde_json::Value;

use super::llama::{self, Defaults};
use super::{olmo, windows};
use crate::error::Result;
use crate::hf::config::{Config, merged};
use crate::hf::family::Family;
use crate::hf::names::Names;
use crate::spec::{ModelSpec, NormPosition, QkNorm};

pub(super) const FAMILY: Family = Family {
    names: Names { layer: olmo::rules, ..llama::NAMES },
    ..llama::like("olmo3", "Olmo3ForCausalLM", read, write)
};

const DEFAULTS: Defaults =
    Defaults { vocab_size: 50304, norm_eps: ("rms_norm_eps", 1e-5), pad_token: Some(1), theta: 5e5, ..llama::DEFAULTS };

fn read(config: &Config) -> Result<ModelSpec> {
    let mut shared = llama::read_shared(config, &DEFAULTS)?;
    shared.attention.qk_norm = QkNorm::All;
    let window = config.get_or("sliding_window", windows::DEFAULT)?;
    let windows = windows::read(config, shared.layers, window, |layer| !(layer + 1).is_multiple_of(4))?;
    let theta = config.get_or("rope_theta", DEFAULTS.theta)?;
    if theta != DEFAULTS.theta && windows.iter().any(Option::is_some) && !windows::states_sliding_theta(config)? {
        let problem = "versions of transformers disagree on whether sliding attention has this base too; state its base \
            as rope_parameters.sliding_attention.rope_theta";
        return Err(config.refuse("rope_theta", problem));
    }
    let spec = windows::with_rope_by_type(config, shared, windows, [theta; 2])?;
    Ok(spec.with_layers(|layer| layer.with_norms(NormPosition::After)))
}

fn write(spec: &ModelSpec) -> Option<Value> {
    Some(merged(llama::write(spec)?, windows::write_with_rope_by_type(spec)?))
}
