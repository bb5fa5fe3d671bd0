//! Qwen's experts, under a softmax router. `qwen3_moe` has Qwen3's attention; `qwen3_5_moe` and `qwen3_next` have
//! Qwen3.5's mixers and a gated shared expert.

use serde_json::{Value, json};

use super::llama::{self, Defaults};
use super::{qwen, qwen2, rope};
use crate::error::Result;
use crate::hf::config::{Config, merged, without};
use crate::hf::family::Family;
use crate::hf::names::{Names, Rule};
use crate::spec::{LayerSpec, MixerSpec, MlpSpec, ModelSpec, MoeSpec, QkNorm, SharedSpec};

pub(super) const QWEN3: Family =
    Family { keys: &[llama::KEYS, KEYS], ..llama::like("qwen3_moe", "Qwen3MoeForCausalLM", read_qwen3, write_qwen3) };

pub(super) const QWEN3_5: Family = Family {
    name: "qwen3_5_moe",
    model_type: "qwen3_5_moe_text",
    class: "Qwen3_5MoeForCausalLM",
    read: read_qwen3_5,
    write: |spec| Some(merged(qwen::write_with_mrope(spec)?, write_experts(spec))),
    keys: &[llama::HYBRID_KEYS, KEYS],
    names: Names { layer: |layer| [&[SHARED][..], &qwen::rules(layer)].concat(), ..qwen::NAMES },
    ..qwen::FAMILY
};

pub(super) const NEXT: Family = Family {
    name: "qwen3_next",
    model_type: "qwen3_next",
    class: "Qwen3NextForCausalLM",
    read: read_next,
    write: write_next,
    names: Names { layer: next_rules, ..qwen::NAMES },
    ..QWEN3_5
};

const KEYS: &[(&str, &str)] =
    &[("moe.shared_size", "shared_expert_intermediate_size"), ("aux_loss", "router_aux_loss_coef")];
const SHARED: Rule = Rule::new("mlp.shared_expert", &["mlp.shared_experts"]);
const DEFAULTS: Defaults = Defaults { hidden_size: 2048, layers: 40, kv_heads: Some(2), ..qwen::DEFAULTS };

fn read_qwen3(config: &Config) -> Result<ModelSpec> {
    let defaults = Defaults { hidden_size: 2048, layers: 24, mlp_size: 6144, kv_heads: Some(4), ..qwen2::DEFAULTS };
    let mut shared = llama::read_with_rope(config, &defaults)?;
    shared.attention.qk_norm = QkNorm::Head;
    let moe = MoeSpec {
        normalize: config.get_or("norm_topk_prob", false)?,
        activation: shared.mlp.activation,
        ..read_experts(config, MoeSpec::new(128, 8, 768))?
    };
    let windows = vec![qwen2::read_window(config)?; shared.layers];
    with_experts(config, shared.with_windows(windows), moe, read_sparse_layers(config, moe)?)
}

fn read_qwen3_5(config: &Config) -> Result<ModelSpec> {
    let moe = read_with_shared(config, MoeSpec::new(256, 8, 512))?;
    with_experts(config, qwen::read(config, &DEFAULTS)?, moe, |_| true)
}

fn read_next(config: &Config) -> Result<ModelSpec> {
    let normalize = config.get_or("norm_topk_prob", true)?;
    let moe = MoeSpec { normalize, ..read_with_shared(config, MoeSpec::new(512, 10, 512))? };
    let is_sparse = read_sparse_layers(config, moe)?;
    let defaults = Defaults { vocab_size: 151_936, layers: 48, mlp_size: 5632, ..DEFAULTS };
    with_experts(config, qwen::read(config, &defaults)?, moe, is_sparse)
}

