//! `smollm3`: Llama with some layers that have no RoPE.

use serde_json::{Value, json};

use super::llama::{self, Defaults};
use super::windows;
use crate::error::Result;
use crate::hf::config::{Config, merged};
use crate::hf::family::Family;
use crate::spec::{AttentionSpec, MixerSpec, ModelSpec};

pub(super) const FAMILY: Family = llama::like("smollm3", "SmolLM3ForCausalLM", read, write);

/// The key that lists, despite its name, 1 for each layer that has RoPE.
const HAS_ROPE: &str = "no_rope_layers";
const DEFAULTS: Defaults = Defaults {
    vocab_size: 128_256,
    hidden_size: 2048,
    layers: 36,
    heads: 16,
    kv_heads: Some(4),
    context_length: 32768,
    pad_token: Some(128_004),
    tied: true,
    theta: 2e6,
    ..llama::DEFAULTS
};

fn read(config: &Config) -> Result<ModelSpec> {
    let mut shared = llama::read_with_rope(config, &DEFAULTS)?;
    shared.mlp.bias = config.get_or("mlp_bias", false)?;
    let layers = shared.layers;
    let interval = config.get_or("no_rope_layer_interval", 4)?;
    let by_interval = || (1..=layers).map(|number| usize::from(!number.is_multiple_of(interval))).collect();
    let has_rope: Vec<usize> = config.get_or(HAS_ROPE, None)?.unwrap_or_else(by_interval);
    if has_rope.len() < layers {
        return Err(config.refuse(HAS_ROPE, format!("give 1 or 0 for each of the {layers} layers")));
    }
    let window = config.get_or("sliding_window", None)?;
    let window = if config.get_or("use_sliding_window", false)? { window } else { None };
    let windows = windows::read(config, layers, window, |layer| window.is_some() && has_rope[layer] == 0)?;
    let attention = shared.attention;
    let mixer = |(window, has_rope)| {
        MixerSpec::Attention(AttentionSpec { window, rope: attention.rope.filter(|_| has_rope != 0), ..attention })
    };
    Ok(shared.with_mixers(windows.into_iter().zip(has_rope).map(mixer)))
}

fn write(spec: &ModelSpec) -> Option<Value> {
    let has_rope = Vec::from_iter(spec.mixers().map(|mixer| usize::from(mixer.rope().is_some())));
    let keys = json!({HAS_ROPE: has_rope, "use_sliding_window": windows::first(spec).is_some()});
    Some([windows::write(spec), keys].into_iter().fold(llama::write_llama(spec)?, merged))
}
