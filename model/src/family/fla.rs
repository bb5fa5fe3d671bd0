//! `gated_deltanet` and `kda` of flash-linear-attention 0.6, with its defaults. Their tensor names are our own.
//!
//! Keys that only choose kernels (`fuse_*`, `attn_mode`) and keys that the library itself ignores are not read.

use serde_json::json;

use super::Config;
use crate::error::{Error, Fault, Result};
use crate::spec::{BlockSpec, DeltaRuleSpec, MAX_LAYERS, MixerSpec, MlpSpec, ModelSpec, OutputGate};

pub(super) fn gated_deltanet(config: &Config) -> Result<ModelSpec> {
    let activation = match config.get_or("output_gate_activation", "swish".to_owned())?.as_str() {
        "swish" | "silu" => OutputGate::Silu,
        "sigmoid" => OutputGate::Sigmoid,
        _ => return Err(config.refuse("output_gate_activation", "use \"swish\", \"silu\" or \"sigmoid\"")),
    };
    let output_gate = if config.get_or("use_gate", true)? { activation } else { OutputGate::None };
    let mixer = delta_rule(config, Heads { count: 6, dim: 256, expand_v: 2.0 })?;
    model(config, 21, MixerSpec::Gdn(DeltaRuleSpec { output_gate, init_decay_rate: [0.0, 16.0], ..mixer }))
}

pub(super) fn kda(config: &Config) -> Result<ModelSpec> {
    let (lower_bound, safe_gate) = (config.get_or("lower_bound", None)?, config.get_or("safe_gate", false)?);
    if safe_gate && lower_bound.is_none() {
        return Err(config.refuse("safe_gate", "it needs a lower_bound, such as -5"));
    }
    let init_decay_rate = if safe_gate { [1.0, 1.0] } else { [1.0, 16.0] };
    let mixer = delta_rule(config, Heads { count: 16, dim: 128, expand_v: 1.0 })?;
    model(config, 24, MixerSpec::Kda(DeltaRuleSpec { lower_bound, init_decay_rate, ..mixer }))
}

/// The defaults in which the two families differ.
struct Heads {
    count: usize,
    dim: usize,
    expand_v: f64,
}

/// Reads the keys that both mixers have. The caller sets the gates.
fn delta_rule(config: &Config, default: Heads) -> Result<DeltaRuleSpec> {
    let (key_heads, key_dim) = (config.get_or("num_heads", default.count)?, config.get_or("head_dim", default.dim)?);
    let value_dim = key_dim as f64 * config.get_or("expand_v", default.expand_v)?;
    if (value_dim - value_dim.round()).abs() > 1e-5 * value_dim.abs() {
        return Err(config.refuse("expand_v", format!("head_dim * expand_v is {value_dim}; make it a whole number")));
    }
    Ok(DeltaRuleSpec {
        key_heads,
        value_heads: config.get_or("num_v_heads", None)?.unwrap_or(key_heads),
        key_dim,
        value_dim: value_dim.round() as usize,
        conv_size: config.get_or("use_short_conv", true)?.then(|| config.get_or("conv_size", 4)).transpose()?,
        negative_eigenvalues: config.get_or("allow_neg_eigval", false)?,
        output_gate: OutputGate::Sigmoid,
        lower_bound: None,
        init_decay_rate: [1.0, 1.0],
    })
}

fn model(config: &Config, default_layers: usize, mixer: MixerSpec) -> Result<ModelSpec> {
    config.require("attn", &[json!(null), json!([])])?;
    config.require("attnres_block_size", &[json!(null)])?;
    config.require("use_l2warp", &[json!(false), json!(null)])?;
    config.require("hidden_act", &[json!("swish"), json!("silu")])?;

    let layers = config.get_or("num_hidden_layers", default_layers)?;
    if layers > MAX_LAYERS {
        return Err(config.refuse("num_hidden_layers", format!("use a number from 1 to {MAX_LAYERS}")));
    }
    let (vocab_size, hidden_size) = (config.get_or("vocab_size", 32000)?, config.get_or("hidden_size", 2048)?);
    let mlp = MlpSpec::SwiGlu { size: mlp_size(config, hidden_size)? };
    let spec = ModelSpec {
        vocab_size,
        hidden_size,
        tie_embeddings: config.get_or("tie_word_embeddings", false)?,
        pad_token: pad_token(config, vocab_size)?,
        norm_eps: config.get_or("norm_eps", 1e-6)?,
        init_std: config.get_or("initializer_range", 0.02)?,
        blocks: vec![BlockSpec { mixer, mlp }; layers],
    };
    let faults: Vec<_> = spec.faults().into_iter().map(|fault| respell(fault).to_string()).collect();
    if faults.is_empty() { Ok(spec) } else { Err(Error::file(&config.path, faults.join("; "))) }
}

fn mlp_size(config: &Config, hidden_size: usize) -> Result<usize> {
    let ratio = config.get_or("hidden_ratio", None)?.unwrap_or(4.0);
    let from_ratio = ((hidden_size as f64 * ratio * 2.0 / 3.0) as usize).div_ceil(256).saturating_mul(256);
    Ok(config.get_or("intermediate_size", None)?.unwrap_or(from_ratio))
}

/// A negative id counts from the end, as in PyTorch.
fn pad_token(config: &Config, vocab_size: usize) -> Result<Option<usize>> {
    let Some(id) = config.get_or::<Option<isize>>("pad_token_id", None)? else { return Ok(None) };
    let token = if id < 0 { vocab_size.checked_add_signed(id) } else { Some(id.unsigned_abs()) };
    token.map(Some).ok_or_else(|| config.refuse("pad_token_id", "use an id inside the vocabulary, or null"))
}

/// Puts a fault under the key that `config.json` has for it.
fn respell(fault: Fault) -> Fault {
    let key = match fault.key.rsplit('.').next().unwrap_or_default() {
        "layers" => "num_hidden_layers",
        "mlp_size" => "intermediate_size",
        "init_std" => "initializer_range",
        "pad_token" => "pad_token_id",
        "key_heads" => "num_heads",
        "value_heads" => "num_v_heads",
        "key_dim" => "head_dim",
        "value_dim" => "head_dim * expand_v",
        same => same,
    };
    Fault { key: key.to_owned(), ..fault }
}
