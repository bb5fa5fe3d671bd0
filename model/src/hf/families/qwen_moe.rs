//! `qwen3_5_moe` and `qwen3_next`: Qwen3.5's mixers, and experts under a softmax router beside a gated shared one.

use serde_json::{Value, json};

use super::llama::{self, Defaults};
use super::{qwen, rope};
use crate::error::Result;
use crate::hf::config::{Config, merged};
use crate::hf::family::Family;
use crate::hf::names::{Names, Rule};
use crate::spec::{LayerSpec, MixerSpec, MlpSpec, ModelSpec, MoeSpec, SharedSpec};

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

fn read_qwen3_5(config: &Config) -> Result<ModelSpec> {
    read(config, &DEFAULTS, read_experts(config, 256, 8)?, |_| true)
}

fn read_next(config: &Config) -> Result<ModelSpec> {
    let moe = MoeSpec { normalize: config.get_or("norm_topk_prob", true)?, ..read_experts(config, 512, 10)? };
    let dense: Vec<usize> = config.get_or("mlp_only_layers", None)?.unwrap_or_default();
    let step = Some(config.get_or("decoder_sparse_step", 1)?).filter(|&step| step > 0);
    let step: usize = step.ok_or_else(|| config.refuse("decoder_sparse_step", "use a number above 0"))?;
    let is_sparse = |layer: usize| moe.experts > 0 && (layer + 1).is_multiple_of(step) && !dense.contains(&layer);
    read(config, &Defaults { vocab_size: 151_936, layers: 48, mlp_size: 5632, ..DEFAULTS }, moe, is_sparse)
}

fn read(config: &Config, defaults: &Defaults, moe: MoeSpec, is_sparse: impl Fn(usize) -> bool) -> Result<ModelSpec> {
    let mut spec = qwen::read(config, defaults)?;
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

fn read_experts(config: &Config, experts: usize, top_k: usize) -> Result<MoeSpec> {
    Ok(MoeSpec {
        experts: config.get_or("num_experts", experts)?,
        top_k: config.get_or("num_experts_per_tok", top_k)?,
        size: config.get_or("moe_intermediate_size", 512)?,
        shared: Some(SharedSpec { size: config.get_or("shared_expert_intermediate_size", 512)?, gated: true }),
        ..MoeSpec::new(experts, top_k, 512)
    })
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

fn write_next(spec: &ModelSpec) -> Option<Value> {
    let mut keys = merged(qwen::write(spec)?, write_experts(spec));
    keys["decoder_sparse_step"] = json!(1);
    keys["mlp_only_layers"] = (0..spec.layers()).filter(|&layer| !spec.layers[layer].has_experts()).collect();
    let rope = spec.mixers().find_map(|mixer| mixer.attention()?.rope);
    Some(merged(keys, rope::write_older(rope)))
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
