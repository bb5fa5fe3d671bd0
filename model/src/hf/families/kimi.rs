//! `kimi_linear`: KDA, and MLA without RoPE, with DeepSeek's experts under other names.

use serde_json::{Value, json};

use super::deepseek::{self, RouterKeys};
use super::llama::{self, Defaults, Shared};
use crate::error::Result;
use crate::hf::config::{Config, merged};
use crate::hf::family::Family;
use crate::hf::names::{Names, Rule};
use crate::spec::{DeltaRuleSpec, LayerSpec, MixerSpec, MlaSpec, MlpSpec, ModelSpec, MoeSpec, OutputGate};

pub(super) const FAMILY: Family = Family {
    names: Names { layer: rules, usual, ..llama::NAMES },
    keys: &[KEYS, deepseek::MLA_KEYS],
    dropout: llama::DROPOUT,
    refusal: llama::hybrid_refusal,
    empty_matrices: deepseek::absent_shared,
    renamed_modules: &[("self_attn.f_", "self_attn.forget_gate.f_"), ("block_sparse_moe.", "mlp.")],
    ..Family::new("kimi_linear", "KimiLinearForCausalLM", read, write)
};

const KEYS: &[(&str, &str)] = &[
    ("max_length", "model_max_length"),
    ("key_heads", "linear_num_heads"),
    ("key_dim", "linear_head_dim"),
    ("conv_size", "linear_conv_kernel_dim"),
    ("moe.top_k", "num_experts_per_token"),
    ("moe.groups", "num_expert_group"),
    ("moe.shared_size", "moe_intermediate_size * num_shared_experts"),
];
const ROUTER_KEYS: RouterKeys = RouterKeys {
    experts: &["num_experts", "num_local_experts"],
    top_k: &["num_experts_per_token", "num_experts_per_tok"],
    groups: &["num_expert_group", "n_group"],
    normalize: &["moe_renormalize", "norm_topk_prob"],
    shared: &["num_shared_experts", "n_shared_experts"],
};
/// The object in which published configs describe KDA. It overrides the flat size keys, but not `layer_types`.
const LINEAR: &str = "linear_attn_config";

fn read(config: &Config) -> Result<ModelSpec> {
    let defaults = Defaults {
        vocab_size: 163_840,
        hidden_size: 2304,
        layers: 27,
        mlp_size: 9216,
        norm_eps: ("rms_norm_eps", 1e-5),
        context_length: 1 << 20,
        pad_token: Some(163_839),
        activation: None,
        ..llama::DEFAULTS
    };
    let Shared { model, layers, attention, mlp } = llama::read_shared(config, &defaults)?;
    let linear = config.object(LINEAR)?.unwrap_or_else(|| config.inner(LINEAR, Default::default()));
    refuse_later_options(config, &linear)?;
    let mla = MixerSpec::Mla(MlaSpec { unrotated: true, ..deepseek::read_mla(config, &model, &attention, None)? });
    let kda = MixerSpec::Kda(read_kda(config, &linear)?);
    let experts = MoeSpec { size: 1024, groups: 1, top_groups: 1, scale: 2.446, ..deepseek::EXPERTS };
    let experts = MlpSpec::Moe(deepseek::read_experts(config, &ROUTER_KEYS, experts)?);

    let is_mla = llama::read_layer_types(config, layers)?.map_or_else(|| read_layer_lists(&linear, layers), Ok)?;
    let dense = config.get_or("first_k_dense_replace", 1)?;
    let is_sparse = config.per_layer("mlp_layer_types", layers, [&["dense"], &["sparse"]])?;
    let is_sparse = is_sparse.unwrap_or_else(|| (0..layers).map(|layer| layer >= dense).collect());
    let layer = |(is_mla, is_sparse)| {
        LayerSpec::new(if is_mla { mla } else { kda }, Some(if is_sparse { experts } else { MlpSpec::Dense(mlp) }))
    };
    Ok(ModelSpec {
        layers: is_mla.into_iter().zip(is_sparse).map(layer).collect(),
        // The library ignores the key.
        tie_embeddings: false,
        context_length: config.get("model_max_length")?.or(model.context_length),
        aux_loss: deepseek::read_aux_loss(config)?,
        ..model
    })
}

/// Refuses the options that only the code published with the models follows.
fn refuse_later_options(config: &Config, linear: &Config) -> Result<()> {
    config.require("moe_router_activation_func", &[json!("sigmoid")])?;
    ["mla_use_nope", "use_grouped_topk"].iter().try_for_each(|key| config.require(key, &[json!(true)]))?;
    let switches = [
        (config, "mla_use_output_gate"),
        (config, "attn_res_block_size"),
        (config, "routed_expert_hidden_size"),
        (linear, "gate_lower_bound"),
        (linear, "use_full_rank_gate"),
    ];
    switches.iter().try_for_each(|(level, key)| level.require(key, &[Value::Null, json!(false)]))
}

