//! `nemotron_h`: layers of one sublayer, which is Mamba2, attention without RoPE, an ungated MLP or ungated experts.

use serde_json::{Value, json};

use super::deepseek::{self, ROUTER_KEYS};
use super::llama::{self, Defaults, Shared};
use super::{activation, mamba2};
use crate::error::Result;
use crate::hf::config::{Config, merged, renamed, without};
use crate::hf::family::Family;
use crate::hf::names::{Names, Rule, Untrained};
use crate::spec::{
    AttentionSpec, DenseSpec, LayerSpec, MAX_LAYERS, Mamba2Spec, MixerSpec, MlpActivation, MlpSpec, ModelSpec, MoeSpec,
    OpSpec, RouterKind, SharedSpec,
};

pub(super) const FAMILY: Family = Family {
    names: Names {
        layer: rules,
        // transformers calls the base model `model`, and renames it only as it saves.
        usual: |name| (mamba2::NAMES.usual)(name.replacen("backbone.model.", "backbone.", 1)),
        untrained: &[Untrained { prefix: "mtp.", key: "num_nextn_predict_layers" }],
        ..mamba2::NAMES
    },
    keys: &[KEYS, deepseek::EXPERT_KEYS],
    dropout: (&["attention_dropout", "hidden_dropout"], 0.0),
    refusal: llama::hybrid_refusal,
    left_to_base: &[PATTERN],
    refused_by_peft: mamba2::FAMILY.refused_by_peft,
    ..Family::new("nemotron_h", "NemotronHForCausalLM", read, write)
};

const PATTERN: &str = "hybrid_override_pattern";
const KEYS: &[(&str, &str)] = &[
    ("norm_eps", "layer_norm_epsilon"),
    ("layers", "the number of layers"),
    ("mamba2.heads", "mamba_num_heads"),
    ("mamba2.head_dim", "mamba_head_dim"),
    ("mamba2.groups", "n_groups"),
    ("state_size", "ssm_state_size"),
    ("conv_size", "conv_kernel"),
    ("time_step_limit", "time_step_min"),
    ("moe.shared_size", "moe_shared_expert_intermediate_size"),
    ("latent_size", "moe_latent_size"),
];
const DEFAULTS: Defaults = Defaults {
    vocab_size: 131_072,
    mlp_size: 21504,
    norm_eps: ("layer_norm_epsilon", 1e-5),
    activation: Some(("mlp_hidden_act", MlpActivation::ReluSquared)),
    kv_heads: Some(8),
    head_dim: Some(128),
    context_length: 4096,
    ..llama::DEFAULTS
};

fn read(config: &Config) -> Result<ModelSpec> {
    // transformers ignores this key, but the code that is published with the models reads it.
    config.require("sliding_window", &[Value::Null])?;
    let Shared { model, attention, mlp, .. } = llama::read_shared(config, &DEFAULTS)?;
    let attention = AttentionSpec { rope: None, input_bias: false, output_bias: false, ..attention };
    let mlp = DenseSpec { gated: false, bias: config.get_or("mlp_bias", false)?, ..mlp };
    let mamba2 = read_mamba2(config)?;
    let experts = read_experts(config, mlp)?;
    let (key, kinds) = read_kinds(config)?;
    let layer = |kind: String| {
        let op = match kind.as_str() {
            "M" | "mamba" | "linear_attention" => OpSpec::Mixer(MixerSpec::Mamba2(mamba2)),
            "*" | "attention" | "full_attention" => OpSpec::Mixer(MixerSpec::Attention(attention)),
            "-" | "mlp" => OpSpec::Mlp(MlpSpec::Dense(mlp)),
            "E" | "moe" => OpSpec::Mlp(MlpSpec::Moe(experts)),
            _ => return Err(config.refuse(key, "the kinds of layer are mamba (M), attention (*), mlp (-) and moe (E)")),
        };
        Ok(LayerSpec::of([op]))
    };
    Ok(ModelSpec {
        layers: kinds.into_iter().map(layer).collect::<Result<_>>()?,
        // The library never ties the head, and trains the padding token's row.
        tie_embeddings: false,
        pad_token: None,
        scale_output_init: config.get_or("rescale_prenorm_residual", true)?,
        aux_loss: deepseek::read_aux_loss(config)?,
        ..model
    })
}

/// The key that lists the layers, and each layer's name or letter.
fn read_kinds(config: &Config) -> Result<(&'static str, Vec<String>)> {
    let key = config.spelling(&["layers_block_type", "layer_types"]);
    if let Some(names) = config.get_or(key, None)? {
        return Ok((key, names));
    }
    let pattern = config.get_or(PATTERN, "ME*-".to_owned())?;
    Ok((PATTERN, pattern.chars().take(MAX_LAYERS + 1).map(String::from).collect()))
}

