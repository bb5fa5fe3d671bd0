//! transformers' names for the activation functions of MLPs.

use crate::error::Result;
use crate::hf::config::Config;
use crate::spec::{MlpActivation, ModelSpec};

/// Each function's first name is the one that is written.
const NAMES: [(&str, MlpActivation); 11] = [
    ("silu", MlpActivation::Silu),
    ("swish", MlpActivation::Silu),
    ("gelu_pytorch_tanh", MlpActivation::GeluTanh),
    ("gelu_python_tanh", MlpActivation::GeluTanh),
    ("gelu_new", MlpActivation::GeluTanh),
    ("gelu_fast", MlpActivation::GeluTanh),
    ("gelu_accurate", MlpActivation::GeluTanh),
    ("gelu", MlpActivation::Gelu),
    ("gelu_python", MlpActivation::Gelu),
    ("relu", MlpActivation::Relu),
    ("relu2", MlpActivation::ReluSquared),
];

pub(super) fn read(config: &Config, key: &str, default: MlpActivation) -> Result<MlpActivation> {
    let Some(name) = config.get::<String>(key)? else { return Ok(default) };
    let unknown =
        || config.refuse(key, format!("not implemented; use one of {}", NAMES.map(|(name, _)| name).join(", ")));
    NAMES.into_iter().find(|(known, _)| *known == name).map(|(_, activation)| activation).ok_or_else(unknown)
}

/// Refuses any function but SiLU, which is all that a recurrent mixer's convolution has here.
pub(super) fn require_silu(config: &Config, key: &str) -> Result<()> {
    config.require(key, &["silu".into(), "swish".into()])
}

/// The name of the model's activation. A family has one for all its MLPs and experts.
pub(super) fn write(spec: &ModelSpec) -> &'static str {
    let mut activations = spec.dense_mlps().map(|mlp| mlp.activation).chain(spec.moes().map(|moe| moe.activation));
    let activation = activations.next().unwrap_or_default();
    NAMES.into_iter().find(|(_, known)| *known == activation).map_or("silu", |(name, _)| name)
}
