//! The keys of `run.toml`'s `[model]` that give a model by its sizes.

use serde::{Deserialize, Serialize};

use super::limits::{MAX_HEADS, MAX_HIDDEN_SIZE, MAX_LAYERS};
use super::{BlockSpec, DeltaRuleSpec, MixerSpec, MlpSpec, ModelSpec, OutputGate};
use crate::error::{Error, Fault, Result};

const DEFAULT_HEAD_DIM: usize = 64;

/// A model given by its sizes. Only `hidden_size` and `layers` must be set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Sizes {
    /// How many token ids there are. Default: the tokenizer's.
    pub vocab_size: Option<usize>,
    /// The width of the residual stream.
    pub hidden_size: usize,
    /// How many blocks there are, each a mixer and then an MLP.
    pub layers: usize,
    /// The blocks' mixers, repeated as often as needed. Default: `["gdn"]`.
    pub pattern: Option<Vec<MixerKind>>,
    /// The inner width of the SwiGLU MLP. Default: four times `hidden_size`.
    pub mlp_size: Option<usize>,
    /// Whether the head shares the embedding's table. Default: true.
    pub tie_embeddings: Option<bool>,
    /// The epsilon of every RMS norm. Default: 1e-6.
    pub norm_eps: Option<f64>,
    /// The deviation of the starting matrices. Default: 0.02.
    pub init_std: Option<f64>,
    /// The options of `gdn` mixers.
    pub gdn: Option<DeltaRuleSizes>,
    /// The options of `kda` mixers.
    pub kda: Option<DeltaRuleSizes>,
}

/// An entry of [`Sizes::pattern`], and the name of its table of options.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum MixerKind {
    /// Gated DeltaNet.
    Gdn,
    /// Kimi Delta Attention.
    Kda,
}

/// The table `[model.gdn]` or `[model.kda]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct DeltaRuleSizes {
    /// Heads of q and k. Default: `value_heads`, or else `hidden_size / key_dim` rounded up.
    pub key_heads: Option<usize>,
    /// Heads of v, a multiple of `key_heads`. Default: `key_heads`.
    pub value_heads: Option<usize>,
    /// The width of a head of q and k. Default: 64.
    pub key_dim: Option<usize>,
    /// The width of a head of v. Default: `key_dim`.
    pub value_dim: Option<usize>,
    /// The taps of the convolution over q, k and v; 0 for none. Default: 4.
    pub conv_size: Option<usize>,
    /// Whether β reaches 2 instead of 1. Default: false.
    pub negative_eigenvalues: Option<bool>,
    /// The gate on the output. Default: `silu` for GDN and `sigmoid` for KDA.
    pub output_gate: Option<OutputGate>,
    /// KDA only: the least log decay per token. Default: unbounded.
    pub lower_bound: Option<f64>,
}

impl Sizes {
    /// A model with every option at its default.
    pub fn new(hidden_size: usize, layers: usize) -> Self {
        Self {
            vocab_size: None,
            hidden_size,
            layers,
            pattern: None,
            mlp_size: None,
            tie_embeddings: None,
            norm_eps: None,
            init_std: None,
            gdn: None,
            kda: None,
        }
    }

    /// The model that these sizes describe, or [`Error::Invalid`] with every fault.
    ///
    /// Each default that is used is written into `self`, so that a run can record it. That of `vocab_size` is given.
    pub fn spec(&mut self, default_vocab_size: usize) -> Result<ModelSpec> {
        let mut faults = Vec::new();
        let pattern = self.pattern.get_or_insert_with(|| vec![MixerKind::Gdn]).clone();
        if pattern.is_empty() || (1..pattern.len()).contains(&self.layers) {
            let problem = format!("name at least one mixer, and no more than model.layers = {}", self.layers);
            faults.push(Fault::new("model.pattern", format!("{pattern:?}").to_lowercase(), problem));
        }
        for (kind, name, table) in [(MixerKind::Gdn, "gdn", &self.gdn), (MixerKind::Kda, "kda", &self.kda)] {
            if table.is_some() && !pattern.contains(&kind) {
                let problem = format!("no block uses this table; add \"{name}\" to model.pattern, or remove it");
                faults.push(Fault::new(format!("model.{name}"), "{ ... }", problem));
            }
        }
        if !(1..=MAX_LAYERS).contains(&self.layers) {
            faults.push(Fault::new("model.layers", self.layers, format!("use a number from 1 to {MAX_LAYERS}")));
        }

        // Defaults come from a valid width, so that a wrong one is a single fault.
        let width = self.hidden_size.clamp(1, MAX_HIDDEN_SIZE);
        let mlp = MlpSpec::SwiGlu { size: *self.mlp_size.get_or_insert(4 * width) };
        // At least one block, so that its faults are reported beside those above.
        let kinds = pattern.iter().cycle().chain(&[MixerKind::Gdn]).take(self.layers.clamp(1, MAX_LAYERS));
        let spec = ModelSpec {
            vocab_size: *self.vocab_size.get_or_insert(default_vocab_size),
            hidden_size: self.hidden_size,
            tie_embeddings: *self.tie_embeddings.get_or_insert(true),
            pad_token: None,
            norm_eps: *self.norm_eps.get_or_insert(1e-6),
            init_std: *self.init_std.get_or_insert(0.02),
            blocks: kinds.map(|&kind| BlockSpec { mixer: self.mixer(kind, width), mlp: mlp.clone() }).collect(),
        };
        faults.extend(spec.faults());
        if faults.is_empty() { Ok(spec) } else { Err(Error::Invalid(faults)) }
    }

    fn mixer(&mut self, kind: MixerKind, width: usize) -> MixerSpec {
        match kind {
            MixerKind::Gdn => {
                MixerSpec::Gdn(self.gdn.get_or_insert_default().spec(width, OutputGate::Silu, [0.0, 16.0]))
            }
            MixerKind::Kda => {
                let table = self.kda.get_or_insert_default();
                // Behind a sigmoid, a rate of up to 16 would start most gates saturated.
                let rate = if table.lower_bound.is_some() { [1.0, 1.0] } else { [1.0, 16.0] };
                MixerSpec::Kda(table.spec(width, OutputGate::Sigmoid, rate))
            }
        }
    }
}

impl DeltaRuleSizes {
    fn spec(&mut self, hidden_size: usize, output_gate: OutputGate, init_decay_rate: [f64; 2]) -> DeltaRuleSpec {
        let key_dim = *self.key_dim.get_or_insert(DEFAULT_HEAD_DIM);
        let heads = self.value_heads.unwrap_or(hidden_size.div_ceil(key_dim.max(1)));
        let key_heads = *self.key_heads.get_or_insert(heads.clamp(1, MAX_HEADS));
        DeltaRuleSpec {
            key_heads,
            value_heads: *self.value_heads.get_or_insert(key_heads),
            key_dim,
            value_dim: *self.value_dim.get_or_insert(key_dim),
            conv_size: Some(*self.conv_size.get_or_insert(4)).filter(|&taps| taps > 0),
            negative_eigenvalues: *self.negative_eigenvalues.get_or_insert(false),
            output_gate: *self.output_gate.get_or_insert(output_gate),
            lower_bound: self.lower_bound,
            init_decay_rate,
        }
    }
}
