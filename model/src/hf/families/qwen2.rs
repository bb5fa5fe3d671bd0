//! `qwen2`, with biases on q, k and v, and `qwen3`, with a norm on each head of q and k.

use serde_json::{Value, json};

use super::llama::{self, Defaults, Shared};
use super::windows;
use crate::error::Result;
use crate::hf::config::{Config, merged, without};
use crate::hf::family::Family;
use crate::spec::{MixerSpec, ModelSpec, QkNorm};

pub(super) const QWEN2: Family =
    llama::like("qwen2", "Qwen2ForCausalLM", read_qwen2, |spec| Some(without(write(spec)?, &["attention_bias"])));
pub(super) const QWEN3: Family = llama::like("qwen3", "Qwen3ForCausalLM", read_qwen3, write);

pub(super) const DEFAULTS: Defaults =
    Defaults { vocab_size: 151_936, mlp_size: 22016, kv_heads: Some(32), context_length: 32768, ..llama::DEFAULTS };

fn read_qwen2(config: &Config) -> Result<ModelSpec> {
    let mut shared = llama::read_with_rope(config, &DEFAULTS)?;
    shared.set_biases(true, false);
    with_windows(config, shared)
}

fn read_qwen3(config: &Config) -> Result<ModelSpec> {
    let mut shared = llama::read_with_rope(config, &Defaults { head_dim: Some(128), ..DEFAULTS })?;
    shared.attention.qk_norm = QkNorm::Head;
    with_windows(config, shared)
}

fn with_windows(config: &Config, shared: Shared) -> Result<ModelSpec> {
    let window = read_window(config)?;
    let full_layers = config.get_or("max_window_layers", 28)?;
    let windows = windows::read(config, shared.layers, window, |layer| window.is_some() && layer >= full_layers)?;
    Ok(shared.with_windows(windows))
}

pub(super) fn read_window(config: &Config) -> Result<Option<usize>> {
    if config.get_or("use_sliding_window", false)? {
        config.get_or("sliding_window", windows::DEFAULT)
    } else {
        Ok(None)
    }
}

pub(super) fn write(spec: &ModelSpec) -> Option<Value> {
    let full_layers = spec.mixers().filter_map(MixerSpec::attention).take_while(|layer| layer.window.is_none()).count();
    let keys = json!({"use_sliding_window": windows::first(spec).is_some(), "max_window_layers": full_layers});
    Some([windows::write(spec), keys].into_iter().fold(llama::write_with_rope(spec)?, merged))
}
