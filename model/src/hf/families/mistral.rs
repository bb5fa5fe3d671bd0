//! `mistral`: Llama without biases, under a sliding window.

use serde_json::Value;

use super::llama::{self, Defaults};
use super::windows;
use crate::error::Result;
use crate::hf::config::{Config, merged, without};
use crate::hf::family::Family;
use crate::spec::{MixerSpec, ModelSpec};

pub(super) const FAMILY: Family = Family { caveat, ..llama::like("mistral", "MistralForCausalLM", read, write) };

fn read(config: &Config) -> Result<ModelSpec> {
    let defaults = Defaults { mlp_size: 14336, kv_heads: Some(8), context_length: 131_072, ..llama::DEFAULTS };
    let mut shared = llama::read_with_rope(config, &defaults)?;
    shared.set_biases(false, false);
    let window = config.get_or("sliding_window", windows::DEFAULT)?;
    let windows = windows::read(config, shared.layers, window, |_| window.is_some())?;
    Ok(shared.with_windows(windows))
}

fn write(spec: &ModelSpec) -> Option<Value> {
    let keys = without(merged(llama::write_with_rope(spec)?, windows::write(spec)), &["attention_bias"]);
    Some(if alternates(spec) { keys } else { without(keys, &["layer_types"]) })
}

/// Whether some layers have a window and others none.
fn alternates(spec: &ModelSpec) -> bool {
    spec.mixers().filter_map(MixerSpec::attention).any(|layer| layer.window != windows::first(spec))
}

fn caveat(spec: &ModelSpec) -> Option<&'static str> {
    let note = "load this export with AutoModelForCausalLM, which follows its layer_types as a Ministral; the class \
        MistralForCausalLM gives every layer the window";
    alternates(spec).then_some(note)
}
