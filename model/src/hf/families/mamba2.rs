//! `mamba2`: a mixer in each layer and no MLP.
//!
//! transformers and flash-linear-attention (FLA) both have this `model_type`, with the same tensors but other keys and
//! defaults. Either config is read, and an export states both.

use serde_json::{Value, json};

use super::{activation, llama};
use crate::error::Result;
use crate::hf::config::{Config, merged};
use crate::hf::family::Family;
use crate::hf::names::{Names, Rule};
use crate::spec::{LayerSpec, Mamba2Spec, MixerSpec, ModelSpec};

pub(super) const FAMILY: Family = Family {
    keys: &[&[
        ("norm_eps", "layer_norm_epsilon"),
        ("heads", "num_heads"),
        ("groups", "n_groups"),
        ("conv_size", "conv_kernel"),
    ]],
    caveat,
    names: NAMES,
    refused_by_peft: Some("out_proj"),
    ..Family::new("mamba2", "Mamba2ForCausalLM", read, write)
};

pub(super) const NAMES: Names = Names {
    outer: &[Rule::new("backbone.embeddings", &["model.embeddings"]), Rule::new("backbone.norm_f", &["model.norm"])],
    layers: "backbone.layers.",
    layer: |_| RULES.into(),
    usual: |name| name.replace("backbone.embedding.", "backbone.embeddings."),
    ..Names::OURS
};
pub(super) const RULES: [Rule; 6] = [
    Rule::new("norm", &["attn_norm"]),
    Rule::new("mixer.in_proj", IN_PROJ),
    Rule::new("mixer.conv1d", FILTERS),
    Rule::new("mixer.norm", &["attn.o_norm"]),
    Rule::new("mixer.out_proj", &["attn.o_proj"]),
    Rule::new("mixer", &["attn"]),
];
/// Our modules in the order in which Mamba2's input projection stacks them, and likewise for its convolution.
pub(super) const IN_PROJ: &[&str] = &["attn.z_proj", "attn.x_proj", "attn.b_proj", "attn.c_proj", "attn.dt_proj"];
pub(super) const FILTERS: &[&str] = &["attn.x_conv1d", "attn.b_conv1d", "attn.c_conv1d"];

/// The upper limit on the time step that is written for "none": the largest f16. No spelling of infinity suits every
/// library.
const NO_LIMIT: f64 = 65504.0;

/// One library's defaults for absent keys, and its spellings of two keys, the preferred one first.
struct Library {
    vocab_size: usize,
    hidden_size: usize,
    layers: usize,
    groups: usize,
    init_std: f64,
    scale_output_init: bool,
    eps_keys: &'static [&'static str],
    limit_keys: &'static [&'static str],
}

const TRANSFORMERS: Library = Library {
    vocab_size: 32768,
    hidden_size: 4096,
    layers: 64,
    groups: 8,
    init_std: 0.1,
    scale_output_init: false,
    eps_keys: &["layer_norm_epsilon"],
    limit_keys: &["time_step_limit"],
};

const FLA: Library = Library {
    vocab_size: 32000,
    hidden_size: 2048,
    layers: 48,
    groups: 1,
    init_std: 0.02,
    scale_output_init: true,
    eps_keys: &["norm_eps", "layer_norm_epsilon"],
    limit_keys: &["dt_limit", "time_step_limit"],
};

/// The library that the config was written for.
fn library(config: &Config) -> Result<&'static Library> {
    let has_any = |keys: &[&str]| keys.iter().any(|&key| config.keys.contains_key(key));
    let has_fla_spellings = has_any(&["norm_eps", "dt_limit", "rmsnorm", "D_has_hdim"]);
    if !has_any(&["fuse_norm", "fuse_cross_entropy"]) && (has_any(TRANSFORMERS.eps_keys) || !has_fla_spellings) {
        return Ok(&TRANSFORMERS);
    }
    config.require("rmsnorm", &[json!(true)])?;
    for switch in ["D_has_hdim", "norm_before_gate", "use_l2warp"] {
        config.require(switch, &[json!(false), Value::Null])?;
    }
    Ok(&FLA)
}

