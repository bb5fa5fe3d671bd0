//! `gpt2`: learned positions, LayerNorm, biases and GELU.

use serde_json::{Value, json};

use super::activation;
use crate::error::Result;
use crate::hf::config::Config;
use crate::hf::family::Family;
use crate::hf::names::{Names, Rule};
use crate::spec::{AttentionSpec, DenseSpec, LayerSpec, MixerSpec, MlpActivation, MlpSpec, ModelSpec, NormKind};

pub(super) const FAMILY: Family = Family {
    keys: &[&[
        ("hidden_size", "n_embd"),
        ("learned_positions", "n_positions"),
        ("norm_eps", "layer_norm_epsilon"),
        ("mlp_size", "n_inner"),
        ("heads", "n_head"),
        ("head_dim", "n_embd / n_head"),
    ]],
    key_in_file: |config, _, theirs| key_in_force(config, theirs).to_owned(),
    dropout: (&["embd_pdrop", "attn_pdrop", "resid_pdrop"], 0.1),
    names: Names {
        outer: &[
            Rule::new("transformer.wte", &["model.embeddings"]),
            Rule::new("transformer.wpe", &["model.positions"]),
            Rule::new("transformer.ln_f", &["model.norm"]),
        ],
        layers: "transformer.h.",
        layer: |_| {
            vec![
                Rule::new("ln_1", &["attn_norm"]),
                Rule::new("attn.c_attn", &["attn.q_proj", "attn.k_proj", "attn.v_proj"]).transposed(),
                Rule::new("attn.c_proj", &["attn.o_proj"]).transposed(),
                Rule::new("ln_2", &["mlp_norm"]),
                Rule::new("mlp.c_fc", &["mlp.up_proj"]).transposed(),
                Rule::new("mlp.c_proj", &["mlp.down_proj"]).transposed(),
            ]
        },
        // Published files may hold the causal mask.
        unused: &[".attn.bias", ".attn.masked_bias"],
        ..Names::OURS
    },
    ..Family::new("gpt2", "GPT2LMHeadModel", read, write)
};

fn read(config: &Config) -> Result<ModelSpec> {
    let activation = activation::read(config, "activation_function", MlpActivation::GeluTanh)?;
    config.require("add_cross_attention", &[json!(false)])?;
    let [n_embd, n_head, n_layer, n_positions] =
        ["n_embd", "n_head", "n_layer", "n_positions"].map(|key| key_in_force(config, key));
    let hidden_size: usize = config.get_or(n_embd, 768)?;
    let heads: usize = config.get_or(n_head, 12)?;
    if heads == 0 || !hidden_size.is_multiple_of(heads) {
        return Err(config.refuse(n_head, format!("use a divisor of {n_embd} = {hidden_size}")));
    }
    let head_dim = hidden_size / heads;
    let usual_scale = (head_dim as f64).sqrt().recip();
    let scale = if config.get_or("scale_attn_weights", true)? { usual_scale } else { 1.0 };
    let by_layer = config.get_or("scale_attn_by_inverse_layer_idx", false)?;
    let size = config.get_or("n_inner", None)?.unwrap_or(hidden_size.saturating_mul(4));

    let layer = |number: usize| {
        let scale = Some(if by_layer { scale / number as f64 } else { scale }).filter(|&scale| scale != usual_scale);
        let attention = AttentionSpec {
            heads,
            kv_heads: heads,
            head_dim,
            scale,
            input_bias: true,
            output_bias: true,
            ..Default::default()
        };
        LayerSpec::new(
            MixerSpec::Attention(attention),
            Some(MlpSpec::Dense(DenseSpec { activation, ..DenseSpec::gelu(size, true) })),
        )
    };
    Ok(ModelSpec {
        vocab_size: config.get_or("vocab_size", 50257)?,
        hidden_size,
        tie_embeddings: config.get_or("tie_word_embeddings", true)?,
        learned_positions: Some(config.get_or(n_positions, 1024)?),
        norm: NormKind::Layer,
        norm_eps: config.get_or("layer_norm_epsilon", 1e-5)?,
        init_std: config.get_or("initializer_range", 0.02)?,
        scale_output_init: true,
        layers: (1..=config.layers(n_layer, 12)?).map(layer).collect(),
        ..ModelSpec::default()
    })
}

/// `key`, or the alias that transformers has for it, which wins if the file has both.
fn key_in_force<'a>(config: &Config, key: &'a str) -> &'a str {
    let alias = match key {
        "n_embd" => "hidden_size",
        "n_head" => "num_attention_heads",
        "n_layer" => "num_hidden_layers",
        "n_positions" => "max_position_embeddings",
        _ => key,
    };
    if config.keys.contains_key(alias) { alias } else { key }
}

fn write(spec: &ModelSpec) -> Option<Value> {
    let attention = spec.mixers().find_map(MixerSpec::attention)?;
    let by_layer = spec.mixers().filter_map(MixerSpec::attention).any(|other| other.scale != attention.scale);
    Some(json!({
        "vocab_size": spec.vocab_size,
        "n_embd": spec.hidden_size,
        "n_layer": spec.layers(),
        "n_head": attention.heads,
        "n_inner": spec.dense_mlps().next()?.size,
        "n_positions": spec.learned_positions?,
        // llama.cpp's name for the same number.
        "n_ctx": spec.learned_positions?,
        "activation_function": activation::write(spec).replace("gelu_pytorch_tanh", "gelu_new"),
        "layer_norm_epsilon": spec.norm_eps,
        "initializer_range": spec.init_std,
        "tie_word_embeddings": spec.tie_embeddings,
        "scale_attn_weights": attention.scale.is_none(),
        "scale_attn_by_inverse_layer_idx": by_layer,
        "embd_pdrop": 0.0,
        "attn_pdrop": 0.0,
        "resid_pdrop": 0.0,
    }))
}
