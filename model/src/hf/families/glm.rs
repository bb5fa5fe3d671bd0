//! `glm4_moe`: attention with RoPE on a part of each head, and DeepSeek-V3's experts.

use serde_json::{Value, json};

use super::deepseek::{self, ROUTER_KEYS};
use super::llama::{self, Defaults, Shared};
use super::rope;
use crate::error::Result;
use crate::hf::config::{Config, merged};
use crate::hf::family::Family;
use crate::spec::{AttentionSpec, LayerSpec, MixerSpec, MlpSpec, ModelSpec, MoeSpec, QkNorm, RouterKind};

pub(super) const FAMILY: Family = Family {
    keys: &[&[("rope_dim", "head_dim * partial_rotary_factor")], llama::KEYS, deepseek::EXPERT_KEYS],
    default_mtp_layers: 1,
    empty_matrices: deepseek::absent_shared,
    ..llama::like("glm4_moe", "Glm4MoeForCausalLM", read, write)
};

const DEFAULTS: Defaults = Defaults {
    vocab_size: 151_552,
    layers: 46,
    mlp_size: 10944,
    norm_eps: ("rms_norm_eps", 1e-5),
    heads: 96,
    kv_heads: Some(8),
    context_length: 131_072,
    rotary_share: Some(0.5),
    ..llama::DEFAULTS
};

fn read(config: &Config) -> Result<ModelSpec> {
    let Shared { model, layers, attention, mlp } = llama::read_with_rope(config, &DEFAULTS)?;
    let qk_norm = if config.get_or("use_qk_norm", false)? { QkNorm::Head } else { QkNorm::None };
    let mixer = MixerSpec::Attention(AttentionSpec { qk_norm, output_bias: false, ..attention });
    let experts = MoeSpec { router: RouterKind::Sigmoid, activation: mlp.activation, ..MoeSpec::new(128, 8, 1408) };
    let experts = deepseek::read_experts(config, &ROUTER_KEYS, experts)?;
    let dense = config.get_or("first_k_dense_replace", 1)?;
    let layer =
        |index| LayerSpec::new(mixer, Some(if index < dense { MlpSpec::Dense(mlp) } else { MlpSpec::Moe(experts) }));
    Ok(ModelSpec { layers: (0..layers).map(layer).collect(), aux_loss: deepseek::read_aux_loss(config)?, ..model })
}

fn write(spec: &ModelSpec) -> Option<Value> {
    let attention = spec.mixers().find_map(MixerSpec::attention)?;
    let mut keys = merged(deepseek::write_shared(spec, &ROUTER_KEYS)?, rope::write_older(attention.rope));
    rope::write_share(&mut keys, attention)?;
    keys["use_qk_norm"] = json!(attention.qk_norm == QkNorm::Head);
    Some(keys)
}
