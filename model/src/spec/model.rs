//! The spec of a whole model.

use serde::{Deserialize, Serialize};

use super::custom::{CustomSpec, SublayerCode};
use super::layer::{LayerSpec, OpSpec};
use super::migration;
use super::mixers::{MixerSpec, canonical_factor};
use super::mlp::{DenseSpec, MlpSpec};
use super::moe::MoeSpec;
use super::stored::is_default;
use crate::named::Named;

/// An architecture: an embedding, layers, a final norm and an LM head.
///
/// A spec comes from [`Sizes::spec`](crate::Sizes::spec), from [`read_spec`](crate::read_spec) or from its own
/// serialized form.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelSpec {
    pub(crate) vocab_size: usize,
    pub(crate) hidden_size: usize,
    /// Whether the LM head shares the embedding's weight.
    pub(crate) tie_embeddings: bool,
    /// The padding token, whose row of the embedding gets no gradient from being looked up.
    pub(crate) pad_token: Option<usize>,
    /// The number of rows of the learned position embedding, if there is one.
    pub(crate) learned_positions: Option<usize>,
    /// The factor on the token embedding, which a tied head does not share.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) embedding_scale: Option<f64>,
    /// The factor on the logits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) logit_scale: Option<f64>,
    /// The kind of the layers' norms and of the final one.
    #[serde(default)]
    pub(crate) norm: NormKind,
    pub(crate) norm_eps: f64,
    /// The standard deviation with which matrices are initialized.
    pub(crate) init_std: f64,
    /// Whether `init_std` of each sublayer's output projection is divided by `sqrt(2 × layers)`.
    #[serde(default)]
    pub(crate) scale_output_init: bool,
    #[serde(alias = "blocks", deserialize_with = "migration::layers")]
    pub(crate) layers: Vec<LayerSpec>,
    /// The family that the model was read from.
    pub(crate) family: Option<String>,
    /// The context length that an export advertises. Here it limits only a model with dynamic RoPE.
    pub(crate) context_length: Option<usize>,
    /// Whether attention under a window has a RoPE of its own, which [`Overrides`](crate::Overrides) leave as it is.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) own_sliding_rope: bool,
    /// The coefficient of the balancing loss, unless a run sets its own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) aux_loss: f64,
    /// How far a sigmoid router's bias moves in each step, unless a run sets its own rate.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) bias_update: f64,
    /// Name patterns of the source checkpoint's tensors that training skips, such as `model.visual.*`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) untrained: Vec<String>,
    /// The custom sublayers, registered by a program, that the layers refer to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) custom: Vec<CustomSpec>,
}

impl ModelSpec {
    /// The size of the vocabulary.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The width of the residual stream.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }

    /// How many layers lie between the embedding and the head.
    pub fn layers(&self) -> usize {
        self.layers.len()
    }

    /// The most tokens that a document can have, if there is such a limit.
    pub fn max_length(&self) -> Option<usize> {
        let of_rope = self.context_length.filter(|_| self.dynamic_theta(1.0).is_some());
        self.learned_positions.into_iter().chain(of_rope).min()
    }

    /// Why sequences of `length` tokens are too long for the model, and the way out, if they are.
    pub fn length_refusal(&self, length: usize) -> Option<String> {
        let most = self.max_length().filter(|&most| length > most)?;
        Some(match self.dynamic_theta(length as f64 / most as f64).filter(|_| self.learned_positions != Some(most)) {
            Some(theta) => format!(
                "beyond {most} tokens, the model's dynamic RoPE depends on each batch; use at most that, or fix it as \
                 it is at this length with model.rope_theta = {theta:.2} and model.rope_scaling = {{ kind = \"none\" }}"
            ),
            None => format!("the model has learned {most} positions; use at most that"),
        })
    }

    fn dynamic_theta(&self, lengths: f64) -> Option<f64> {
        self.mixers().find_map(|mixer| mixer.rope()?.dynamic_theta(lengths))
    }

    /// Name patterns of the tensors that the source checkpoint held beside the language model, such as
    /// `model.visual.*`.
    pub fn untrained(&self) -> &[String] {
        &self.untrained
    }

    /// Whether the same weights give the same logits in both models.
    pub fn same_function(&self, other: &Self) -> bool {
        self.function() == other.function()
    }

    /// This spec without the settings that have no effect on the logits.
    pub(crate) fn function(&self) -> Self {
        let &Self { vocab_size, hidden_size, tie_embeddings, learned_positions, norm, norm_eps, .. } = self;
        let mut function = Self {
            vocab_size,
            hidden_size,
            tie_embeddings,
            learned_positions,
            norm,
            norm_eps,
            embedding_scale: canonical_factor(self.embedding_scale, 1.0),
            logit_scale: canonical_factor(self.logit_scale, 1.0),
            layers: self.layers.clone(),
            custom: self.custom.clone(),
            ..Self::default()
        };
        function.mixers_mut().for_each(|mixer| mixer.canonicalize(norm_eps));
        function
    }

    /// Gives the custom sublayers their code. [`Model::new`](crate::Model::new) refuses any that are left without.
    pub fn bind(mut self, registered: &[Named<SublayerCode>]) -> Self {
        for custom in &mut self.custom {
            custom.code = registered.iter().find(|code| code.is_called(&custom.name)).cloned();
        }
        self
    }

    /// The name of one of the model's custom sublayers, if it has any.
    pub fn custom_sublayer(&self) -> Option<&str> {
        self.custom.first().map(|custom| &*custom.name)
    }

    /// Whether any layer has a mixture of experts.
    pub fn has_experts(&self) -> bool {
        self.moes().next().is_some()
    }

    /// This model with each layer changed by `change`.
    pub(crate) fn with_layers(self, change: impl Fn(LayerSpec) -> LayerSpec) -> Self {
        Self { layers: self.layers.into_iter().map(change).collect(), ..self }
    }

    /// The op of every sublayer, in order.
    pub(crate) fn ops(&self) -> impl Iterator<Item = &OpSpec> {
        self.layers.iter().flat_map(LayerSpec::ops)
    }

    pub(super) fn ops_mut(&mut self) -> impl Iterator<Item = &mut OpSpec> {
        self.layers.iter_mut().flat_map(|layer| &mut layer.sublayers).map(|sublayer| &mut sublayer.op)
    }

    pub(crate) fn mixers(&self) -> impl Iterator<Item = &MixerSpec> {
        self.ops().filter_map(OpSpec::mixer)
    }

    pub(crate) fn mixers_mut(&mut self) -> impl Iterator<Item = &mut MixerSpec> {
        self.ops_mut().filter_map(|op| if let OpSpec::Mixer(mixer) = op { Some(mixer) } else { None })
    }

    pub(crate) fn mlps(&self) -> impl Iterator<Item = &MlpSpec> {
        self.ops().filter_map(OpSpec::mlp)
    }

    pub(crate) fn dense_mlps(&self) -> impl Iterator<Item = &DenseSpec> {
        self.mlps().filter_map(|mlp| if let MlpSpec::Dense(dense) = mlp { Some(dense) } else { None })
    }

    pub(crate) fn moes(&self) -> impl Iterator<Item = &MoeSpec> {
        self.mlps().filter_map(|mlp| if let MlpSpec::Moe(moe) = mlp { Some(moe) } else { None })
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
