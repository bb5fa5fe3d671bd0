//! `deepseek_v3`: MLA, and experts under a sigmoid router. Other families reuse both.

use serde_json::{Value, json};

use super::llama::{self, Defaults, Shared};
use super::rope;
use crate::error::Result;
use crate::hf::config::{Config, merged};
use crate::hf::family::{EmptyMatrix, Family};
use crate::hf::file_tensor::FileTensor;
use crate::hf::names::{Names, Rule};
use crate::spec::{
    AttentionSpec, LayerSpec, MixerSpec, MlaSpec, MlpSpec, ModelSpec, MoeSpec, RopeScaling, RopeSpec, RouterKind,
    SharedSpec, yarn_scale,
};

/// The epsilon of the latents' norms, whatever the config says.
const LATENT_NORM_EPS: f64 = 1e-6;

pub(super) const FAMILY: Family = Family {
    names: Names { layer: rules, ..llama::NAMES },
    keys: &[MLA_KEYS, EXPERT_KEYS],
    dropout: llama::DROPOUT,
    default_mtp_layers: 1,
    caveat,
    interleaves_mla_rope: true,
    empty_matrices: absent_shared,
    ..Family::new("deepseek_v3", "DeepseekV3ForCausalLM", read, write)
};

pub(super) const MLA_KEYS: &[(&str, &str)] = &[
    ("norm_eps", "rms_norm_eps"),
    ("mla.heads", "num_attention_heads"),
    ("q_rank", "q_lora_rank"),
    ("kv_rank", "kv_lora_rank"),
    ("plain_dim", "qk_nope_head_dim"),
    ("rope_dim", "qk_rope_head_dim"),
    ("mla.value_dim", "v_head_dim"),
    ("yarn_strength", "mscale_all_dim"),
    ("aux_loss", "aux_loss_alpha"),
];

pub(super) const EXPERT_KEYS: &[(&str, &str)] = &[("moe.experts", "n_routed_experts"), ("moe.groups", "n_group")];

/// The config keys of a family's router. Each pair is the key that is written, and then its alias.
pub(super) struct RouterKeys {
    pub experts: &'static [&'static str],
    pub top_k: &'static [&'static str],
    pub groups: &'static [&'static str],
    pub normalize: &'static [&'static str],
    pub shared: &'static [&'static str],
}

pub(super) const ROUTER_KEYS: RouterKeys = RouterKeys {
    experts: &["n_routed_experts", "num_local_experts"],
    top_k: &["num_experts_per_tok"],
    groups: &["n_group"],
    normalize: &["norm_topk_prob"],
    shared: &["n_shared_experts"],
};

/// The library's defaults for absent keys.
pub(super) const EXPERTS: MoeSpec =
    MoeSpec { router: RouterKind::Sigmoid, groups: 8, top_groups: 4, scale: 2.5, ..MoeSpec::new(256, 8, 2048) };

fn read(config: &Config) -> Result<ModelSpec> {
    let defaults = Defaults {
        vocab_size: 129_280,
        hidden_size: 7168,
        layers: 61,
        mlp_size: 18432,
        heads: 128,
        context_length: 4096,
        ..llama::DEFAULTS
    };
    let Shared { model, layers, attention, mlp } = llama::read_shared(config, &defaults)?;
    let mla = read_mla(config, &model, &attention, Some(1536))?;
    rope::require_base(config)?;
    let turns = rope::read(config, mla.rope.dim, model.context_length.unwrap_or_default(), defaults.theta)?;
    let turns = turns.unwrap_or(mla.rope);
    let mixer = MixerSpec::Mla(MlaSpec {
        rope: RopeSpec { interleaved: config.get_or("rope_interleave", Some(true))?.unwrap_or(false), ..turns },
        yarn_strength: rope::parameters(config)?.get_or("mscale_all_dim", None)?.unwrap_or(0.0),
        ..mla
    });

    let experts = MlpSpec::Moe(read_experts(config, &ROUTER_KEYS, MoeSpec { activation: mlp.activation, ..EXPERTS })?);
    let dense = config.get_or("first_k_dense_replace", 3)?;
    let layer = |index| LayerSpec::new(mixer, Some(if index < dense { MlpSpec::Dense(mlp) } else { experts }));
    Ok(ModelSpec { layers: (0..layers).map(layer).collect(), aux_loss: read_aux_loss(config)?, ..model })
}

