//! The keys of `run.toml`'s `[model]` that give a model by its sizes.

use serde::{Deserialize, Serialize};

use super::activation::MlpActivation;
use super::custom::CustomSpec;
use super::layer::{LayerSpec, NormPosition, OpSpec};
use super::limits::{MAX_HIDDEN_SIZE, MAX_LAYERS};
use super::mixer_sizes::{AttentionSizes, ConvSizes, DeltaRuleSizes, Mamba2Sizes, MlaSizes};
use super::mixers::MixerSpec;
use super::mlp::{DenseSpec, MlpSpec};
use super::mlp_kind::MlpKind;
use super::model::{ModelSpec, NormKind};
use super::moe_sizes::MoeSizes;
use crate::error::{Error, Fault, Result};

/// A model given by its sizes. Only `hidden_size` and `layers` must be set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Sizes {
    /// The size of the vocabulary. Default: the tokenizer's.
    pub vocab_size: Option<usize>,
    /// The width of the residual stream.
    pub hidden_size: usize,
    /// How many layers there are.
    pub layers: usize,
    /// The layers' mixers, repeated as often as needed. An MLP follows each, unless the list names MLPs too: then each
    /// entry is a whole layer. Default: `["gdn"]`.
    pub pattern: Option<Vec<MixerKind>>,
    /// The kind of MLP. Default: `swiglu`, or `moe` if that table is there.
    pub mlp: Option<MlpKind>,
    /// The MLP's inner width. Default: four times `hidden_size`.
    pub mlp_size: Option<usize>,
    /// Whether the MLP has biases. Default: false.
    pub mlp_bias: Option<bool>,
    /// Whether the head shares the embedding's table. Default: true.
    pub tie_embeddings: Option<bool>,
    /// The number of rows of a learned position embedding. Default: there is none.
    pub learned_positions: Option<usize>,
    /// The kind of the residual stream's norms. Default: `rms`.
    pub norm: Option<NormKind>,
    /// Which side of each sublayer has a norm. Default: `before`.
    pub norm_position: Option<NormPosition>,
    /// The factor on the token embedding. Default: 1.
    pub embedding_scale: Option<f64>,
    /// The factor on what each sublayer adds to the residual stream. Default: 1.
    pub residual_scale: Option<f64>,
    /// The factor on the logits. Default: 1.
    pub logit_scale: Option<f64>,
    /// The epsilon of every norm. Default: 1e-6.
    pub norm_eps: Option<f64>,
    /// The standard deviation with which matrices are initialized. Default: 0.02.
    pub init_std: Option<f64>,
    /// Whether each sublayer's last matrix starts `sqrt(2 × layers)` times smaller. Default: false.
    pub scale_output_init: Option<bool>,
    /// The options of `gdn` mixers.
    pub gdn: Option<DeltaRuleSizes>,
    /// The options of `kda` mixers.
    pub kda: Option<DeltaRuleSizes>,
    /// The options of `mamba2` mixers.
    pub mamba2: Option<Mamba2Sizes>,
    /// The options of `attention` mixers.
    pub attention: Option<AttentionSizes>,
    /// The options of `mla` mixers.
    pub mla: Option<MlaSizes>,
    /// The options of `conv` mixers.
    pub conv: Option<ConvSizes>,
    /// The options of `moe` MLPs.
    pub moe: Option<MoeSizes>,
    /// The code and options of each of [`Self::custom_names`].
    #[serde(skip)]
    pub custom: Vec<CustomSpec>,
}

/// An entry of [`Sizes::pattern`], and the name of its table of options.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum MixerKind {
    /// Gated DeltaNet.
    Gdn,
    /// Kimi Delta Attention.
    Kda,
    /// Mamba2.
    Mamba2,
    /// Softmax attention.
    Attention,
    /// Multi-head latent attention.
    Mla,
    /// A gated short convolution.
    Conv,
    /// A layer that is a dense MLP alone.
    Mlp,
    /// A layer that is a mixture of experts alone.
    Moe,
    /// A sublayer that a program has registered under this name.
    #[serde(untagged, skip_deserializing)]
    Custom(String),
}

impl Sizes {
    /// A model with every option at its default.
    pub fn new(hidden_size: usize, layers: usize) -> Self {
        Self { hidden_size, layers, ..Self::default() }
    }

