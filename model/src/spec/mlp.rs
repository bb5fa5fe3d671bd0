//! The sublayers that take each token alone.

use serde::{Deserialize, Serialize};

use super::activation::MlpActivation;
use super::moe::MoeSpec;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(crate) enum MlpSpec {
    Dense(DenseSpec),
    Moe(MoeSpec),
    /// One of the model's `custom` sublayers.
    Custom {
        index: usize,
    },
}

/// `down(activation(gate x) ∘ up x)` if it is gated, and otherwise `down(activation(up x))`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct DenseSpec {
    /// The inner width.
    pub size: usize,
    /// Whether the projections have biases.
    pub bias: bool,
    pub activation: MlpActivation,
    pub gated: bool,
}

impl DenseSpec {
    /// Llama's MLP: gated, with SiLU.
    pub fn swiglu(size: usize, bias: bool) -> Self {
        Self { size, bias, activation: MlpActivation::Silu, gated: true }
    }

    /// GPT-2's MLP: not gated, with GELU.
    pub fn gelu(size: usize, bias: bool) -> Self {
        Self { size, bias, activation: MlpActivation::GeluTanh, gated: false }
    }
}
