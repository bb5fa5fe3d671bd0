//! Attention with a sliding window in some layers: `layer_types`, and in some families a RoPE for each type.

use serde_json::{Map, Value, json};

use super::llama::Shared;
use super::rope;
use crate::error::Result;
use crate::hf::config::{Config, merged};
use crate::spec::{AttentionSpec, MixerSpec, ModelSpec, RopeSpec};

const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";
/// The default of `sliding_window` in most families.
pub(super) const DEFAULT: Option<usize> = Some(4096);

/// Each layer's window: `window` in those that `layer_types` names, or without that key in those that `slide`.
pub(super) fn read(
    config: &Config,
    layers: usize,
    window: Option<usize>,
    slide: impl Fn(usize) -> bool,
) -> Result<Vec<Option<usize>>> {
    let sliding = config.per_layer("layer_types", layers, [&[FULL], &[SLIDING]])?;
    let sliding = sliding.unwrap_or_else(|| (0..layers).map(slide).collect());
    if window.is_none() && sliding.contains(&true) {
        let problem = format!("{SLIDING} layers need a window; set it, and use_sliding_window if the family has that");
        return Err(config.refuse("sliding_window", problem));
    }
    Ok(sliding.into_iter().map(|slides| window.filter(|_| slides)).collect())
}

/// The window of the first layer that has one.
pub(super) fn first(spec: &ModelSpec) -> Option<usize> {
    spec.mixers().find_map(|mixer| mixer.attention()?.window)
}

pub(super) fn write(spec: &ModelSpec) -> Value {
    let types = spec.mixers().map(|mixer| mixer.attention().and_then(|mixer| mixer.window).map_or(FULL, |_| SLIDING));
    json!({"layer_types": Vec::from_iter(types), "sliding_window": first(spec)})
}

/// The model whose layers have these `windows`, and the RoPE of their type. `thetas` are the bases of full and of
/// sliding attention where `rope_parameters` has none.
pub(super) fn with_rope_by_type(
    config: &Config,
    shared: Shared,
    windows: Vec<Option<usize>>,
    thetas: [f64; 2],
) -> Result<ModelSpec> {
    let attention = shared.attention;
    let context_length = shared.model.context_length.unwrap_or_default();
    let read = |name, theta| -> Result<Option<RopeSpec>> {
        let parameters = parameters_of_type(config, name)?;
        parameters.get::<f64>("rope_theta")?;
        if !parameters.get_or("truncate", true)? {
            return Err(parameters.refuse("truncate", "transformers ignores it in this family; remove it"));
        }
        rope::read_parameters(&parameters, attention.head_dim, context_length, theta)
    };
    let full = read(FULL, thetas[0])?;
    let sliding = read(SLIDING, thetas[1])?;
    let mixer = |window: Option<usize>| {
        MixerSpec::Attention(AttentionSpec { window, rope: if window.is_some() { sliding } else { full }, ..attention })
    };
    // Without full attention, an override can only mean the sliding layers.
    let own_sliding_rope = windows.contains(&None);
    Ok(ModelSpec { own_sliding_rope, ..shared.with_mixers(windows.into_iter().map(mixer)) })
}

/// Whether `rope_parameters` states the base of sliding attention.
pub(super) fn states_sliding_theta(config: &Config) -> Result<bool> {
    Ok(parameters_of_type(config, SLIDING)?.is_set("rope_theta"))
}

/// RoPE's parameters for the type of layer with this `name`. The older `rope_scaling` applies to full attention alone.
fn parameters_of_type(config: &Config, name: &str) -> Result<Config> {
    let all = config.object("rope_parameters")?.unwrap_or_else(|| config.inner("rope_parameters", Map::new()));
    if !all.keys.is_empty() && !all.is_set(FULL) && !all.is_set(SLIDING) {
        let problem = format!("transformers ignores them in this family; put them under {FULL} and {SLIDING}");
        return Err(config.refuse("rope_parameters", problem));
    }
    all.require("truncate", &[Value::Bool(true)])?;
    let own = all.object(name)?.unwrap_or_else(|| all.inner(name, Map::new()));
    let Some(mut scaling) = config.object("rope_scaling")?.filter(|older| name == FULL && !older.keys.is_empty())
    else {
        return Ok(own);
    };
    if scaling.is_set("type") && !scaling.is_set("rope_type") {
        return Err(scaling.refuse("rope_type", "only some versions of transformers read `type` here, so rename that"));
    }
    scaling.needed::<String>("rope_type")?;
    for (key, value) in own.keys {
        scaling.keys.entry(key).or_insert(value);
    }
    Ok(scaling)
}

/// The RoPE of full and of sliding attention. A type that no layer has takes the other's.
pub(super) fn ropes(spec: &ModelSpec) -> Option<[RopeSpec; 2]> {
    let of_type = |slides| {
        let mut layers = spec.mixers().filter_map(MixerSpec::attention);
        layers.find(|layer| layer.window.is_some() == slides).and_then(|layer| layer.rope).or(rope::first(spec))
    };
    Some([of_type(false)?, of_type(true)?])
}

/// As [`write`], with the RoPE of each type, and that of full attention in its older spelling too.
pub(super) fn write_with_rope_by_type(spec: &ModelSpec) -> Option<Value> {
    let [full, sliding] = ropes(spec)?.map(Some);
    let keys = json!({
        "rope_parameters": {FULL: rope::write(full), SLIDING: rope::write(sliding)},
        // The library makes a sliding mask even if no layer uses it.
        "sliding_window": first(spec).or(DEFAULT),
    });
    Some([keys, rope::write_older(full)].into_iter().fold(write(spec), merged))
}
