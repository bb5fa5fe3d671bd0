//! `gemma3_text`, alone or inside `gemma3`: gated GELU, norms on both sides that multiply by `1 + w`, a scaled
//! embedding, and a sliding window with a RoPE of its own in five layers of six.

use serde_json::{Value, json};

use super::llama::{self, Defaults};
use super::windows;
use crate::error::Result;
use crate::hf::config::{Config, merged, renamed};
use crate::hf::family::Family;
use crate::hf::names::{Names, Rule, Untrained};
use crate::spec::{MixerSpec, MlpActivation, ModelSpec, NormKind, NormPosition, QkNorm};

pub(super) const FAMILY: Family = Family {
    model_type: "gemma3_text",
    names: Names {
        layer: |_| RULES.into(),
        usual,
        untrained: &[
            Untrained { prefix: "model.vision_tower.", key: "vision_config" },
            Untrained { prefix: "model.multi_modal_projector.", key: "vision_config" },
        ],
        ..llama::NAMES
    },
    keys: &[llama::KEYS, &[("attention.scale", "query_pre_attn_scalar^-0.5")]],
    refusal: llama::refusal,
    ..llama::like("gemma3", "Gemma3ForCausalLM", read, write)
};

const RULES: [Rule; 5] = [
    Rule::new("input_layernorm", &["attn_norm"]),
    Rule::new("post_attention_layernorm", &["attn_post_norm"]),
    Rule::new("pre_feedforward_layernorm", &["mlp_norm"]),
    Rule::new("post_feedforward_layernorm", &["mlp_post_norm"]),
    llama::SELF_ATTN,
];
const DEFAULTS: Defaults = Defaults {
    vocab_size: 262_208,
    hidden_size: 2304,
    layers: 26,
    mlp_size: 9216,
    activation: Some(("hidden_activation", MlpActivation::GeluTanh)),
    heads: 8,
    kv_heads: Some(4),
    head_dim: Some(256),
    context_length: 131_072,
    pad_token: Some(0),
    tied: true,
    theta: 1e6,
    ..llama::DEFAULTS
};

fn read(config: &Config) -> Result<ModelSpec> {
    for key in ["final_logit_softcapping", "attn_logit_softcapping"] {
        config.require(key, &[Value::Null])?;
    }
    config.require("use_bidirectional_attention", &[json!(false), Value::Null])?;
    let mut shared = llama::read_shared(config, &DEFAULTS)?;
    shared.model.norm = NormKind::RmsPlusOne;
    shared.model.embedding_scale = Some((shared.model.hidden_size as f64).sqrt());
    shared.attention.qk_norm = QkNorm::Head;
    shared.attention.scale = Some(config.get_or::<f64>("query_pre_attn_scalar", 256.0)?.sqrt().recip());

    let window = config.get_or("sliding_window", windows::DEFAULT)?;
    let interval = config.get_or("sliding_window_pattern", 6)?;
    let windows = windows::read(config, shared.layers, window, |layer| !(layer + 1).is_multiple_of(interval))?;
    let thetas = [config.get_or("rope_theta", DEFAULTS.theta)?, config.get_or("rope_local_base_freq", 1e4)?];
    let spec = windows::with_rope_by_type(config, shared, windows, thetas)?;
    Ok(spec.with_layers(|layer| layer.with_norms(NormPosition::Both)))
}

fn write(spec: &ModelSpec) -> Option<Value> {
    let attention = spec.mixers().find_map(MixerSpec::attention)?;
    let scalar = attention.scale.map_or(attention.head_dim, |scale| scale.powi(-2).round() as usize);
    let [_, sliding] = windows::ropes(spec)?;
    let keys = json!({"query_pre_attn_scalar": scalar, "rope_local_base_freq": sliding.theta});
    let shared = renamed(llama::write(spec)?, &[("hidden_act", "hidden_activation")]);
    Some([windows::write_with_rope_by_type(spec)?, keys].into_iter().fold(shared, merged))
}

/// Takes the text model out of `language_model`, where files that also hold a vision tower have it.
fn usual(name: String) -> String {
    match name.strip_prefix("model.language_model.") {
        Some(inner) if inner.starts_with("model.") || inner.starts_with("lm_head.") => inner.to_owned(),
        Some(inner) => format!("model.{inner}"),
        None => name,
    }
}
