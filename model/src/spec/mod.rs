//! A model as data.
//!
//! Checkpoints store these types, so a field is never renamed or removed, and a new one gets a default that keeps the
//! meaning of older files. Unknown fields are refused: an old release must not run a newer model as something else.

mod custom;
mod cuts;
mod limits;
mod mixer_sizes;
mod mixers;
mod moe;
mod overrides;
mod rope;
mod single_layer;
mod sizes;
mod smaller;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

pub use custom::{CustomSpec, SublayerCode};
pub(crate) use limits::MAX_LAYERS;
pub use mixer_sizes::{AttentionSizes, DeltaRuleSizes, Mamba2Sizes, MlaSizes};
pub(crate) use mixers::{AttentionSpec, DeltaRuleSpec, Mamba2Spec, MixerSpec, MlaSpec};
pub use mixers::{OutputGate, QkNorm};
pub use moe::{MoeSizes, RouterKind};
pub(crate) use moe::{MoeSpec, SharedSpec};
pub use overrides::Overrides;
pub use rope::RopeScaling;
pub(crate) use rope::{DEFAULT_THETA, RopeSpec, yarn_scale};
pub use sizes::{MixerKind, MlpKind, Sizes};

/// An architecture: an embedding, blocks, a final norm and a head.
///
/// It comes from [`Sizes::spec`], from [`read_spec`](crate::read_spec) or from its own serialized form.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelSpec {
    pub(crate) vocab_size: usize,
    pub(crate) hidden_size: usize,
    /// Whether the head multiplies by the embedding's own table.
    pub(crate) tie_embeddings: bool,
    /// A token whose row of the embedding gets no gradient from being looked up.
    pub(crate) pad_token: Option<usize>,
    /// The rows of a table that is looked up by position and added to the embedding.
    pub(crate) learned_positions: Option<usize>,
    /// The kind of the blocks' norms and of the final one.
    #[serde(default)]
    pub(crate) norm: NormKind,
    pub(crate) norm_eps: f64,
    /// The deviation of random matrices.
    pub(crate) init_std: f64,
    /// Whether that of each sublayer's last matrix is divided by `sqrt(2 × layers)`.
    #[serde(default)]
    pub(crate) scale_output_init: bool,
    pub(crate) blocks: Vec<BlockSpec>,
    /// The family that it was read from.
    pub(crate) family: Option<String>,
    /// The length that an export advertises. It limits nothing here.
    pub(crate) context_length: Option<usize>,
    /// The coefficient of the balancing loss, unless a run sets its own.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) aux_loss: f64,
    /// How far a sigmoid router's bias moves in each step, unless a run sets its own rate.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) bias_update: f64,
    /// Patterns for the tensors of its source that training skips, such as `model.visual.*`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) untrained: Vec<String>,
    /// The sublayers of a program's own that its blocks refer to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) custom: Vec<CustomSpec>,
}

fn is_zero(value: &f64) -> bool {
    *value == 0.0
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

    /// The most tokens that a document can have, if there is such a limit.
    pub fn max_length(&self) -> Option<usize> {
        self.learned_positions
    }

    /// Patterns for the tensors that its source held beside the language model, such as `model.visual.*`.
    pub fn untrained(&self) -> &[String] {
        &self.untrained
    }

    /// Whether the same weights give the same logits in both.
    pub fn same_function(&self, other: &Self) -> bool {
        self.function() == other.function()
    }

    /// Without all that has no bearing on the logits.
    pub(crate) fn function(&self) -> Self {
        let mut blocks = self.blocks.clone();
        blocks.iter_mut().for_each(|block| block.mixer.canonicalize(self.norm_eps));
        let &Self { vocab_size, hidden_size, tie_embeddings, learned_positions, norm, norm_eps, .. } = self;
        Self {
            vocab_size,
            hidden_size,
            tie_embeddings,
            learned_positions,
            norm,
            norm_eps,
            blocks,
            custom: self.custom.clone(),
            ..Self::default()
        }
    }

    pub(crate) fn mixers(&self) -> impl Iterator<Item = &MixerSpec> {
        self.blocks.iter().map(|block| &block.mixer)
    }

    pub(crate) fn mixers_mut(&mut self) -> impl Iterator<Item = &mut MixerSpec> {
        self.blocks.iter_mut().map(|block| &mut block.mixer)
    }

    pub(crate) fn dense_mlps(&self) -> impl Iterator<Item = DenseSpec> {
        self.blocks.iter().filter_map(|block| match block.mlp? {
            MlpSpec::SwiGlu(mlp) | MlpSpec::Gelu(mlp) => Some(mlp),
            MlpSpec::Moe(_) | MlpSpec::Custom { .. } => None,
        })
    }
}

/// How the residual stream is normalized.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NormKind {
    /// `w ∘ x / rms(x)`.
    #[default]
    Rms,
    /// `(1 + w) ∘ x / rms(x)`. Attention's q and k norms then have this form too.
    RmsPlusOne,
    /// LayerNorm, with a bias.
    Layer,
}

/// A mixer and then an MLP, each run as `x += sublayer(norm(x))`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct BlockSpec {
    pub mixer: MixerSpec,
    pub mlp: Option<MlpSpec>,
    /// Makes that `x += norm(sublayer(x))`.
    #[serde(default)]
    pub norm_after: bool,
}

impl BlockSpec {
    pub fn new(mixer: MixerSpec, mlp: Option<MlpSpec>) -> Self {
        Self { mixer, mlp, norm_after: false }
    }

    pub fn has_experts(&self) -> bool {
        matches!(self.mlp, Some(MlpSpec::Moe(_)))
    }
}

/// The sublayer that takes each token alone.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(crate) enum MlpSpec {
    /// `down(silu(gate x) ∘ up x)`.
    SwiGlu(DenseSpec),
    /// `down(gelu(up x))`, in GELU's tanh form.
    Gelu(DenseSpec),
    Moe(MoeSpec),
    /// One of [`ModelSpec::custom`].
    Custom {
        index: usize,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct DenseSpec {
    pub size: usize,
    #[serde(default)]
    pub bias: bool,
}