/// Reads MLA's keys, except for RoPE's options. `shared` is the attention that Llama's keys describe.
pub(super) fn read_mla(
    config: &Config,
    model: &ModelSpec,
    shared: &AttentionSpec,
    default_q_rank: Option<usize>,
) -> Result<MlaSpec> {
    if shared.kv_heads != shared.heads {
        let problem = format!("MLA has keys and values for every head; use {}", shared.heads);
        return Err(config.refuse("num_key_value_heads", problem));
    }
    Ok(MlaSpec {
        heads: shared.heads,
        q_rank: config.get_or("q_lora_rank", default_q_rank)?,
        kv_rank: config.get_or("kv_lora_rank", 512)?,
        plain_dim: config.get_or("qk_nope_head_dim", 128)?,
        value_dim: config.get_or("v_head_dim", 128)?,
        rope: RopeSpec::new(config.get_or("qk_rope_head_dim", 64)?),
        bias: shared.input_bias,
        norm_eps: Some(LATENT_NORM_EPS).filter(|&eps| eps != model.norm_eps),
        unrotated: false,
        yarn_strength: 0.0,
    })
}

pub(super) fn read_experts(config: &Config, keys: &RouterKeys, default: MoeSpec) -> Result<MoeSpec> {
    // transformers ignores these keys, but the code that is published with the models reads them.
    config.require("scoring_func", &[json!("sigmoid")])?;
    config.require("topk_method", &[json!("noaux_tc")])?;
    config.require("moe_layer_freq", &[json!(1)])?;
    let size = config.get_or("moe_intermediate_size", default.size)?;
    let shared: usize = config.get_or(config.spelling(keys.shared), 1)?;
    Ok(MoeSpec {
        experts: config.get_or(config.spelling(keys.experts), default.experts)?,
        top_k: config.get_or(config.spelling(keys.top_k), default.top_k)?,
        size,
        groups: config.get_or(config.spelling(keys.groups), default.groups)?,
        top_groups: config.get_or("topk_group", default.top_groups)?,
        normalize: config.get_or(config.spelling(keys.normalize), Some(default.normalize))?.unwrap_or(false),
        scale: config.get_or("routed_scaling_factor", default.scale)?,
        shared: (shared > 0).then(|| SharedSpec { size: size.saturating_mul(shared), gated: false }),
        ..default
    })
}

pub(super) fn read_aux_loss(config: &Config) -> Result<f64> {
    config.get_or("aux_loss_alpha", 0.0)
}

fn write(spec: &ModelSpec) -> Option<Value> {
    let mla = spec.mixers().find_map(MixerSpec::mla)?;
    let mut keys = merged(write_shared(spec, &ROUTER_KEYS)?, rope::write_older(Some(mla.rope)));
    keys["rope_parameters"] = rope::write(Some(mla.rope));
    keys["rope_interleave"] = json!(mla.rope.interleaved);
    for spelling in ["rope_parameters", "rope_scaling"] {
        if keys[spelling].is_object() {
            write_yarn_strengths(&mut keys[spelling], &mla);
        }
    }
    Some(keys)
}

/// Writes YaRN's attention factor as the published models do, by `mscale` and `mscale_all_dim`. vLLM reads only these,
/// and takes an `attention_factor` of 1 for a model without the factor on the scores.
fn write_yarn_strengths(keys: &mut Value, mla: &MlaSpec) {
    if mla.yarn_strength != 0.0 {
        keys["mscale_all_dim"] = json!(mla.yarn_strength);
    }
    let factor = mla.rope.stretch();
    if !matches!(mla.rope.scaling, RopeScaling::Yarn { .. }) || factor <= 1.0 {
        return;
    }
    let magnification = mla.rope.magnification();
    let on_all_channels = yarn_scale(factor, mla.yarn_strength);
    let mscale = (magnification * on_all_channels - 1.0) / (yarn_scale(factor, 1.0) - 1.0);
    // Rounding recovers the short decimal that a source had.
    let mscale = (mscale * 1e9).round() / 1e9;
    keys["mscale"] = json!(mscale);
    if mla.yarn_strength != 0.0 && mscale != 0.0 {
        let is_implied = yarn_scale(factor, mscale) / on_all_channels == magnification;
        keys["attention_factor"] = json!((!is_implied).then_some(magnification));
    }
}

