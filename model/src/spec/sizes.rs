//! The keys of `run.toml`'s `[model]` that give a model by its sizes.

use serde::{Deserialize, Serialize};

use super::custom::CustomSpec;
use super::layer::LayerSpec;
use super::limits::{MAX_HIDDEN_SIZE, MAX_LAYERS};
use super::mixer_sizes::{AttentionSizes, DeltaRuleSizes, Mamba2Sizes, MlaSizes};
use super::mixers::MixerSpec;
use super::mlp::{DenseSpec, MlpSpec};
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
    /// How many layers there are, each a mixer and then an MLP.
    pub layers: usize,
    /// The layers' mixers, repeated as often as needed. Default: `["gdn"]`.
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
    /// A sublayer that a program has registered under this name.
    #[serde(untagged, skip_deserializing)]
    Custom(String),
}

/// The kind of MLP that follows the mixer in each layer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum MlpKind {
    /// `down(silu(gate x) ∘ up x)`.
    SwiGlu,
    /// `down(gelu(up x))`, in GELU's tanh form.
    Gelu,
    /// A mixture of SwiGLU experts.
    Moe,
    /// No MLP.
    None,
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
        let pattern = self.pattern.get_or_insert_with(|| vec![MixerKind::Gdn]).clone();
        let mut faults = self.faults(&pattern);
        // Defaults come from a valid width, and there is a layer to check, so that each mistake is one fault.
        let width = self.hidden_size.clamp(1, MAX_HIDDEN_SIZE);
        let kinds = pattern.iter().cycle().chain(&[MixerKind::Gdn]).take(self.layers.clamp(1, MAX_LAYERS));
        let spec = ModelSpec {
            vocab_size: *self.vocab_size.get_or_insert(default_vocab_size),
            hidden_size: self.hidden_size,
            tie_embeddings: *self.tie_embeddings.get_or_insert(true),
            learned_positions: self.learned_positions,
            norm: *self.norm.get_or_insert_default(),
            norm_eps: *self.norm_eps.get_or_insert(1e-6),
            init_std: *self.init_std.get_or_insert(0.02),
            scale_output_init: *self.scale_output_init.get_or_insert(false),
            layers: kinds.enumerate().map(|(layer, kind)| self.layer(kind, layer, width)).collect(),
            custom: self.custom.clone(),
            ..ModelSpec::default()
        };
        faults.extend(self.moe.iter().filter(|_| self.mlp == Some(MlpKind::Moe)).flat_map(|moe| moe.faults(&spec)));
        faults.extend(spec.faults());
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
        ];
        for (_, name, _) in tables.into_iter().filter(|(kind, _, is_set)| *is_set && !pattern.contains(kind)) {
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
        if self.moe.is_some() && self.mlp_kind() != MlpKind::Moe {
            faults.push(Fault::new(
                "model.moe",
                "{ ... }",
                "no layer uses this table; set model.mlp = \"moe\", or remove it",
            ));
        }
        if self.mlp_kind() == MlpKind::Moe && self.mlp_bias == Some(true) {
            faults.push(Fault::new("model.mlp_bias", true, "experts have no biases; remove the key"));
        }
        if !(1..=MAX_LAYERS).contains(&self.layers) {
            faults.push(Fault::new("model.layers", self.layers, format!("use a number from 1 to {MAX_LAYERS}")));
        }
        faults
    }

    fn mlp_kind(&self) -> MlpKind {
        self.mlp.clone().unwrap_or(if self.moe.is_some() { MlpKind::Moe } else { MlpKind::SwiGlu })
    }

    fn layer(&mut self, kind: &MixerKind, layer: usize, width: usize) -> LayerSpec {
        let mut norm_after = false;
        let mixer = match kind {
            MixerKind::Gdn => MixerSpec::Gdn(self.gdn.get_or_insert_default().gdn(width)),
            MixerKind::Kda => MixerSpec::Kda(self.kda.get_or_insert_default().kda(width)),
            MixerKind::Mamba2 => MixerSpec::Mamba2(self.mamba2.get_or_insert_default().spec(width)),
            MixerKind::Mla => MixerSpec::Mla(self.mla.get_or_insert_default().spec(width)),
            MixerKind::Custom(name) => MixerSpec::Custom { index: self.custom_index(name) },
            MixerKind::Attention => {
                let table = self.attention.get_or_insert_default();
                norm_after = *table.norm_after.get_or_insert(false);
                MixerSpec::Attention(table.spec(width, self.learned_positions.is_some()))
            }
        };
        let kind = self.mlp.insert(self.mlp_kind()).clone();
        let moe = (kind == MlpKind::Moe)
            .then(|| self.moe.get_or_insert_default().spec(layer, self.mlp_size.unwrap_or(width)));
        let mut dense = |new: fn(usize, bool) -> DenseSpec| {
            MlpSpec::Dense(new(*self.mlp_size.get_or_insert(4 * width), *self.mlp_bias.get_or_insert(false)))
        };
        let mlp = match kind {
            MlpKind::SwiGlu => Some(dense(DenseSpec::swiglu)),
            MlpKind::Gelu => Some(dense(DenseSpec::gelu)),
            MlpKind::Moe => Some(moe.flatten().map_or_else(|| dense(DenseSpec::swiglu), MlpSpec::Moe)),
            MlpKind::None => None,
            MlpKind::Custom(name) => Some(MlpSpec::Custom { index: self.custom_index(&name) }),
        };
        LayerSpec::new(mixer, mlp).with_norm_after(norm_after)
    }
}
