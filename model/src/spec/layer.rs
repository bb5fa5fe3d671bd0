//! A layer as a list of sublayers.

use serde::{Deserialize, Serialize};

use super::mixers::MixerSpec;
use super::mlp::MlpSpec;

/// One layer of a model: the unit of pipeline stages, FSDP and activation checkpointing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LayerSpec {
    pub sublayers: Vec<SublayerSpec>,
}

/// `x += residual_scale × post_norm(op(pre_norm(x)))`, where a norm that is off is the identity.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SublayerSpec {
    pub op: OpSpec,
    pub pre_norm: bool,
    pub post_norm: bool,
    pub residual_scale: f64,
}

/// What a sublayer computes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum OpSpec {
    /// An op that mixes tokens.
    Mixer(MixerSpec),
    /// An op that takes each token alone.
    Mlp(MlpSpec),
}

/// Which side of each sublayer has a norm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum NormPosition {
    /// Its input.
    #[default]
    Before,
    /// Its output.
    After,
    /// Its input and its output.
    Both,
}

/// The names of a sublayer's modules within its layer.
pub(crate) struct SublayerNames {
    pub op: String,
    pub pre_norm: Option<String>,
    pub post_norm: Option<String>,
}

impl LayerSpec {
    /// The usual layer: a mixer and then an optional MLP, each with a pre-norm.
    pub fn new(mixer: MixerSpec, mlp: Option<MlpSpec>) -> Self {
        Self::of([OpSpec::Mixer(mixer)].into_iter().chain(mlp.map(OpSpec::Mlp)))
    }

    /// A layer of these `ops`, each with a pre-norm.
    pub fn of(ops: impl IntoIterator<Item = OpSpec>) -> Self {
        let sublayer = |op| SublayerSpec { op, pre_norm: true, post_norm: false, residual_scale: 1.0 };
        Self { sublayers: ops.into_iter().map(sublayer).collect() }
    }

    /// With `norm_after`, this layer with a post-norm in place of each pre-norm.
    pub fn with_norm_after(self, norm_after: bool) -> Self {
        if norm_after { self.with_norms(NormPosition::After) } else { self }
    }

    /// This layer with each sublayer's norms at `position`.
    pub fn with_norms(mut self, position: NormPosition) -> Self {
        for sublayer in &mut self.sublayers {
            sublayer.pre_norm = position != NormPosition::After;
            sublayer.post_norm = position != NormPosition::Before;
        }
        self
    }

    /// This layer with each sublayer's output multiplied by `scale`.
    pub fn with_residual_scale(mut self, scale: f64) -> Self {
        self.sublayers.iter_mut().for_each(|sublayer| sublayer.residual_scale = scale);
        self
    }

    pub fn ops(&self) -> impl Iterator<Item = &OpSpec> {
        self.sublayers.iter().map(|sublayer| &sublayer.op)
    }

    /// The layer's first mixer.
    pub fn mixer(&self) -> Option<&MixerSpec> {
        self.ops().find_map(OpSpec::mixer)
    }

    /// The share of the layer's routed experts that a token passes through.
    pub fn routed_share(&self) -> f64 {
        let moe = self.ops().find_map(|op| if let OpSpec::Mlp(MlpSpec::Moe(moe)) = op { Some(moe) } else { None });
        moe.map_or(0.0, |moe| moe.top_k as f64 / moe.experts as f64)
    }

    pub fn has_experts(&self) -> bool {
        self.ops().any(|op| matches!(op, OpSpec::Mlp(MlpSpec::Moe(_))))
    }

    /// The module names of each sublayer. Checkpoints and `modeling_primus_rt.py` rely on them.
    ///
    /// Mixers are `attn`, `attn2` and so on, and MLPs `mlp`, `mlp2`. A sublayer's first norm is `NAME_norm`, and a
    /// second one `NAME_post_norm`.
    pub fn names(&self) -> impl Iterator<Item = SublayerNames> {
        self.sublayers.iter().enumerate().map(|(index, sublayer)| {
            let stem = sublayer.op.name_stem();
            let number = self.ops().take(index + 1).filter(|op| op.name_stem() == stem).count();
            let op = if number == 1 { stem.to_owned() } else { format!("{stem}{number}") };
            let post_norm_ending = if sublayer.pre_norm { "post_norm" } else { "norm" };
            SublayerNames {
                pre_norm: sublayer.pre_norm.then(|| format!("{op}_norm")),
                post_norm: sublayer.post_norm.then(|| format!("{op}_{post_norm_ending}")),
                op,
            }
        })
    }
}

impl OpSpec {
    pub fn mixer(&self) -> Option<&MixerSpec> {
        if let Self::Mixer(mixer) = self { Some(mixer) } else { None }
    }

    pub fn mlp(&self) -> Option<&MlpSpec> {
        if let Self::Mlp(mlp) = self { Some(mlp) } else { None }
    }

    /// The op's index among the model's custom sublayers, if it is one.
    pub fn custom(&self) -> Option<usize> {
        match *self {
            Self::Mixer(MixerSpec::Custom { index }) | Self::Mlp(MlpSpec::Custom { index }) => Some(index),
            _ => None,
        }
    }

    fn name_stem(&self) -> &'static str {
        match self {
            Self::Mixer(_) => "attn",
            Self::Mlp(_) => "mlp",
        }
    }
}
