//! A model as data.
//!
//! Checkpoints store these types, so a field is never renamed or removed, and a new one gets a default that keeps the
//! meaning of older files. Unknown fields are refused: an old release must not run a newer model as something else.

mod limits;
mod sizes;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

pub(crate) use limits::MAX_LAYERS;
pub use sizes::{DeltaRuleSizes, MixerKind, Sizes};

/// An architecture: an embedding, blocks, a final RMS norm and a head.
///
/// It comes from [`Sizes::spec`], from [`read_spec`](crate::read_spec) or from its own serialised form.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelSpec {
    pub(crate) vocab_size: usize,
    pub(crate) hidden_size: usize,
    /// Whether the head multiplies by the embedding's own table.
    pub(crate) tie_embeddings: bool,
    /// A token whose row of the embedding gets no gradient from being looked up.
    pub(crate) pad_token: Option<usize>,
    pub(crate) norm_eps: f64,
    /// The deviation of random matrices.
    pub(crate) init_std: f64,
    pub(crate) blocks: Vec<BlockSpec>,
}

impl ModelSpec {
    /// How many token ids there are.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The width of the residual stream.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }

    /// How many blocks lie between the embedding and the head.
    pub fn layers(&self) -> usize {
        self.blocks.len()
    }
}

/// Two sublayers, each run as `x += sublayer(norm(x))`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct BlockSpec {
    pub mixer: MixerSpec,
    pub mlp: MlpSpec,
}

/// The sublayer that mixes tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(crate) enum MixerSpec {
    /// Gated DeltaNet: one decay per head.
    Gdn(DeltaRuleSpec),
    /// Kimi Delta Attention: one decay per head and key channel, and low-rank gates.
    Kda(DeltaRuleSpec),
}

/// The sublayer that takes each token alone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase", deny_unknown_fields)]
pub(crate) enum MlpSpec {
    SwiGlu { size: usize },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct DeltaRuleSpec {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The taps of the convolution over q, k and v. Without one they only go through SiLU.
    pub conv_size: Option<usize>,
    /// Whether β reaches 2 instead of 1.
    pub negative_eigenvalues: bool,
    pub output_gate: OutputGate,
    /// Bounds the log decay from below, by a sigmoid in place of the softplus.
    pub lower_bound: Option<f64>,
    /// `exp(A_log)` starts uniform between these.
    pub init_decay_rate: [f64; 2],
}

/// The function of `z` that scales a mixer's normalised output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OutputGate {
    /// `z * sigmoid(z)`.
    Silu,
    /// `sigmoid(z)`.
    Sigmoid,
    /// No gate, and no projection for one.
    None,
}