fn caveat(spec: &ModelSpec) -> Option<&'static str> {
    let note = "like its source, this export has rope_interleave = false, which only transformers follows: vLLM and \
        llama.cpp give other results for both";
    spec.mixers().filter_map(MixerSpec::mla).any(|mla| !mla.rope.interleaved).then_some(note)
}

/// Llama's keys, and those of MLA and the experts.
pub(super) fn write_shared(spec: &ModelSpec, keys: &RouterKeys) -> Option<Value> {
    let mla = spec.mixers().find_map(MixerSpec::mla).map(|mla| {
        json!({
            "num_attention_heads": mla.heads,
            "num_key_value_heads": mla.heads,
            "q_lora_rank": mla.q_rank,
            "kv_lora_rank": mla.kv_rank,
            "qk_nope_head_dim": mla.plain_dim,
            "qk_rope_head_dim": mla.rope.dim,
            "v_head_dim": mla.value_dim,
            "attention_bias": mla.bias,
        })
    });
    let dense = spec.layers.iter().take_while(|layer| !layer.has_experts()).count();
    let layers = json!({"first_k_dense_replace": dense, "num_nextn_predict_layers": 0});
    Some([json!(mla), write_experts(spec, keys)?, layers].into_iter().fold(llama::write(spec)?, merged))
}

/// The keys of the experts, or null if there are none.
pub(super) fn write_experts(spec: &ModelSpec, keys: &RouterKeys) -> Option<Value> {
    let experts = spec.moes().next().map(|moe| {
        json!({
            keys.experts[0]: moe.experts,
            keys.top_k[0]: moe.top_k,
            keys.groups[0]: moe.groups,
            keys.normalize[0]: moe.normalize,
            keys.shared[0]: moe.shared.map_or(0, |shared| shared.size / moe.size),
            "moe_intermediate_size": moe.size,
            "topk_group": moe.top_groups,
            "routed_scaling_factor": moe.scale,
            "aux_loss_alpha": spec.aux_loss,
            // transformers assumes these three. Without them vLLM and llama.cpp route by a softmax, and say nothing.
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "moe_layer_freq": 1,
        })
    });
    // The library scores a group by its two best experts, even if there is only one group.
    spec.moes().all(|moe| moe.experts >= 2 * moe.groups).then(|| json!(experts))
}

/// The empty matrices that transformers expects in an MoE layer without a shared expert. It reports them as missing
/// otherwise.
pub(super) fn absent_shared(spec: &ModelSpec, tensors: &[FileTensor]) -> Vec<EmptyMatrix> {
    let mut empty = Vec::new();
    let hidden = spec.hidden_size;
    let modules = tensors.iter().filter_map(|tensor| tensor.name.strip_suffix(".gate.e_score_correction_bias"));
    for (module, _) in modules.zip(spec.moes()).filter(|(_, moe)| moe.shared.is_none()) {
        let matrices = [("gate", [0, hidden]), ("up", [0, hidden]), ("down", [hidden, 0])];
        empty.extend(matrices.map(|(name, shape)| (format!("{module}.shared_experts.{name}_proj.weight"), shape)));
    }
    empty
}

pub(super) fn rules(layer: &LayerSpec) -> Vec<Rule> {
    let heads = layer.mixer().and_then(MixerSpec::mla).map_or(1, |mla| mla.heads);
    let mixer = [
        Rule::new("self_attn.q_a_layernorm", &["attn.q_a_norm"]),
        Rule::new("self_attn.kv_a_proj_with_mqa", &["attn.kv_a_proj", "attn.k_rope_proj"]),
        Rule::new("self_attn.kv_a_layernorm", &["attn.kv_a_norm"]),
        Rule::new("self_attn.kv_b_proj", &["attn.k_b_proj", "attn.v_b_proj"]).by_head(heads),
        llama::SELF_ATTN,
    ];
    [&mixer[..], &llama::NORMS].concat()
}
