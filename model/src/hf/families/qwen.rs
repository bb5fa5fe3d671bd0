//! The text model of `qwen3_5`: GDN and gated attention, with norms that multiply by `1 + w`.

use serde_json::{Value, json};

use super::llama::{self, Defaults, Shared};
use super::rope;
use crate::error::Result;
use crate::hf::config::Config;
use crate::hf::family::Family;
use crate::hf::names::{Names, Rule, Untrained};
use crate::spec::{
    AttentionSpec, DeltaRuleSpec, LayerSpec, MixerSpec, MlpSpec, ModelSpec, NormKind, QkNorm, RopeScaling,
};

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3_5_text",
    names: NAMES,
    keys: &[llama::HYBRID_KEYS],
    dropout: llama::DROPOUT,
    refusal: llama::hybrid_refusal,
    ..Family::new("qwen3_5", "Qwen3_5ForCausalLM", |config| read(config, &DEFAULTS), write_with_mrope)
};

/// Published files hold the text model beside a vision tower and a multi-token prediction (MTP) module.
pub(super) const NAMES: Names = Names {
    layer: rules,
    usual: |name| name.replacen("model.language_model.", "model.", 1),
    untrained: &[
        Untrained { prefix: "model.visual.", key: "vision_config" },
        Untrained { prefix: "mtp.", key: "mtp_num_hidden_layers" },
    ],
    ..llama::NAMES
};

pub(super) const DEFAULTS: Defaults = Defaults {
    vocab_size: 248_320,
    mlp_size: 12288,
    heads: 16,
    kv_heads: Some(4),
    head_dim: Some(256),
    context_length: 32768,
    rotary_share: Some(0.25),
    activation: None,
    ..llama::DEFAULTS
};

pub(super) fn read(config: &Config, defaults: &Defaults) -> Result<ModelSpec> {
    let Shared { model, layers, attention, mlp } = llama::read_shared(config, defaults)?;
    rope::require_base(config)?;
    let attention = MixerSpec::Attention(AttentionSpec { qk_norm: QkNorm::Head, output_gate: true, ..attention });
    let heads = [config.get_or("linear_num_key_heads", 16)?, config.get_or("linear_num_value_heads", 32)?];
    let dims = [config.get_or("linear_key_head_dim", 128)?, config.get_or("linear_value_head_dim", 128)?];
    let conv_size = Some(config.get_or("linear_conv_kernel_dim", 4)?);
    let gdn = MixerSpec::Gdn(DeltaRuleSpec { conv_size, ..DeltaRuleSpec::gdn(heads, dims) });

    let interval = config.get_or("full_attention_interval", 4)?;
    let by_interval = || (1..=layers).map(|number| number.is_multiple_of(interval)).collect();
    let types = llama::read_layer_types(config, layers)?.unwrap_or_else(by_interval);
    let layer = |is_attention| LayerSpec::new(if is_attention { attention } else { gdn }, Some(MlpSpec::Dense(mlp)));
    Ok(ModelSpec { norm: NormKind::RmsPlusOne, layers: types.into_iter().map(layer).collect(), ..model })
}

pub(super) fn write(spec: &ModelSpec) -> Option<Value> {
    let mut keys = llama::write_hybrid(spec)?;
    if let Some(attention) = spec.mixers().find_map(MixerSpec::attention) {
        rope::write_share(&mut keys, attention)?;
    }
    // llama.cpp goes by this key and not by `layer_types`.
    let is_attention = || spec.mixers().map(|mixer| mixer.attention().is_some());
    let interval = is_attention().take_while(|&is_attention| !is_attention).count() + 1;
    if is_attention().eq((1..=spec.layers()).map(|number| number.is_multiple_of(interval))) {
        keys["full_attention_interval"] = json!(interval);
    }
    Some(keys)
}

/// Writes the config with Qwen3.5's multimodal RoPE (M-RoPE), which assigns the rotary pairs in turn to time, height
/// and width. It does nothing to text, but llama.cpp needs sections that cover all pairs. vLLM has it only without
/// scaling and with YaRN.
pub(super) fn write_with_mrope(spec: &ModelSpec) -> Option<Value> {
    let mut keys = write(spec)?;
    let rope = rope::first(spec);
    if let Some(rope) = rope.filter(|rope| matches!(rope.scaling, RopeScaling::None | RopeScaling::Yarn { .. })) {
        keys["rope_parameters"]["mrope_section"] = json!([2, 1, 0].map(|extra| (rope.pairs() + extra) / 3));
        keys["rope_parameters"]["mrope_interleaved"] = json!(true);
    }
    Some(keys)
}

pub(super) fn rules(layer: &LayerSpec) -> Vec<Rule> {
    let mixer = match layer.mixer().and_then(MixerSpec::attention) {
        Some(attention) => {
            vec![
                Rule::new("self_attn.q_proj", &["attn.q_proj", "attn.g_proj"]).by_head(attention.heads),
                llama::SELF_ATTN,
            ]
        }
        None => vec![
            Rule::new("linear_attn.in_proj_qkv", &["attn.q_proj", "attn.k_proj", "attn.v_proj"]),
            Rule::new("linear_attn.conv1d", &["attn.q_conv1d", "attn.k_conv1d", "attn.v_conv1d"]),
            Rule::new("linear_attn.in_proj_z", &["attn.g_proj"]),
            Rule::new("linear_attn.in_proj_a", &["attn.a_proj"]),
            Rule::new("linear_attn.in_proj_b", &["attn.b_proj"]),
            Rule::new("linear_attn.norm", &["attn.o_norm"]),
            Rule::new("linear_attn.out_proj", &["attn.o_proj"]),
            Rule::new("linear_attn", &["attn"]),
        ],
    };
    [&mixer[..], &llama::NORMS].concat()
}
