//! `primus_rt`, for models that no other family expresses: its config holds the spec, and its tensors have our names.

use serde::Deserialize;
use serde_json::{Value, json};

use super::llama;
use crate::error::Result;
use crate::hf::config::{Config, merged};
use crate::hf::family::Family;
use crate::spec::ModelSpec;

pub(super) const FAMILY: Family = Family {
    key_in_file: |_, ours, _| key_in_spec(ours),
    code: Some(("modeling_primus_rt.py", include_str!("modeling_primus_rt.py"))),
    how_to_load: Some("with trust_remote_code=True"),
    ..Family::new("primus_rt", "PrimusRtForCausalLM", read, write)
};

/// The format that is written. A config without the key has format 1.
const FORMAT: usize = 2;

fn read(config: &Config) -> Result<ModelSpec> {
    if !(1..=FORMAT).contains(&config.get_or("format", 1)?) {
        let problem = format!("this release reads formats 1 to {FORMAT}; use the release that wrote it");
        return Err(config.refuse("format", problem));
    }
    let spec = ModelSpec::deserialize(config.needed::<Value>("spec")?)
        .map_err(|cause| config.refuse("spec", format!("{cause}; a later release may have written it")))?;
    // transformers ties by this key, and we by the spec.
    let tied = spec.tie_embeddings;
    if config.get_or("tie_word_embeddings", tied)? != tied {
        return Err(config.refuse("tie_word_embeddings", format!("make it agree with spec.tie_embeddings = {tied}")));
    }
    Ok(spec)
}

/// The path in the stored spec of a key of `[model]`, such as `gdn.key_dim`.
fn key_in_spec(ours: &str) -> String {
    const SUBLAYER: &str = "spec.layers[].sublayers[]";
    let in_mixer = |key: &str| format!("{SUBLAYER}.op.mixer.{key}");
    if let Some(key) = ours.strip_prefix("moe.") {
        return format!("{SUBLAYER}.op.mlp.{}", key.replace("shared_", "shared.").replace("latent_size", "latent"));
    }
    match ours.split_once('.').map_or((false, ours), |(_, key)| (true, key)) {
        (_, "layers") => "the length of spec.layers".into(),
        (_, "max_length") => "spec.context_length".into(),
        (_, "mlp_size") => format!("{SUBLAYER}.op.mlp.size"),
        (_, "sublayers") => "the length of spec.layers[].sublayers".into(),
        (_, "residual_scale") => format!("{SUBLAYER}.residual_scale"),
        (_, "time_step_limit") => in_mixer("{min,max}_time_step"),
        (_, key) if key.starts_with("rope_") => in_mixer(&key.replace('_', ".")),
        (true, key) => in_mixer(key),
        (false, key) => format!("spec.{key}"),
    }
}

fn write(spec: &ModelSpec) -> Option<Value> {
    let auto_map = json!({
        "AutoConfig": "modeling_primus_rt.PrimusRtConfig",
        "AutoModelForCausalLM": "modeling_primus_rt.PrimusRtForCausalLM",
    });
    let spec = &ModelSpec {
        family: None,
        untrained: vec![],
        context_length: spec.context_length.or(spec.learned_positions),
        ..spec.clone()
    };
    Some(merged(llama::common_keys(spec), json!({"format": FORMAT, "auto_map": auto_map, "spec": spec})))
}
