//! `mamba2`: a mixer per block and no MLP.

use serde_json::{Value, json};

use super::{Config, Family, Names, Rule, first, llama, merged};
use crate::error::Result;
use crate::spec::{BlockSpec, Mamba2Spec, MixerSpec, ModelSpec};

pub(super) const FAMILY: Family = Family {
    name: "mamba2",
    model_type: "mamba2",
    class: "Mamba2ForCausalLM",
    read,
    write,
    keys: &[&[
        ("norm_eps", "layer_norm_epsilon"),
        ("heads", "num_heads"),
        ("groups", "n_groups"),
        ("conv_size", "conv_kernel"),
    ]],
    dropout: (&[], 0.0),
    names: Names {
        outer: &[
            Rule::new("backbone.embeddings", &["model.embeddings"]),
            Rule::new("backbone.norm_f", &["model.norm"]),
        ],
        layers: "backbone.layers.",
        block: |_| {
            vec![
                Rule::new("norm", &["attn_norm"]),
                Rule::new(
                    "mixer.in_proj",
                    &["attn.z_proj", "attn.x_proj", "attn.b_proj", "attn.c_proj", "attn.dt_proj"],
                ),
                Rule::new("mixer.conv1d", &["attn.x_conv1d", "attn.b_conv1d", "attn.c_conv1d"]),
                Rule::new("mixer.norm", &["attn.o_norm"]),
                Rule::new("mixer.out_proj", &["attn.o_proj"]),
                Rule::new("mixer", &["attn"]),
            ]
        },
        usual: |name| Some(name.replace("backbone.embedding.", "backbone.embeddings.")),
    },
};

fn read(config: &Config) -> Result<ModelSpec> {
    config.require("hidden_act", &[json!("silu"), json!("swish")])?;
    let (min_time_step, max_time_step) = time_step_limit(config)?;
    let mixer = Mamba2Spec {
        heads: config.get_or("num_heads", 128)?,
        head_dim: config.get_or("head_dim", 64)?,
        state_size: config.get_or("state_size", 128)?,
        groups: config.get_or("n_groups", 8)?,
        conv_size: config.get_or("conv_kernel", 4)?,
        conv_bias: config.get_or("use_conv_bias", true)?,
        bias: config.get_or("use_bias", false)?,
        min_time_step,
        max_time_step,
    };
    let (hidden_size, inner) = (config.get_or("hidden_size", 4096)?, mixer.heads as f64 * mixer.head_dim as f64);
    if hidden_size as f64 * config.get_or("expand", 2.0)? != inner {
        return Err(config.refuse("expand", format!("hidden_size * expand must be num_heads * head_dim, {inner}")));
    }
    Ok(ModelSpec {
        vocab_size: config.get_or("vocab_size", 32768)?,
        hidden_size,
        tie_embeddings: config.get_or("tie_word_embeddings", false)?,
        norm_eps: config.get_or("layer_norm_epsilon", 1e-5)?,
        init_std: config.get_or("initializer_range", 0.1)?,
        scale_output_init: config.get_or("rescale_prenorm_residual", false)?,
        blocks: vec![BlockSpec::new(MixerSpec::Mamba2(mixer), None); config.layers("num_hidden_layers", 64)?],
        ..ModelSpec::default()
    })
}

fn time_step_limit(config: &Config) -> Result<(f64, Option<f64>)> {
    let limit = config.get_or("time_step_limit", json!([0.0, "Infinity"]))?;
    let infinite = [json!("Infinity"), json!({"__float__": "Infinity"})];
    match (limit.as_array().map(Vec::len), limit[0].as_f64(), limit[1].as_f64()) {
        (Some(2), Some(least), most) if most.is_some() || infinite.contains(&limit[1]) => Ok((least, most)),
        _ => Err(config.refuse("time_step_limit", "use two numbers, of which the second may be Infinity")),
    }
}

fn write(spec: &ModelSpec) -> Option<Value> {
    let mixer = first(spec, |mixer| if let MixerSpec::Mamba2(mixer) = mixer { Some(*mixer) } else { None })?;
    let most = mixer.max_time_step.map_or(json!({"__float__": "Infinity"}), Value::from);
    let keys = json!({
        "num_heads": mixer.heads,
        "head_dim": mixer.head_dim,
        "expand": mixer.heads * mixer.head_dim / spec.hidden_size,
        "state_size": mixer.state_size,
        "n_groups": mixer.groups,
        "conv_kernel": mixer.conv_size,
        "use_conv_bias": mixer.conv_bias,
        "use_bias": mixer.bias,
        "time_step_limit": [mixer.min_time_step, most],
        "layer_norm_epsilon": spec.norm_eps,
    });
    Some(merged(llama::common_keys(spec), keys))
}

pub(super) const GROUPS_NOTE: &str = "with several groups, a mamba2 export gives our results only on transformers' GPU \
    kernels, as its CPU code normalizes all groups at once; the primus_rt family gives them everywhere";

/// Whether the library agrees with itself on this model: its GPU kernels normalize each group, and its CPU code does not.
pub(super) fn is_unambiguous(spec: &ModelSpec) -> bool {
    spec.mixers().all(|mixer| !matches!(mixer, MixerSpec::Mamba2(mixer) if mixer.groups > 1))
}
