//! The tables of `[model]` that hold each mixer's options. Defaults are written back as they are used.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::limits::MAX_HEADS;
use super::mixers::{AttentionSpec, ConvSpec, DeltaRuleSpec, Mamba2Spec, MlaSpec, OutputGate, QkNorm};
use super::rope::{DEFAULT_THETA, RopeScaling, RopeSpec};
use crate::error::Fault;

const DEFAULT_HEAD_DIM: usize = 64;

/// The table `[model.gdn]` or `[model.kda]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct DeltaRuleSizes {
    /// The number of heads of q and k. Default: `value_heads`, or else `hidden_size / key_dim` rounded up.
    pub key_heads: Option<usize>,
    /// The number of heads of v, a multiple of `key_heads`. Default: `key_heads`.
    pub value_heads: Option<usize>,
    /// The width of a head of q and k. Default: 64.
    pub key_dim: Option<usize>,
    /// The width of a head of v. Default: `key_dim`.
    pub value_dim: Option<usize>,
    /// The kernel size of the convolution over q, k and v; 0 for none. Default: 4.
    pub conv_size: Option<usize>,
    /// Whether β reaches 2 instead of 1. Default: false.
    pub negative_eigenvalues: Option<bool>,
    /// The gate on the output. Default: `silu` for GDN and `sigmoid` for KDA.
    pub output_gate: Option<OutputGate>,
    /// KDA only: the least log decay per token. Default: unbounded.
    pub lower_bound: Option<f64>,
    /// KDA only: whether the output gate's projection has a bias. Default: true.
    pub gate_bias: Option<bool>,
}

/// The table `[model.mamba2]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Mamba2Sizes {
    /// The number of heads, a multiple of `groups`. Default: `2 × hidden_size / head_dim` rounded up.
    pub heads: Option<usize>,
    /// The width of a head. Default: 64.
    pub head_dim: Option<usize>,
    /// The width of B and C. Default: 64.
    pub state_size: Option<usize>,
    /// The number of groups of heads. A group shares B and C, and is normalized together. Default: 1.
    pub groups: Option<usize>,
    /// The kernel size of the convolution over x, B and C. Default: 4.
    pub conv_size: Option<usize>,
}

/// The table `[model.attention]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct AttentionSizes {
    /// The number of query heads, a multiple of `kv_heads`. Default: `hidden_size / head_dim` rounded up.
    pub heads: Option<usize>,
    /// The number of heads of k and v. Default: `heads`.
    pub kv_heads: Option<usize>,
    /// The width of a head. Default: `hidden_size / heads` if `heads` is set, or else 64.
    pub head_dim: Option<usize>,
    /// The sliding window: the most tokens that a query sees, counting itself. Default: its whole document.
    pub window: Option<usize>,
    /// Each attention layer's `window`, or 0 for none. The list is repeated as often as needed, as are the next two.
    pub windows: Option<Vec<usize>>,
    /// Each attention layer's base of RoPE, or 0 for a layer without RoPE. Default: 10,000.
    pub rope_thetas: Option<Vec<f64>>,
    /// Each attention layer's scaling of RoPE. Default: none.
    pub rope_scalings: Option<Vec<RopeScaling>>,
    /// The softmax scale. Default: `head_dim^-0.5`.
    pub scale: Option<f64>,
    /// Whether the projections have biases. Default: false.
    pub bias: Option<bool>,
    /// Whether the output projection has a bias. Default: `bias`.
    pub output_bias: Option<bool>,
    /// The RMS norm of q and k. Default: `none`.
    pub qk_norm: Option<QkNorm>,
    /// Whether the output has a sigmoid gate. Default: false.
    pub output_gate: Option<bool>,
    /// The number of a head's channels that RoPE rotates; 0 for none. Default: all, or 0 with learned positions.
    pub rope_dim: Option<usize>,
    /// Whether RoPE pairs adjacent channels, rather than one from each half. Default: false.
    pub rope_interleaved: Option<bool>,
    /// Whether these layers normalize their sublayers' outputs rather than inputs. Default: false.
    pub norm_after: Option<bool>,
}

