//! The keys of `[model.moe]`.

use serde::{Deserialize, Serialize};

use super::activation::MlpActivation;
use super::mlp_kind::MlpKind;
use super::model::ModelSpec;
use super::moe::{MoeSpec, RouterKind, SharedSpec};
use crate::error::Fault;

/// The options of the layers that have experts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MoeSizes {
    /// How many routed experts a layer has. Default: 8.
    pub experts: Option<usize>,
    /// The number of experts that each token is routed to. Default: 2.
    pub top_k: Option<usize>,
    /// The inner width of an expert. Default: `mlp_size` if that is set, or else `hidden_size`.
    pub size: Option<usize>,
    /// The kind of dense MLP that each expert is. Default: the model's `mlp` if that is one, or else `swiglu`.
    pub mlp: Option<MlpKind>,
    /// The width of a latent that the routed experts work in. Default: there is none.
    pub latent_size: Option<usize>,
    /// How the router scores the experts. Default: `softmax`.
    pub router: Option<RouterKind>,
    /// How many groups the experts form, under a sigmoid router. Default: 1.
    pub groups: Option<usize>,
    /// How many groups a token may choose from. Default: all.
    pub top_groups: Option<usize>,
    /// Whether a token's weights are divided by their sum. Default: true, unless `top_k` is 1.
    pub normalize: Option<bool>,
    /// The factor on a token's weights, after any normalization. Default: 1.
    pub scale: Option<f64>,
    /// The inner width of the shared expert. Default: 0, for none.
    pub shared_size: Option<usize>,
    /// Whether the shared expert has a sigmoid gate. Default: false.
    pub shared_gate: Option<bool>,
    /// How many leading layers have a dense MLP, of the experts' kind, in their place. Default: 0.
    pub dense_layers: Option<usize>,
    /// Only every n-th layer has experts, counting from the first layer. Default: 1.
    pub every: Option<usize>,
}

impl MoeSizes {
    /// The experts of `layer`, if it has any. They have this `activation`, and are `gated` or not.
    pub(super) fn spec(
        &mut self,
        layer: usize,
        default_size: usize,
        (activation, gated): (MlpActivation, bool),
    ) -> Option<MoeSpec> {
        let top_k = *self.top_k.get_or_insert(2);
        let groups = *self.groups.get_or_insert(1);
        let shared =
            SharedSpec { size: *self.shared_size.get_or_insert(0), gated: *self.shared_gate.get_or_insert(false) };
        let spec = MoeSpec {
            experts: *self.experts.get_or_insert(8),
            top_k,
            size: *self.size.get_or_insert(default_size),
            router: *self.router.get_or_insert(RouterKind::Softmax),
            groups,
            top_groups: *self.top_groups.get_or_insert(groups),
            // A single normalized weight is always 1, from which the router would learn nothing.
            normalize: *self.normalize.get_or_insert(top_k > 1),
            scale: *self.scale.get_or_insert(1.0),
            shared: (shared.size > 0).then_some(shared),
            activation,
            gated,
            latent: self.latent_size,
            bias: false,
        };
        let dense_layers = *self.dense_layers.get_or_insert(0);
        let every = *self.every.get_or_insert(1);
        (layer >= dense_layers && (layer + 1).is_multiple_of(every)).then_some(spec)
    }

    /// The faults that `spec`, which came from these sizes, cannot show.
    pub(super) fn faults(&self, spec: &ModelSpec) -> Vec<Fault> {
        let mut faults = Vec::new();
        if !spec.has_experts() {
            let layers = spec.layers();
            let dense_layers = self.dense_layers.unwrap_or(0);
            let (key, value) = if dense_layers >= layers {
                ("dense_layers", dense_layers)
            } else {
                ("every", self.every.unwrap_or(1))
            };
            let problem = format!("it leaves none of the {layers} layers with experts; use a smaller number above 0");
            faults.push(Fault::new(format!("model.moe.{key}"), value, problem));
        }
        if let Some(kind) = self.mlp.as_ref().filter(|kind| kind.dense().is_none()) {
            let problem = "use \"swiglu\", \"geglu\", \"gelu\" or \"relu2\"";
            faults.push(Fault::new("model.moe.mlp", serde_json::json!(kind), problem));
        }
        if self.shared_gate == Some(true) && self.shared_size == Some(0) {
            faults.push(Fault::new("model.moe.shared_gate", true, "set model.moe.shared_size, or remove this key"));
        }
        faults
    }
}