    /// The model that these sizes describe, or [`Error::Invalid`] with every fault.
    ///
    /// Each default that is used is written into `self`, so that a run can record it. The caller gives the default
    /// of `vocab_size`.
    pub fn spec(&mut self, default_vocab_size: usize) -> Result<ModelSpec> {
        let pattern = self.pattern.clone().unwrap_or_else(|| vec![MixerKind::Gdn]);
        let mut faults = self.faults(&pattern);
        self.pattern = Some(pattern.clone());
        // Defaults come from a valid width, and there is a layer to check, so that each mistake is one fault.
        let width = self.hidden_size.clamp(1, MAX_HIDDEN_SIZE);
        let kinds = pattern.iter().cycle().chain(&[MixerKind::Gdn]).take(self.layers.clamp(1, MAX_LAYERS));
        let mut layers = Vec::new();
        for kind in kinds {
            layers.push(self.layer(kind, &layers, width));
        }
        let spec = ModelSpec {
            vocab_size: *self.vocab_size.get_or_insert(default_vocab_size),
            hidden_size: self.hidden_size,
            tie_embeddings: *self.tie_embeddings.get_or_insert(true),
            learned_positions: self.learned_positions,
            embedding_scale: self.embedding_scale,
            logit_scale: self.logit_scale,
            norm: *self.norm.get_or_insert_default(),
            norm_eps: *self.norm_eps.get_or_insert(1e-6),
            init_std: *self.init_std.get_or_insert(0.02),
            scale_output_init: *self.scale_output_init.get_or_insert(false),
            layers,
            custom: self.custom.clone(),
            ..ModelSpec::default()
        };
        faults.extend(self.moe.iter().filter(|_| self.asks_for_experts()).flat_map(|moe| moe.faults(&spec)));
        let attention_layers = Some(spec.mixers().filter_map(MixerSpec::attention).count()).filter(|&count| count > 0);
        faults.extend(self.attention.iter().zip(attention_layers).flat_map(|(table, layers)| table.faults(layers)));
        faults.extend(
            spec.faults()
                .into_iter()
                .map(|fault| self.attention.iter().fold(fault, |fault, table| table.respell(fault))),
        );
        if faults.is_empty() { Ok(spec.with_usual_balancing()) } else { Err(Error::Invalid(faults)) }
    }

    /// The registered sublayers that the model uses, each once.
    pub fn custom_names(&self) -> Vec<&str> {
        let mixers = self.pattern.iter().flatten();
        let mut names = Vec::from_iter(mixers.filter_map(|kind| match kind {
            MixerKind::Custom(name) => Some(name.as_str()),
            _ => None,
        }));
        if let Some(MlpKind::Custom(name)) = &self.mlp {
            names.push(name);
        }
        names.sort_unstable();
        names.dedup();
        names
    }

    /// The index of a custom sublayer. It is past the end if there is none, which is a fault of the spec.
    fn custom_index(&self, name: &str) -> usize {
        self.custom.iter().take_while(|custom| custom.name != name).count()
    }

    /// The faults that a spec cannot show.
    fn faults(&self, pattern: &[MixerKind]) -> Vec<Fault> {
        let mut faults = Vec::new();
        if pattern.is_empty() || (1..pattern.len()).contains(&self.layers) {
            let problem = format!("name at least one mixer, and no more than model.layers = {}", self.layers);
            faults.push(Fault::new("model.pattern", serde_json::json!(pattern), problem));
        }
        let tables = [
            (MixerKind::Gdn, "gdn", self.gdn.is_some()),
            (MixerKind::Kda, "kda", self.kda.is_some()),
            (MixerKind::Mamba2, "mamba2", self.mamba2.is_some()),
            (MixerKind::Attention, "attention", self.attention.is_some()),
            (MixerKind::Mla, "mla", self.mla.is_some()),
            (MixerKind::Conv, "conv", self.conv.is_some()),
        ];
        // One config may serve several patterns. Without a pattern, another mixer's table shows that it was forgotten.
        let is_unused = |kind| self.pattern.is_none() && !pattern.contains(kind);
        for (_, name, _) in tables.iter().filter(|(kind, _, is_set)| *is_set && is_unused(kind)) {
            let problem = format!("no layer uses this table; add \"{name}\" to model.pattern, or remove it");
            faults.push(Fault::new(format!("model.{name}"), "{ ... }", problem));
        }
        if matches!(self.mlp, Some(MlpKind::None | MlpKind::Custom(_)))
            && (self.mlp_size.is_some() || self.mlp_bias.is_some())
        {
            faults.push(Fault::new(
                "model.mlp",
                serde_json::json!(self.mlp),
                "remove model.mlp_size and model.mlp_bias, or this key",
            ));
        }
        if let Some(bias) = self.gdn.as_ref().and_then(|gdn| gdn.gate_bias) {
            faults.push(Fault::new("model.gdn.gate_bias", bias, "only KDA has this option; remove it"));
        }
        if self.moe.is_some() && !self.asks_for_experts() && !self.lists_mlps() {
            let problem = "no layer uses this table; set model.mlp = \"moe\", or remove it";
            faults.push(Fault::new("model.moe", "{ ... }", problem));
        }
        if self.lists_mlps() && matches!(self.mlp, Some(MlpKind::Moe | MlpKind::None)) {
            let problem = "model.pattern places the MLPs; use the kind of its dense ones, or remove this key";
            faults.push(Fault::new("model.mlp", serde_json::json!(self.mlp), problem));
        }
        if self.mlp_kind() == MlpKind::Moe && self.mlp_bias == Some(true) {
            faults.push(Fault::new("model.mlp_bias", true, "experts have no biases; remove the key"));
        }
        if !(1..=MAX_LAYERS).contains(&self.layers) {
            faults.push(Fault::new("model.layers", self.layers, format!("use a number from 1 to {MAX_LAYERS}")));
        }
        faults
    }