fn read_mamba2(config: &Config) -> Result<Mamba2Spec> {
    activation::require_silu(config, "mamba_hidden_act")?;
    let limit_key = config.spelling(&["mamba_dt_limit", "time_step_limit"]);
    let (least, most) = mamba2::time_step_limit(config, limit_key)?;
    // Strict JSON has no infinity, so some files have 1e308 in its place.
    if least != 0.0 || most.is_some_and(|most| most <= f32::MAX.into()) {
        return Err(
            config.refuse(limit_key, "transformers ignores it, and limits the step by time_step_min; remove it")
        );
    }
    Ok(Mamba2Spec {
        heads: config.get_or("mamba_num_heads", 128)?,
        head_dim: config.get_or("mamba_head_dim", 64)?,
        state_size: config.get_or("ssm_state_size", 128)?,
        groups: config.get_or(config.spelling(&["mamba_n_groups", "n_groups"]), 8)?,
        conv_size: config.get_or(config.spelling(&["mamba_d_conv", "conv_kernel"]), 4)?,
        conv_bias: config.get_or(config.spelling(&["mamba_conv_bias", "use_conv_bias"]), true)?,
        bias: config.get_or("use_bias", false)?,
        min_time_step: config.get_or(config.spelling(&["mamba_dt_min", "time_step_min"]), 0.001)?,
        max_time_step: None,
        whole_norm: false,
    })
}

fn read_experts(config: &Config, DenseSpec { activation, gated, bias, .. }: DenseSpec) -> Result<MoeSpec> {
    let default = MoeSpec { router: RouterKind::Sigmoid, activation, gated, bias, ..MoeSpec::new(8, 2, 7688) };
    Ok(MoeSpec {
        shared: Some(SharedSpec { size: config.get_or("moe_shared_expert_intermediate_size", 7688)?, gated: false }),
        latent: config.get_or("moe_latent_size", None)?,
        ..deepseek::read_experts(config, &ROUTER_KEYS, default)?
    })
}

fn write(spec: &ModelSpec) -> Option<Value> {
    let letter = |op: &OpSpec| match op {
        OpSpec::Mixer(MixerSpec::Mamba2(_)) => 'M',
        OpSpec::Mixer(_) => '*',
        OpSpec::Mlp(MlpSpec::Moe(_)) => 'E',
        OpSpec::Mlp(_) => '-',
    };
    let mamba2 = spec.mixers().find_map(MixerSpec::mamba2).map(|mixer| {
        json!({
            "mamba_num_heads": mixer.heads,
            "mamba_head_dim": mixer.head_dim,
            "ssm_state_size": mixer.state_size,
            "n_groups": mixer.groups,
            "conv_kernel": mixer.conv_size,
            "use_conv_bias": mixer.conv_bias,
            "use_bias": mixer.bias,
            "time_step_min": mixer.min_time_step,
            "mamba_hidden_act": "silu",
        })
    });
    let experts = spec.moes().next().map(|moe| {
        json!({
            "n_shared_experts": 1,
            "moe_shared_expert_intermediate_size": moe.shared.map_or(moe.size, |shared| shared.size),
            "moe_latent_size": moe.latent,
        })
    });
    let keys = json!({
        PATTERN: String::from_iter(spec.ops().map(letter)),
        "mlp_bias": spec.dense_mlps().any(|mlp| mlp.bias) || spec.moes().any(|moe| moe.bias),
        "rescale_prenorm_residual": spec.scale_output_init,
    });
    let names = [("hidden_act", "mlp_hidden_act"), ("rms_norm_eps", "layer_norm_epsilon")];
    let shared = without(renamed(llama::write(spec)?, &names), &["rope_parameters"]);
    let more = [deepseek::write_experts(spec, &ROUTER_KEYS)?, json!(experts), json!(mamba2), keys];
    Some(more.into_iter().fold(shared, merged))
}

fn rules(layer: &LayerSpec) -> Vec<Rule> {
    match layer.mixer() {
        Some(MixerSpec::Mamba2(_)) => mamba2::RULES.into(),
        _ => vec![
            Rule::new("norm", &["attn_norm"]),
            Rule::new("norm", &["mlp_norm"]),
            Rule::new("mixer.fc1_latent_proj", &["mlp.latent_in_proj"]),
            Rule::new("mixer.fc2_latent_proj", &["mlp.latent_out_proj"]),
            Rule::new("mixer", &["attn"]),
            Rule::new("mixer", &["mlp"]),
        ],
    }
}
