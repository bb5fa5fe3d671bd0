//! The sublayers that mix tokens, and their options.

use serde::{Deserialize, Serialize};

use super::rope::{RopeScaling, RopeSpec};
use super::stored::is_default;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(crate) enum MixerSpec {
    /// Gated DeltaNet: one decay per head.
    Gdn(DeltaRuleSpec),
    /// Kimi Delta Attention: one decay per head and key channel, and low-rank gates.
    Kda(DeltaRuleSpec),
    Mamba2(Mamba2Spec),
    Attention(AttentionSpec),
    /// Multi-head latent attention.
    Mla(MlaSpec),
    /// A gated short convolution.
    Conv(ConvSpec),
    /// One of the model's `custom` sublayers.
    Custom {
        index: usize,
    },
}

impl MixerSpec {
    pub fn delta_rule(&self) -> Option<DeltaRuleSpec> {
        if let Self::Gdn(spec) | Self::Kda(spec) = self { Some(*spec) } else { None }
    }

    pub fn attention(&self) -> Option<AttentionSpec> {
        if let Self::Attention(spec) = self { Some(*spec) } else { None }
    }

    pub fn mla(&self) -> Option<MlaSpec> {
        if let Self::Mla(spec) = self { Some(*spec) } else { None }
    }

    pub fn mamba2(&self) -> Option<Mamba2Spec> {
        if let Self::Mamba2(spec) = self { Some(*spec) } else { None }
    }

    pub fn conv(&self) -> Option<ConvSpec> {
        if let Self::Conv(spec) = self { Some(*spec) } else { None }
    }

    /// Resets the settings that have no effect on the output, and gives the others a canonical form, so that specs can
    /// be compared.
    pub(super) fn canonicalize(&mut self, model_eps: f64) {
        match self {
            Self::Gdn(spec) | Self::Kda(spec) => {
                spec.init_decay_rate = [0.0; 2];
                spec.norm_eps.take_if(|eps| *eps == model_eps);
                spec.unbiased_gate &= spec.output_gate != OutputGate::None;
            }
            Self::Mla(spec) => {
                spec.norm_eps.take_if(|eps| *eps == model_eps);
                spec.rope.interleaved &= !spec.unrotated;
            }
            Self::Attention(spec) => spec.scale = canonical_factor(spec.scale, (spec.head_dim as f64).sqrt().recip()),
            Self::Mamba2(_) | Self::Conv(_) | Self::Custom { .. } => {}
        }
        if let Some(rope) = self.rope_mut() {
            let magnification = rope.magnification();
            if let RopeScaling::Yarn { attention_factor, .. } = &mut rope.scaling {
                *attention_factor = Some(magnification);
            }
        }
    }

    pub fn rope(mut self) -> Option<RopeSpec> {
        self.rope_mut().copied()
    }

    pub fn rope_mut(&mut self) -> Option<&mut RopeSpec> {
        match self {
            Self::Attention(spec) => spec.rope.as_mut(),
            Self::Mla(spec) if !spec.unrotated => Some(&mut spec.rope),
            _ => None,
        }
    }
}

/// A factor as the kernels take it, in f32, unless that is the `usual` one.
pub(super) fn canonical_factor(factor: Option<f64>, usual: f64) -> Option<f64> {
    factor.map(|factor| factor as f32).filter(|&factor| factor != usual as f32).map(f64::from)
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct DeltaRuleSpec {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The kernel size of the convolution over q, k and v. Without one they only go through SiLU.
    pub conv_size: Option<usize>,
    /// Whether β reaches 2 instead of 1.
    pub negative_eigenvalues: bool,
    pub output_gate: OutputGate,
    /// Bounds the log decay from below, by a sigmoid in place of the softplus.
    pub lower_bound: Option<f64>,
    /// The output norm's epsilon, where it is not the model's.
    pub norm_eps: Option<f64>,
    /// The range in which `exp(A_log)` is initialized uniformly.
    pub init_decay_rate: [f64; 2],
    /// Whether the projection of KDA's output gate lacks its bias.
    #[serde(default)]
    pub unbiased_gate: bool,
}

impl DeltaRuleSpec {
    /// GDN with its usual options.
    pub fn gdn([key_heads, value_heads]: [usize; 2], [key_dim, value_dim]: [usize; 2]) -> Self {
        Self {
            key_heads,
            value_heads,
            key_dim,
            value_dim,
            conv_size: Some(4),
            negative_eigenvalues: false,
            output_gate: OutputGate::Silu,
            lower_bound: None,
            norm_eps: None,
            init_decay_rate: [0.0, 16.0],
            unbiased_gate: false,
        }
    }
}

/// The function of `z` that scales a mixer's normalized output.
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

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Mamba2Spec {
    pub heads: usize,
    pub head_dim: usize,
    pub state_size: usize,
    /// The number of groups of heads. A group shares B and C, and is normalized together.
    pub groups: usize,
    pub conv_size: usize,
    pub conv_bias: bool,
    /// Whether the input and output projections have a bias.
    pub bias: bool,
    pub min_time_step: f64,
    pub max_time_step: Option<f64>,
    /// Whether the output norm spans all groups at once.
    #[serde(default, skip_serializing_if = "is_default")]
    pub whole_norm: bool,
}

impl Mamba2Spec {
    /// The number of parts that the output norm takes one by one.
    pub fn norm_groups(&self) -> usize {
        if self.whole_norm { 1 } else { self.groups }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct AttentionSpec {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// The softmax scale, where it is not `head_dim^-0.5`.
    pub scale: Option<f64>,
    /// The sliding window: the most tokens that a query sees, counting itself.
    pub window: Option<usize>,
    /// Whether the projections of q, k, v and the gate have a bias.
    pub input_bias: bool,
    pub output_bias: bool,
    pub qk_norm: QkNorm,
    /// Whether the heads' output is multiplied by the sigmoid of another projection.
    pub output_gate: bool,
    pub rope: Option<RopeSpec>,
}

/// The span of the RMS norm on q and k (QK norm), which comes before RoPE.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum QkNorm {
    /// There is no such norm.
    #[default]
    None,
    /// Each head alone, with one weight for all.
    Head,
    /// All heads at once.
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct MlaSpec {
    pub heads: usize,
    /// The width of the latent of q, unless q is one projection.
    pub q_rank: Option<usize>,
    pub kv_rank: usize,
    /// The number of channels without RoPE in a head of q and k. They come before the `rope.dim` rotary ones.
    pub plain_dim: usize,
    pub value_dim: usize,
    pub rope: RopeSpec,
    /// Whether the rotary channels enter the scores as they are, without RoPE.
    #[serde(default)]
    pub unrotated: bool,
    /// Whether the projections to the latents, to k's rotary part and to the output have a bias.
    #[serde(default)]
    pub bias: bool,
    /// The epsilon of the latents' norms, where it is not the model's.
    pub norm_eps: Option<f64>,
    /// DeepSeek's `mscale_all_dim`: the scores are multiplied by the square of YaRN's attention factor at this
    /// strength.
    #[serde(default)]
    pub yarn_strength: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ConvSpec {
    /// The kernel size.
    pub size: usize,
    /// Whether the convolution and the projections have biases.
    pub bias: bool,
}
