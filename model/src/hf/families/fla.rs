//! `gated_deltanet` and `kda` of flash-linear-attention 0.6, with its defaults. Their tensor names are our own.
//!
//! Keys that only choose kernels (`fuse_*`, `attn_mode`) and keys that the library itself ignores are not read.

use serde_json::{Value, json};

use super::llama;
use crate::error::Result;
use crate::hf::config::{Config, merged, ratio};
use crate::hf::family::Family;
use crate::hf::names::Names;
use crate::spec::{
    AttentionSpec, DEFAULT_THETA, DeltaRuleSpec, DenseSpec, LayerSpec, MixerSpec, MlpSpec, ModelSpec, OutputGate,
    RopeSpec,
};

pub(super) const GDN: Family = Family {
    // Until March 2025 the library's layer had a parameter `D` that nothing used.
    names: Names { unused: &[".attn.D"], ..Names::OURS },
    keys: &[KEYS],
    how_to_load: Some(HOW_TO_LOAD),
    ..Family::new("gated_deltanet", "GatedDeltaNetForCausalLM", read_gdn, |spec| write(spec, gdn_gates))
};

pub(super) const KDA: Family = Family {
    keys: &[KEYS],
    how_to_load: Some(HOW_TO_LOAD),
    ..Family::new("kda", "KDAForCausalLM", read_kda, |spec| write(spec, kda_gates))
};

const HOW_TO_LOAD: &str = "after `import fla`; --family primus_rt needs only transformers";
const KEYS: &[(&str, &str)] = &[
    ("key_heads", "num_heads"),
    ("value_heads", "num_v_heads"),
    ("key_dim", "head_dim"),
    ("value_dim", "head_dim * expand_v"),
    ("heads", "attn.num_heads"),
    ("kv_heads", "attn.num_kv_heads"),
    ("head_dim", "hidden_size / attn.num_heads"),
    ("rope_dim", "hidden_size / attn.num_heads"),
    ("window", "attn.window_size"),
    ("rope_theta", "attn.rope_theta"),
];

fn read_gdn(config: &Config) -> Result<ModelSpec> {
    let activation = match config.get_or("output_gate_activation", "swish".to_owned())?.as_str() {
        "swish" | "silu" => OutputGate::Silu,
        "sigmoid" => OutputGate::Sigmoid,
        _ => {
            return Err(config.refuse("output_gate_activation", "use \"swish\", \"silu\" or \"sigmoid\""));
        }
    };
    let output_gate = if config.get_or("use_gate", true)? { activation } else { OutputGate::None };
    let mixer = delta_rule(config, Heads { count: 6, dim: 256, expand_v: 2.0 })?;
    model(config, 21, MixerSpec::Gdn(DeltaRuleSpec { output_gate, ..mixer }))
}

fn read_kda(config: &Config) -> Result<ModelSpec> {
    let lower_bound = config.get_or("lower_bound", None)?;
    let safe_gate = config.get_or("safe_gate", false)?;
    if safe_gate && lower_bound.is_none() {
        return Err(config.refuse("safe_gate", "it needs a lower_bound, such as -5"));
    }
    let output_gate = OutputGate::Sigmoid;
    let init_decay_rate = if safe_gate { [1.0, 1.0] } else { [1.0, 16.0] };
    let mixer = delta_rule(config, Heads { count: 16, dim: 128, expand_v: 1.0 })?;
    model(config, 24, MixerSpec::Kda(DeltaRuleSpec { output_gate, lower_bound, init_decay_rate, ..mixer }))
}

/// The defaults in which the two families differ.
struct Heads {
    count: usize,
    dim: usize,
    expand_v: f64,
}

/// Reads the keys that both mixers have. The caller sets the gates.
fn delta_rule(config: &Config, default: Heads) -> Result<DeltaRuleSpec> {
    let key_heads = config.get_or("num_heads", default.count)?;
    let key_dim = config.get_or("head_dim", default.dim)?;
    let value_dim = key_dim as f64 * config.get_or("expand_v", default.expand_v)?;
    if (value_dim - value_dim.round()).abs() > 1e-5 * value_dim {
        let problem = format!("head_dim * expand_v is {value_dim}; make it a whole number above 0");
        return Err(config.refuse("expand_v", problem));
    }
    let heads = [key_heads, config.get_or("num_v_heads", None)?.unwrap_or(key_heads)];
    Ok(DeltaRuleSpec {
        conv_size: config.get_or("use_short_conv", true)?.then(|| config.get_or("conv_size", 4)).transpose()?,
        negative_eigenvalues: config.get_or("allow_neg_eigval", false)?,
        ..DeltaRuleSpec::gdn(heads, [key_dim, value_dim.round() as usize])
    })
}