    /// Whether the pattern names MLPs, so that each of its entries is a whole layer.
    fn lists_mlps(&self) -> bool {
        self.pattern.iter().flatten().any(|kind| matches!(kind, MixerKind::Mlp | MixerKind::Moe))
    }

    fn asks_for_experts(&self) -> bool {
        let is_listed = self.pattern.iter().flatten().any(|kind| *kind == MixerKind::Moe);
        is_listed || self.mlp_kind() == MlpKind::Moe
    }

    fn mlp_kind(&self) -> MlpKind {
        let follows_table = self.moe.is_some() && !self.lists_mlps();
        self.mlp.clone().unwrap_or(if follows_table { MlpKind::Moe } else { MlpKind::SwiGlu })
    }

    /// The layer that comes after the `earlier` ones.
    fn layer(&mut self, kind: &MixerKind, earlier: &[LayerSpec], width: usize) -> LayerSpec {
        let mut norm_after = false;
        let mixer = match kind {
            MixerKind::Gdn => Some(MixerSpec::Gdn(self.gdn.get_or_insert_default().gdn(width))),
            MixerKind::Kda => Some(MixerSpec::Kda(self.kda.get_or_insert_default().kda(width))),
            MixerKind::Mamba2 => Some(MixerSpec::Mamba2(self.mamba2.get_or_insert_default().spec(width))),
            MixerKind::Mla => Some(MixerSpec::Mla(self.mla.get_or_insert_default().spec(width))),
            MixerKind::Conv => Some(MixerSpec::Conv(self.conv.get_or_insert_default().spec())),
            MixerKind::Custom(name) => Some(MixerSpec::Custom { index: self.custom_index(name) }),
            MixerKind::Attention => {
                let index = earlier.iter().filter_map(|layer| layer.mixer()?.attention()).count();
                let table = self.attention.get_or_insert_default();
                norm_after = *table.norm_after.get_or_insert(false);
                Some(MixerSpec::Attention(table.spec(index, width, self.learned_positions.is_some())))
            }
            MixerKind::Mlp | MixerKind::Moe => None,
        };
        let usual = self.mlp.insert(self.mlp_kind()).clone();
        let mlp = match kind {
            MixerKind::Moe => MlpKind::Moe,
            _ if mixer.is_some() && self.lists_mlps() => MlpKind::None,
            // A layer needs its sublayer even if `mlp` is at fault, so that the mistake is one fault.
            MixerKind::Mlp if usual == MlpKind::None => MlpKind::SwiGlu,
            _ => usual,
        };
        let mlp = self.mlp_spec(&mlp, earlier.len(), width);
        LayerSpec::of(mixer.map(OpSpec::Mixer).into_iter().chain(mlp.map(OpSpec::Mlp)))
            .with_norms(self.norm_position.unwrap_or_default())
            .with_norm_after(norm_after)
            .with_residual_scale(self.residual_scale.unwrap_or(1.0))
    }

    fn mlp_spec(&mut self, kind: &MlpKind, layer: usize, width: usize) -> Option<MlpSpec> {
        let (activation, gated) = match kind {
            MlpKind::Custom(name) => return Some(MlpSpec::Custom { index: self.custom_index(name) }),
            MlpKind::Moe => {
                let table = self.moe.get_or_insert_default();
                let form = table.mlp.iter().chain(&self.mlp).find_map(MlpKind::dense);
                let form = form.unwrap_or((MlpActivation::Silu, true));
                if let Some(moe) = table.spec(layer, self.mlp_size.unwrap_or(width), form) {
                    return Some(MlpSpec::Moe(moe));
                }
                form
            }
            _ => kind.dense()?,
        };
        let size = *self.mlp_size.get_or_insert(4 * width);
        Some(MlpSpec::Dense(DenseSpec { size, bias: *self.mlp_bias.get_or_insert(false), activation, gated }))
    }
}
