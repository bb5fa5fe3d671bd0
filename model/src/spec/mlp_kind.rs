//! The values of `model.mlp` and `model.moe.mlp`.

use serde::{Deserialize, Serialize};

use super::activation::MlpActivation;

/// The kind of a layer's MLP.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum MlpKind {
    /// `down(silu(gate x) ∘ up x)`.
    SwiGlu,
    /// `down(gelu(gate x) ∘ up x)`, in GELU's tanh form.
    GeGlu,
    /// `down(gelu(up x))`, in GELU's tanh form.
    Gelu,
    /// `down(relu(up x)²)`.
    Relu2,
    /// A mixture of experts.
    Moe,
    /// No MLP.
    None,
    /// A sublayer that a program has registered under this name.
    #[serde(untagged, skip_deserializing)]
    Custom(String),
}

impl MlpKind {
    /// The activation of a built-in dense MLP, and whether it is gated.
    pub(super) fn dense(&self) -> Option<(MlpActivation, bool)> {
        match self {
            Self::SwiGlu => Some((MlpActivation::Silu, true)),
            Self::GeGlu => Some((MlpActivation::GeluTanh, true)),
            Self::Gelu => Some((MlpActivation::GeluTanh, false)),
            Self::Relu2 => Some((MlpActivation::ReluSquared, false)),
            Self::Moe | Self::None | Self::Custom(_) => None,
        }
    }
}
