//! The `config.json` of an export that is modelled on a published checkpoint, its base.

use serde_json::{Map, Value, json};

use super::compare::difference;
use super::config::{Config, TEXT_CONFIG, TIED, merged};
use super::family::Family;
use super::stored::QUANTIZATION;
use crate::error::{Error, Result};
use crate::spec::{DEFAULT_THETA, ModelSpec, Overrides, RopeScaling};

type Object = Map<String, Value>;

/// The base's `config`, from which `base` was read, changed to describe the trained `spec`.
pub(super) fn config(family: &Family, mut config: Config, base: &ModelSpec, spec: &ModelSpec) -> Result<Object> {
    let written = (family.write)(spec).unwrap_or_default();
    let is_overridden =
        !base.same_function(spec) || spec.context_length.is_some_and(|length| base.context_length != Some(length));
    config.keys.remove(QUANTIZATION);
    // Some libraries look for this key at the top level, and others in the text model's config.
    let is_tied = base.tie_embeddings && spec.tie_embeddings;
    config.keys.insert(TIED.into(), json!(is_tied));
    let text_model = match config.keys.get_mut(TEXT_CONFIG) {
        Some(Value::Object(text_model)) => text_model,
        _ => &mut config.keys,
    };
    text_model.insert(TIED.into(), json!(is_tied));
    if is_overridden {
        carry_overrides(text_model, &written);
    }
    if family.code.is_some() {
        // The export gets this release's code, which reads only this release's format.
        text_model.extend(written.as_object().cloned().unwrap_or_default());
    }
    fill_in(text_model, &written, family.left_to_base);

    let Some(cause) = difference(spec, &family.spec(&config)?) else { return Ok(config.keys) };
    let problem = if same_but_for_rope(spec, base) {
        format!("the {} family cannot state the run's RoPE override ({cause}); export without a base", family.name)
    } else {
        format!("{cause}; give the checkpoint that the run started from")
    };
    Err(Error::file(&config.path, problem))
}

/// Adds the `written` keys that the base's config omits, since other libraries have other defaults for them.
fn fill_in(config: &mut Object, written: &Value, left_to_base: &[&str]) {
    // These need no adding: every library reads RoPE's older keys and has the same default length, and only the base
    // knows its MTP layers.
    const LEFT_TO_THE_BASE: [&str; 3] = ["rope_parameters", "max_position_embeddings", "num_nextn_predict_layers"];
    // No spelling of infinity suits every reader.
    config.retain(|_, value| !value.as_array().is_some_and(|list| list.iter().any(Config::is_infinity)));
    for (key, value) in written.as_object().into_iter().flatten() {
        if !LEFT_TO_THE_BASE.iter().chain(left_to_base).any(|left| left == key) {
            config.entry(key).or_insert_with(|| value.clone());
        }
    }
}

/// Copies the keys that [`Overrides`](crate::Overrides) can change from `written` into a base's config.
fn carry_overrides(config: &mut Object, written: &Value) {
    let mut kept = Map::new();
    if let Some(rope) = written.get("rope_parameters") {
        // A family that has no such factor ignores it only until RoPE is scaled.
        if rope.get("partial_rotary_factor").is_none() && rope["rope_type"] != "default" {
            config.remove("partial_rotary_factor");
        }
        config.remove("rope_theta");
        config.remove("original_max_position_embeddings");
        let before = ["rope_parameters", "rope_scaling"].map(|key| config.remove(key)).into_iter().flatten();
        // The keys of multimodal RoPE do nothing to text, and images need them.
        kept.extend(
            before.filter_map(|rope| rope.as_object().cloned()).flatten().filter(|(key, _)| key.starts_with("mrope")),
        );
    }
    let rope =
        ["rope_parameters", "rope_theta", "rope_local_base_freq", "rope_scaling", "partial_rotary_factor", "attn"];
    for key in rope.into_iter().chain(["max_position_embeddings", "model_max_length"]) {
        if let Some(value) = written.get(key) {
            let kept = (key == "rope_parameters").then_some(&kept);
            config.insert(key.into(), merged(value.clone(), json!(kept)));
        }
    }
}

/// Whether two specs differ at most in what `rope_theta` and `rope_scaling` set.
fn same_but_for_rope(a: &ModelSpec, b: &ModelSpec) -> bool {
    let plain = Overrides { rope_theta: Some(DEFAULT_THETA), rope_scaling: Some(RopeScaling::None), max_length: None };
    matches!((a.with_overrides(&plain), b.with_overrides(&plain)), (Ok(a), Ok(b)) if a.same_function(&b))
}