/// The table `[model.mla]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MlaSizes {
    /// The number of heads. Default: `hidden_size / value_dim` rounded up.
    pub heads: Option<usize>,
    /// The width of the latent of q; 0 for one projection. Default: 0.
    pub q_rank: Option<usize>,
    /// The width of the latent of k and v. Default: 64.
    pub kv_rank: Option<usize>,
    /// The number of channels without RoPE in a head of q and k. Default: 32.
    pub plain_dim: Option<usize>,
    /// The number of channels with RoPE, which all heads of k share. Default: 32.
    pub rope_dim: Option<usize>,
    /// The width of a head of v. Default: 64.
    pub value_dim: Option<usize>,
    /// Whether RoPE pairs adjacent channels, rather than one from each half. Default: false.
    pub rope_interleaved: Option<bool>,
    /// Whether RoPE is applied at all. Default: true.
    pub rotate: Option<bool>,
    /// The epsilon of the latents' norms. Default: the model's.
    pub norm_eps: Option<f64>,
}

/// The table `[model.conv]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ConvSizes {
    /// The kernel size. Default: 3.
    pub size: Option<usize>,
    /// Whether the convolution and the projections have biases. Default: false.
    pub bias: Option<bool>,
}

impl DeltaRuleSizes {
    pub(super) fn gdn(&mut self, width: usize) -> DeltaRuleSpec {
        let key_dim = *self.key_dim.get_or_insert(DEFAULT_HEAD_DIM);
        let heads = self.value_heads.map_or(heads_to_cover(width, key_dim), |heads| heads.clamp(1, MAX_HEADS));
        let key_heads = *self.key_heads.get_or_insert(heads);
        let value_heads = *self.value_heads.get_or_insert(key_heads);
        let value_dim = *self.value_dim.get_or_insert(key_dim);
        DeltaRuleSpec {
            conv_size: nonzero(*self.conv_size.get_or_insert(4)),
            negative_eigenvalues: *self.negative_eigenvalues.get_or_insert(false),
            output_gate: *self.output_gate.get_or_insert(OutputGate::Silu),
            lower_bound: self.lower_bound,
            unbiased_gate: self.gate_bias == Some(false),
            ..DeltaRuleSpec::gdn([key_heads, value_heads], [key_dim, value_dim])
        }
    }

    pub(super) fn kda(&mut self, width: usize) -> DeltaRuleSpec {
        self.output_gate.get_or_insert(OutputGate::Sigmoid);
        // Behind a sigmoid, a rate of up to 16 would start most gates saturated.
        let init_decay_rate = if self.lower_bound.is_some() { [1.0, 1.0] } else { [1.0, 16.0] };
        DeltaRuleSpec { init_decay_rate, ..self.gdn(width) }
    }
}

impl Mamba2Sizes {
    pub(super) fn spec(&mut self, width: usize) -> Mamba2Spec {
        let head_dim = *self.head_dim.get_or_insert(DEFAULT_HEAD_DIM);
        Mamba2Spec {
            heads: *self.heads.get_or_insert(heads_to_cover(2 * width, head_dim)),
            head_dim,
            state_size: *self.state_size.get_or_insert(64),
            groups: *self.groups.get_or_insert(1),
            conv_size: *self.conv_size.get_or_insert(4),
            conv_bias: true,
            bias: false,
            min_time_step: 0.0,
            max_time_step: None,
            whole_norm: false,
        }
    }
}