fn read_kda(config: &Config, linear: &Config) -> Result<DeltaRuleSpec> {
    let size = |inner, flat, default: usize| linear.get_or(inner, config.get_or(flat, default)?);
    let heads = size("num_heads", "linear_num_heads", 32)?;
    let dim = size("head_dim", "linear_head_dim", 128)?;
    Ok(DeltaRuleSpec {
        conv_size: Some(size("short_conv_kernel_size", "linear_conv_kernel_dim", 4)?),
        output_gate: OutputGate::Sigmoid,
        unbiased_gate: true,
        init_decay_rate: [1.0, 16.0],
        ..DeltaRuleSpec::gdn([heads; 2], [dim; 2])
    })
}

/// For each layer, whether it is MLA. The lists count from 1.
fn read_layer_lists(linear: &Config, layers: usize) -> Result<Vec<bool>> {
    let lists = linear.get::<Vec<usize>>("full_attn_layers")?.zip(linear.get::<Vec<usize>>("kda_layers")?);
    let Some((mla, kda)) = lists else {
        return Ok((0..layers).map(|layer| layer > 0 && layer.is_multiple_of(4)).collect());
    };
    let mut listed = [&mla[..], &kda].concat();
    listed.sort_unstable();
    if !listed.into_iter().eq(1..=layers) {
        let problem = format!("this and full_attn_layers must together name each layer from 1 to {layers} once");
        return Err(linear.refuse("kda_layers", problem));
    }
    Ok((1..=layers).map(|number| mla.contains(&number)).collect())
}

fn write(spec: &ModelSpec) -> Option<Value> {
    let numbers = |is_kda| {
        Vec::from_iter((1..).zip(spec.mixers()).filter(|(_, m)| m.delta_rule().is_some() == is_kda).map(|(n, _)| n))
    };
    let sizes = spec.mixers().find_map(MixerSpec::delta_rule).map(|kda| {
        json!({"num_heads": kda.key_heads, "head_dim": kda.key_dim, "short_conv_kernel_size": kda.conv_size.unwrap_or(1)})
    });
    let mlps = spec.layers.iter().map(|layer| if layer.has_experts() { "sparse" } else { "dense" });
    let keys = json!({
        LINEAR: merged(json!({"kda_layers": numbers(true), "full_attn_layers": numbers(false)}), json!(sizes)),
        "mlp_layer_types": Vec::from_iter(mlps),
        "mla_use_nope": true,
        "moe_router_activation_func": "sigmoid",
        "use_grouped_topk": true,
    });
    let length = spec.context_length.map(|length| json!({"model_max_length": length}));
    // llama.cpp knows these only by DeepSeek's names.
    let aliases = spec.moes().next().map(|moe| json!({"n_group": moe.groups, "num_experts_per_tok": moe.top_k}));
    Some([keys, json!(length), json!(aliases)].into_iter().fold(deepseek::write_shared(spec, &ROUTER_KEYS)?, merged))
}

fn rules(layer: &LayerSpec) -> Vec<Rule> {
    const KDA: [Rule; 5] = [
        Rule::new("self_attn.f_a_proj", &["attn.f_proj.0"]),
        Rule::new("self_attn.f_b_proj", &["attn.f_proj.1"]),
        Rule::new("self_attn.g_a_proj", &["attn.g_proj.0"]),
        Rule::new("self_attn.g_b_proj", &["attn.g_proj.1"]),
        Rule::new("self_attn.A_log", &["attn.A_log"]).on_head_axis(),
    ];
    const EXPERTS: [Rule; 4] = [
        Rule::new("block_sparse_moe.experts.*.w1", &["mlp.experts.*.gate_proj"]),
        Rule::new("block_sparse_moe.experts.*.w3", &["mlp.experts.*.up_proj"]),
        Rule::new("block_sparse_moe.experts.*.w2", &["mlp.experts.*.down_proj"]),
        Rule::new("block_sparse_moe", &["mlp"]),
    ];
    [&KDA[..], if layer.has_experts() { &EXPERTS } else { &[] }, &deepseek::rules(layer)].concat()
}

/// Maps the experts' name, under which transformers 5.17 saves a dense MLP, to the usual one.
fn usual(name: String) -> String {
    let as_dense =
        |name: String, matrix| name.replace(&format!(".block_sparse_moe.{matrix}."), &format!(".mlp.{matrix}."));
    ["gate_proj", "up_proj", "down_proj"].into_iter().fold(name, as_dense)
}