/// Whether the layer with a given index has experts.
fn read_sparse_layers(config: &Config, moe: MoeSpec) -> Result<impl Fn(usize) -> bool> {
    let dense: Vec<usize> = config.get_or("mlp_only_layers", None)?.unwrap_or_default();
    let step = Some(config.get_or("decoder_sparse_step", 1)?).filter(|&step| step > 0);
    let step: usize = step.ok_or_else(|| config.refuse("decoder_sparse_step", "use a number above 0"))?;
    Ok(move |layer: usize| moe.experts > 0 && (layer + 1).is_multiple_of(step) && !dense.contains(&layer))
}

/// `spec` with experts in place of some layers' dense MLPs.
fn with_experts(
    config: &Config,
    mut spec: ModelSpec,
    moe: MoeSpec,
    is_sparse: impl Fn(usize) -> bool,
) -> Result<ModelSpec> {
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        if let Some(&mixer) = layer.mixer().filter(|_| is_sparse(index)) {
            *layer = LayerSpec::new(mixer, Some(MlpSpec::Moe(moe)));
        }
    }
    if spec.has_experts() {
        spec.aux_loss = config.get_or("router_aux_loss_coef", 0.001)?;
    }
    Ok(spec)
}

fn read_experts(config: &Config, default: MoeSpec) -> Result<MoeSpec> {
    Ok(MoeSpec {
        experts: config.get_or(config.spelling(&["num_experts", "num_local_experts"]), default.experts)?,
        top_k: config.get_or("num_experts_per_tok", default.top_k)?,
        size: config.get_or("moe_intermediate_size", default.size)?,
        ..default
    })
}

fn read_with_shared(config: &Config, default: MoeSpec) -> Result<MoeSpec> {
    let size = config.get_or("shared_expert_intermediate_size", 512)?;
    Ok(MoeSpec { shared: Some(SharedSpec { size, gated: true }), ..read_experts(config, default)? })
}

fn write_experts(spec: &ModelSpec) -> Value {
    let experts = spec.moes().next().map(|moe| {
        json!({
            "num_experts": moe.experts,
            "num_experts_per_tok": moe.top_k,
            "moe_intermediate_size": moe.size,
            "shared_expert_intermediate_size": moe.shared.map_or(moe.size, |shared| shared.size),
            "norm_topk_prob": moe.normalize,
            "router_aux_loss_coef": spec.aux_loss,
        })
    });
    json!(experts)
}

/// The keys that say which layers have experts.
fn write_sparse_layers(spec: &ModelSpec) -> Value {
    let dense = Vec::from_iter((0..spec.layers()).filter(|&layer| !spec.layers[layer].has_experts()));
    json!({"decoder_sparse_step": 1, "mlp_only_layers": dense})
}

fn write_qwen3(spec: &ModelSpec) -> Option<Value> {
    let keys = [write_experts(spec), write_sparse_layers(spec)].into_iter().fold(qwen2::write(spec)?, merged);
    Some(without(keys, &["shared_expert_intermediate_size", "layer_types", "max_window_layers"]))
}

fn write_next(spec: &ModelSpec) -> Option<Value> {
    let more = [write_experts(spec), write_sparse_layers(spec), rope::write_older(rope::first(spec))];
    Some(more.into_iter().fold(qwen::write(spec)?, merged))
}

/// The naming rules of Qwen3-Next, which fuses GDN's projections into two matrices, each ordered by key head.
fn next_rules(layer: &LayerSpec) -> Vec<Rule> {
    let fused = layer.mixer().and_then(MixerSpec::delta_rule).into_iter().flat_map(|gdn| {
        let qkvz = Rule::new("linear_attn.in_proj_qkvz", &["attn.q_proj", "attn.k_proj", "attn.v_proj", "attn.g_proj"]);
        let ba = Rule::new("linear_attn.in_proj_ba", &["attn.b_proj", "attn.a_proj"]);
        [qkvz, ba].map(|rule| rule.by_head(gdn.key_heads))
    });
    fused.chain([SHARED]).chain(qwen::rules(layer)).collect()
}
