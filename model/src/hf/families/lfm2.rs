//! `lfm2`: gated short convolutions, and attention with a norm on each head of q and k.

use serde_json::{Value, json};

use super::llama::{self, Defaults};
use crate::error::Result;
use crate::hf::config::{Config, merged, renamed, without};
use crate::hf::family::Family;
use crate::hf::names::{Names, Rule};
use crate::spec::{ConvSpec, LayerSpec, MixerSpec, ModelSpec, QkNorm};

pub(super) const FAMILY: Family = Family {
    names: Names {
        outer: &[
            Rule::new("model.embed_tokens", &["model.embeddings"]),
            Rule::new("model.embedding_norm", &["model.norm"]),
        ],
        layer: rules,
        ..Names::OURS
    },
    keys: &[&[("conv.size", "conv_L_cache"), ("rope_dim", "head_dim")]],
    refusal: llama::hybrid_refusal,
    left_to_base: &["intermediate_size", "block_ff_dim", "block_auto_adjust_ff_dim"],
    ..Family::new("lfm2", "Lfm2ForCausalLM", read, write)
};

const DEFAULTS: Defaults = Defaults {
    vocab_size: 65536,
    hidden_size: 2560,
    mlp_size: 12288,
    norm_eps: ("norm_eps", 1e-5),
    activation: None,
    kv_heads: Some(8),
    context_length: 128_000,
    pad_token: Some(0),
    tied: true,
    theta: 1e6,
    ..llama::DEFAULTS
};

fn read(config: &Config) -> Result<ModelSpec> {
    let mut shared = llama::read_with_rope(config, &DEFAULTS)?;
    shared.set_biases(false, false);
    shared.attention.qk_norm = QkNorm::Head;
    shared.model.tie_embeddings = config.get_or("tie_embedding", shared.model.tie_embeddings)?;
    shared.mlp.size = adjusted_mlp_size(config, config.get_or("block_ff_dim", shared.mlp.size)?)?;
    let attention = MixerSpec::Attention(shared.attention);
    let size = config.get_or("conv_L_cache", 3)?;
    let conv = MixerSpec::Conv(ConvSpec { size, bias: config.get_or("conv_bias", false)? });

    let layers = shared.layers;
    let listed: Option<Vec<usize>> = config.get_or("full_attn_idxs", None)?;
    let by_index = || (0..layers).map(|layer| listed.as_ref().is_none_or(|listed| listed.contains(&layer))).collect();
    let types = config.per_layer("layer_types", layers, [&["conv"], &["full_attention"]])?.unwrap_or_else(by_index);
    Ok(shared.with_mixers(types.into_iter().map(|is_attention| if is_attention { attention } else { conv })))
}

/// The MLP's true width, which is usually two thirds of the `stated` one, rounded up.
fn adjusted_mlp_size(config: &Config, stated: usize) -> Result<usize> {
    if !config.get_or("block_auto_adjust_ff_dim", true)? {
        return Ok(stated);
    }
    let size = stated.saturating_mul(2) / 3;
    let Some(factor) = config.get_or("block_ffn_dim_multiplier", Some(1.0))? else { return Ok(size) };
    let rounded = ((factor * size as f64) as usize).checked_next_multiple_of(config.get_or("block_multiple_of", 256)?);
    rounded.ok_or_else(|| config.refuse("block_multiple_of", "use a number above 0, such as 256"))
}

fn write(spec: &ModelSpec) -> Option<Value> {
    let conv = spec.mixers().find_map(MixerSpec::conv);
    let conv = conv.map(|conv| json!({"conv_L_cache": conv.size, "conv_bias": conv.bias}));
    let keys = json!({
        "layer_types": Vec::from_iter(spec.mixers().map(|mixer| mixer.conv().map_or("full_attention", |_| "conv"))),
        "block_ff_dim": spec.dense_mlps().next()?.size,
        "block_auto_adjust_ff_dim": false,
        // Servers take the widths from these two.
        "block_dim": spec.hidden_size,
        "conv_dim": spec.hidden_size,
    });
    let shared = renamed(llama::write_with_rope(spec)?, &[("rms_norm_eps", "norm_eps")]);
    Some([json!(conv), keys].into_iter().fold(without(shared, &["hidden_act", "attention_bias"]), merged))
}

fn rules(layer: &LayerSpec) -> Vec<Rule> {
    const CONV: [Rule; 3] = [
        Rule::new("conv.in_proj", &["attn.b_proj", "attn.c_proj", "attn.x_proj"]),
        Rule::new("conv.conv", &["attn.conv1d"]),
        Rule::new("conv.out_proj", &["attn.o_proj"]),
    ];
    const ATTENTION: [Rule; 4] = [
        Rule::new("self_attn.q_layernorm", &["attn.q_norm"]),
        Rule::new("self_attn.k_layernorm", &["attn.k_norm"]),
        Rule::new("self_attn.out_proj", &["attn.o_proj"]),
        llama::SELF_ATTN,
    ];
    const REST: [Rule; 5] = [
        Rule::new("operator_norm", &["attn_norm"]),
        Rule::new("ffn_norm", &["mlp_norm"]),
        Rule::new("feed_forward.w1", &["mlp.gate_proj"]),
        Rule::new("feed_forward.w3", &["mlp.up_proj"]),
        Rule::new("feed_forward.w2", &["mlp.down_proj"]),
    ];
    [if let Some(MixerSpec::Conv(_)) = layer.mixer() { &CONV[..] } else { &ATTENTION }, &REST].concat()
}