impl AttentionSizes {
    /// The model's attention layer with this `index`, which counts no other layers.
    pub(super) fn spec(&mut self, index: usize, width: usize, learned_positions: bool) -> AttentionSpec {
        let shared_out = self.heads.and_then(|heads| width.checked_div(heads));
        let head_dim = *self.head_dim.get_or_insert(shared_out.unwrap_or(DEFAULT_HEAD_DIM));
        let heads = *self.heads.get_or_insert(heads_to_cover(width, head_dim));
        let rope_dim = *self.rope_dim.get_or_insert(if learned_positions { 0 } else { head_dim - head_dim % 2 });
        let bias = *self.bias.get_or_insert(false);
        let interleaved = *self.rope_interleaved.get_or_insert(false);
        let theta = entry(&self.rope_thetas, index).unwrap_or(DEFAULT_THETA);
        let scaling = entry(&self.rope_scalings, index).unwrap_or(RopeScaling::None);
        AttentionSpec {
            heads,
            kv_heads: *self.kv_heads.get_or_insert(heads),
            head_dim,
            scale: self.scale,
            window: entry(&self.windows, index).map_or(self.window, nonzero),
            input_bias: bias,
            output_bias: self.output_bias.unwrap_or(bias),
            qk_norm: *self.qk_norm.get_or_insert_default(),
            output_gate: *self.output_gate.get_or_insert(false),
            rope: nonzero(rope_dim).filter(|_| theta != 0.0).map(|dim| RopeSpec { dim, theta, interleaved, scaling }),
        }
    }

    /// The faults of the lists, which the specs of this number of attention `layers` cannot show.
    pub(super) fn faults(&self, layers: usize) -> Vec<Fault> {
        let lists = [
            ("windows", json!(self.windows), self.window.map(|_| "remove it or model.attention.window")),
            ("rope_thetas", json!(self.rope_thetas), self.without_rope()),
            ("rope_scalings", json!(self.rope_scalings), self.without_rope()),
        ];
        let faults = lists.into_iter().filter_map(|(key, list, conflict)| {
            let fits = (1..=layers).contains(&list.as_array()?.len());
            let misfit =
                (!fits).then(|| format!("give at least one entry, and no more than the {layers} attention layers"));
            Some(Fault::new(format!("model.attention.{key}"), list, conflict.map(String::from).or(misfit)?))
        });
        faults.collect()
    }

    /// Puts a fault of RoPE under the key of the list that its value came from.
    pub(super) fn respell(&self, fault: Fault) -> Fault {
        let list = match fault.key.as_str() {
            "model.rope_theta" if self.rope_thetas.is_some() => "rope_thetas",
            "model.rope_scaling" if self.rope_scalings.is_some() => "rope_scalings",
            _ => return fault,
        };
        Fault { key: format!("model.attention.{list}[]"), ..fault }
    }

    fn without_rope(&self) -> Option<&'static str> {
        (self.rope_dim == Some(0)).then_some("model.attention.rope_dim is 0; set that, or remove this key")
    }
}

impl ConvSizes {
    pub(super) fn spec(&mut self) -> ConvSpec {
        ConvSpec { size: *self.size.get_or_insert(3), bias: *self.bias.get_or_insert(false) }
    }
}

impl MlaSizes {
    pub(super) fn spec(&mut self, width: usize) -> MlaSpec {
        let value_dim = *self.value_dim.get_or_insert(DEFAULT_HEAD_DIM);
        let interleaved = *self.rope_interleaved.get_or_insert(false);
        MlaSpec {
            heads: *self.heads.get_or_insert(heads_to_cover(width, value_dim)),
            q_rank: nonzero(*self.q_rank.get_or_insert(0)),
            kv_rank: *self.kv_rank.get_or_insert(64),
            plain_dim: *self.plain_dim.get_or_insert(32),
            value_dim,
            rope: RopeSpec { interleaved, ..RopeSpec::new(*self.rope_dim.get_or_insert(32)) },
            unrotated: self.rotate == Some(false),
            bias: false,
            norm_eps: self.norm_eps,
            yarn_strength: 0.0,
        }
    }
}

/// The entry at `index` of a list that is repeated.
fn entry<T: Copy>(list: &Option<Vec<T>>, index: usize) -> Option<T> {
    list.iter().flatten().cycle().nth(index).copied()
}

fn heads_to_cover(width: usize, head_dim: usize) -> usize {
    width.div_ceil(head_dim.max(1)).min(MAX_HEADS)
}

fn nonzero(size: usize) -> Option<usize> {
    (size > 0).then_some(size)
}
