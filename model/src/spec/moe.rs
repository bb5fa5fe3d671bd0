//! Mixtures of experts: their spec, and the keys of `[model.moe]`.

use serde::{Deserialize, Serialize};

use super::{MlpSpec, ModelSpec};
use crate::error::Fault;

/// The Switch Transformer's coefficient of the balancing loss, for softmax routers.
const USUAL_AUX_LOSS: f64 = 0.01;
/// DeepSeek-V3's rate of loss-free balancing, for sigmoid routers.
const USUAL_BIAS_UPDATE: f64 = 0.001;

/// A weighted sum of the `top_k` SwiGLU experts that a router chooses for each token.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct MoeSpec {
    pub experts: usize,
    pub top_k: usize,
    /// The inner width of one.
    pub size: usize,
    pub router: RouterKind,
    /// The experts are so many consecutive groups, and a token chooses within its `top_groups` best.
    pub groups: usize,
    pub top_groups: usize,
    /// Whether a token's weights add up to one, before they are multiplied by `scale`.
    pub normalize: bool,
    pub scale: f64,
    pub shared: Option<SharedSpec>,
}

/// An expert that takes every token.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SharedSpec {
    pub size: usize,
    /// Whether its output is multiplied by the sigmoid of a projection.
    pub gated: bool,
}

/// How a router scores the experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum RouterKind {
    /// By a softmax over all of them.
    Softmax,
    /// Each by a sigmoid. A bias moves the choice, but not the weights.
    Sigmoid,
}

/// The options of the blocks that have experts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MoeSizes {
    /// How many routed experts a block has. Default: 8.
    pub experts: Option<usize>,
    /// How many of them take each token. Default: 2.
    pub top_k: Option<usize>,
    /// The inner width of one. Default: `mlp_size` if that is set, or else `hidden_size`.
    pub size: Option<usize>,
    /// How they are scored. Default: `softmax`.
    pub router: Option<RouterKind>,
    /// How many groups they form, under a sigmoid router. Default: 1.
    pub groups: Option<usize>,
    /// How many groups a token may choose from. Default: all.
    pub top_groups: Option<usize>,
    /// Whether a token's weights are divided by their sum. Default: true, unless `top_k` is 1.
    pub normalize: Option<bool>,
    /// What they are then multiplied by. Default: 1.
    pub scale: Option<f64>,
    /// The inner width of an expert that takes every token. Default: 0, for none.
    pub shared_size: Option<usize>,
    /// Whether that expert has a sigmoid gate. Default: false.
    pub shared_gate: Option<bool>,
    /// How many blocks at the start have a plain SwiGLU instead. Default: 0.
    pub dense_layers: Option<usize>,
    /// Of each so many blocks, only the last has experts. Default: 1.
    pub every: Option<usize>,
}

impl MoeSizes {
    /// That of block `layer`, if it has experts.
    pub(super) fn spec(&mut self, layer: usize, default_size: usize) -> Option<MoeSpec> {
        let (top_k, groups) = (*self.top_k.get_or_insert(2), *self.groups.get_or_insert(1));
        let shared =
            SharedSpec { size: *self.shared_size.get_or_insert(0), gated: *self.shared_gate.get_or_insert(false) };
        let spec = MoeSpec {
            experts: *self.experts.get_or_insert(8),
            top_k,
            size: *self.size.get_or_insert(default_size),
            router: *self.router.get_or_insert(RouterKind::Softmax),
            groups,
            top_groups: *self.top_groups.get_or_insert(groups),
            // One weight over itself is a constant, from which the router would learn nothing.
            normalize: *self.normalize.get_or_insert(top_k > 1),
            scale: *self.scale.get_or_insert(1.0),
            shared: (shared.size > 0).then_some(shared),
        };
        let (dense_layers, every) = (*self.dense_layers.get_or_insert(0), *self.every.get_or_insert(1));
        (layer >= dense_layers && (layer + 1).is_multiple_of(every)).then_some(spec)
    }

    /// The faults that `spec`, which came from these sizes, cannot show.
    pub(super) fn faults(&self, spec: &ModelSpec) -> Vec<Fault> {
        let mut faults = Vec::new();
        if !spec.has_experts() {
            let (layers, dense_layers) = (spec.layers(), self.dense_layers.unwrap_or(0));
            let (key, value) = if dense_layers >= layers {
                ("dense_layers", dense_layers)
            } else {
                ("every", self.every.unwrap_or(1))
            };
            let problem = format!("it leaves none of the {layers} layers with experts; use a smaller number above 0");
            faults.push(Fault::new(format!("model.moe.{key}"), value, problem));
        }
        if self.shared_gate == Some(true) && self.shared_size == Some(0) {
            faults.push(Fault::new("model.moe.shared_gate", true, "set model.moe.shared_size, or remove this key"));
        }
        faults
    }
}

impl ModelSpec {
    /// Whether any block is a mixture of experts.
    pub fn has_experts(&self) -> bool {
        self.moes().next().is_some()
    }

    /// Whether any router has a bias, which loss-free balancing can move.
    pub fn has_router_bias(&self) -> bool {
        self.moes().any(|moe| moe.router == RouterKind::Sigmoid)
    }

    /// The coefficient of the balancing loss that the model came with.
    pub fn aux_loss(&self) -> f64 {
        self.aux_loss
    }

    /// The rate of loss-free balancing that the model came with.
    pub fn bias_update(&self) -> f64 {
        self.bias_update
    }

    /// This model with its routers' usual balancing where it has none. From random weights, experts starve without.
    pub fn with_usual_balancing(mut self) -> Self {
        if self.has_router_bias() {
            self.bias_update = USUAL_BIAS_UPDATE;
        } else if self.has_experts() && self.aux_loss == 0.0 {
            self.aux_loss = USUAL_AUX_LOSS;
        }
        self
    }

    /// Takes the balancing that the `saved` model came with, so that a resumed run keeps the defaults it began with.
    pub fn keep_balancing_of(&mut self, saved: &Self) {
        self.aux_loss = saved.aux_loss;
        self.bias_update = saved.bias_update;
    }

    pub(crate) fn moes(&self) -> impl Iterator<Item = &MoeSpec> {
        self.blocks.iter().filter_map(|block| if let Some(MlpSpec::Moe(moe)) = &block.mlp { Some(moe) } else { None })
    }
}