fn read(config: &Config) -> Result<ModelSpec> {
    activation::require_silu(config, "hidden_act")?;
    let library = library(config)?;
    let hidden_size = config.get_or("hidden_size", library.hidden_size)?;
    let expanded = hidden_size as f64 * config.get_or("expand", 2.0)?;
    let head_dim = config.get_or("head_dim", 64)?;
    let (min_time_step, max_time_step) = time_step_limit(config, config.spelling(library.limit_keys))?;
    let mixer = Mamba2Spec {
        heads: config.get_or("num_heads", None)?.unwrap_or((expanded / head_dim as f64) as usize),
        head_dim,
        state_size: config.get_or("state_size", 128)?,
        groups: config.get_or("n_groups", library.groups)?,
        conv_size: config.get_or("conv_kernel", 4)?,
        conv_bias: config.get_or("use_conv_bias", true)?,
        bias: config.get_or("use_bias", false)?,
        min_time_step,
        max_time_step,
        whole_norm: false,
    };
    let inner = mixer.heads as f64 * head_dim as f64;
    if expanded != inner {
        return Err(config.refuse("expand", format!("hidden_size * expand must be num_heads * head_dim, {inner}")));
    }
    Ok(ModelSpec {
        vocab_size: config.get_or("vocab_size", library.vocab_size)?,
        hidden_size,
        tie_embeddings: config.get_or("tie_word_embeddings", false)?,
        norm_eps: config.get_or(config.spelling(library.eps_keys), 1e-5)?,
        init_std: config.get_or("initializer_range", library.init_std)?,
        scale_output_init: config.get_or("rescale_prenorm_residual", library.scale_output_init)?,
        layers: vec![
            LayerSpec::new(MixerSpec::Mamba2(mixer), None);
            config.layers("num_hidden_layers", library.layers)?
        ],
        ..ModelSpec::default()
    })
}

/// Reads the time step's lower limit, and its upper limit if there is one.
pub(super) fn time_step_limit(config: &Config, key: &str) -> Result<(f64, Option<f64>)> {
    let limit = config.get_or(key, json!([0.0, NO_LIMIT]))?;
    let most = if Config::is_infinity(&limit[1]) { Some(NO_LIMIT) } else { limit[1].as_f64() };
    match (limit.as_array().map(Vec::len), limit[0].as_f64(), most) {
        (Some(2), Some(least), Some(most)) => Ok((least, Some(most).filter(|&most| most != NO_LIMIT))),
        _ => Err(config.refuse(key, "use two numbers, of which the second may be Infinity")),
    }
}

/// The time step's limits, unless it has none.
pub(super) fn write_time_step_limit(mixer: Mamba2Spec) -> Option<[f64; 2]> {
    Some([mixer.min_time_step, mixer.max_time_step.unwrap_or(NO_LIMIT)]).filter(|&limit| limit != [0.0, NO_LIMIT])
}

fn write(spec: &ModelSpec) -> Option<Value> {
    let mixer = spec.mixers().find_map(MixerSpec::mamba2)?;
    let limit = write_time_step_limit(mixer).map(|limit| json!({"time_step_limit": limit, "dt_limit": limit}));
    let keys = json!({
        "num_heads": mixer.heads,
        "head_dim": mixer.head_dim,
        "expand": mixer.heads * mixer.head_dim / spec.hidden_size,
        "state_size": mixer.state_size,
        "n_groups": mixer.groups,
        "conv_kernel": mixer.conv_size,
        "use_conv_bias": mixer.conv_bias,
        "use_bias": mixer.bias,
        "hidden_act": "silu",
        "layer_norm_epsilon": spec.norm_eps,
        "norm_eps": spec.norm_eps,
        // Without these two, llama.cpp takes `expand` for 2 and rounds the vocabulary up.
        "intermediate_size": mixer.heads * mixer.head_dim,
        "pad_vocab_size_multiple": 1,
    });
    Some(merged(merged(llama::common_keys(spec), keys), json!(limit)))
}

fn caveat(spec: &ModelSpec) -> Option<&'static str> {
    let note = "with several groups, transformers gives our results for a mamba2 export only on its GPU kernels, as its \
        CPU code normalizes all groups at once; the primus_rt family gives them everywhere";
    spec.mixers().filter_map(MixerSpec::mamba2).any(|mixer| mixer.groups > 1).then_some(note)
}