fn model(config: &Config, default_layers: usize, mixer: MixerSpec) -> Result<ModelSpec> {
    config.require("attnres_block_size", &[json!(null)])?;
    config.require("use_l2warp", &[json!(false), json!(null)])?;
    config.require("hidden_act", &[json!("swish"), json!("silu")])?;

    let vocab_size = config.get_or("vocab_size", 32000)?;
    let hidden_size = config.get_or("hidden_size", 2048)?;
    let mlp = MlpSpec::Dense(DenseSpec::swiglu(mlp_size(config, hidden_size)?, false));
    let mut mixers = vec![mixer; config.layers("num_hidden_layers", default_layers)?];
    for entry in attention_entries(config)? {
        let attention = MixerSpec::Attention(attention(&entry, hidden_size)?);
        for layer in entry.needed::<Vec<usize>>("layers")? {
            let problem = || entry.refuse("layers", "name each layer at most once, counting from 0");
            *mixers.get_mut(layer).filter(|slot| **slot == mixer).ok_or_else(problem)? = attention;
        }
    }
    Ok(ModelSpec {
        vocab_size,
        hidden_size,
        tie_embeddings: config.get_or("tie_word_embeddings", false)?,
        pad_token: config.pad_token(None, vocab_size)?,
        norm_eps: config.get_or("norm_eps", 1e-6)?,
        init_std: config.get_or("initializer_range", 0.02)?,
        context_length: config.get_or("max_position_embeddings", None)?,
        layers: mixers.into_iter().map(|mixer| LayerSpec::new(mixer, Some(mlp))).collect(),
        ..ModelSpec::default()
    })
}

fn mlp_size(config: &Config, hidden_size: usize) -> Result<usize> {
    let ratio = config.get_or("hidden_ratio", None)?.unwrap_or(4.0);
    let from_ratio = ((hidden_size as f64 * ratio * 2.0 / 3.0) as usize).div_ceil(256).saturating_mul(256);
    Ok(config.get_or("intermediate_size", None)?.unwrap_or(from_ratio))
}

/// The entries of the key `attn`, which is null, an object or a list of objects.
fn attention_entries(config: &Config) -> Result<Vec<Config>> {
    let Some(Value::Array(entries)) = config.keys.get("attn") else {
        return Ok(Vec::from_iter(config.object("attn")?));
    };
    let entries = entries.iter().map(|entry| Some(config.inner("attn", entry.as_object()?.clone())));
    entries.collect::<Option<_>>().ok_or_else(|| config.refuse("attn", "use an object, or a list of objects"))
}

fn attention(entry: &Config, hidden_size: usize) -> Result<AttentionSpec> {
    let heads = entry.needed("num_heads")?;
    if heads == 0 || !hidden_size.is_multiple_of(heads) {
        return Err(entry.refuse("num_heads", format!("use a divisor of hidden_size = {hidden_size}")));
    }
    let head_dim = hidden_size / heads;
    Ok(AttentionSpec {
        heads,
        kv_heads: entry.get_or("num_kv_heads", None)?.unwrap_or(heads),
        head_dim,
        window: entry.get_or("window_size", None)?,
        input_bias: entry.get_or("qkv_bias", false)?,
        rope: Some(RopeSpec { theta: entry.get_or("rope_theta", DEFAULT_THETA)?, ..RopeSpec::new(head_dim) }),
        ..AttentionSpec::default()
    })
}

fn write(spec: &ModelSpec, gates: fn(&DeltaRuleSpec) -> Value) -> Option<Value> {
    let keys = json!({"intermediate_size": spec.dense_mlps().next()?.size, "norm_eps": spec.norm_eps, "attn": write_attention(spec)?});
    let mixer = spec.mixers().find_map(MixerSpec::delta_rule).map(|mixer| {
        let sizes = json!({
            "num_heads": mixer.key_heads,
            "num_v_heads": mixer.value_heads,
            "head_dim": mixer.key_dim,
            "expand_v": ratio(mixer.value_dim, mixer.key_dim),
            "use_short_conv": mixer.conv_size.is_some(),
            "conv_size": mixer.conv_size.unwrap_or(4),
            "allow_neg_eigval": mixer.negative_eigenvalues,
        });
        merged(sizes, gates(&mixer))
    });
    Some(merged(merged(llama::common_keys(spec), keys), json!(mixer)))
}

fn gdn_gates(mixer: &DeltaRuleSpec) -> Value {
    let activation = if mixer.output_gate == OutputGate::Sigmoid { "sigmoid" } else { "swish" };
    json!({"use_gate": mixer.output_gate != OutputGate::None, "output_gate_activation": activation})
}

fn kda_gates(mixer: &DeltaRuleSpec) -> Value {
    // The library's faster kernels take only such bounds.
    let safe_gate = mixer.lower_bound.is_some_and(|bound| bound >= -5.0);
    json!({"lower_bound": mixer.lower_bound, "safe_gate": safe_gate})
}

fn write_attention(spec: &ModelSpec) -> Option<Value> {
    let mut kinds = Vec::new();
    let mut entries = Vec::new();
    for attention in spec.mixers().filter_map(MixerSpec::attention) {
        if !kinds.contains(&attention) {
            kinds.push(attention);
            let layers = spec.mixers().zip(0..).filter(|(mixer, _)| mixer.attention() == Some(attention));
            entries.push(json!({
                "layers": layers.map(|(_, layer)| layer).collect::<Vec<usize>>(),
                "num_heads": attention.heads,
                "num_kv_heads": attention.kv_heads,
                "qkv_bias": attention.input_bias,
                "window_size": attention.window,
                "rope_theta": attention.rope?.theta,
            }));
        }
    }
    Some(if entries.len() > 1 { json!(entries) } else { json!(entries.pop()) })
}
