//! The spec of a mixture of experts.

use serde::{Deserialize, Serialize};

use super::activation::MlpActivation;
use super::stored::{is_default, yes};

/// A weighted sum of the `top_k` experts that a router chooses for each token.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct MoeSpec {
    pub experts: usize,
    pub top_k: usize,
    /// The inner width of an expert.
    pub size: usize,
    pub router: RouterKind,
    /// The number of groups of consecutive experts. A token chooses within its `top_groups` best groups.
    pub groups: usize,
    pub top_groups: usize,
    /// Whether a token's weights add up to one, before they are multiplied by `scale`.
    pub normalize: bool,
    pub scale: f64,
    pub shared: Option<SharedSpec>,
    /// The activation of the routed and shared experts, and whether they are gated, as in a dense MLP.
    #[serde(default, skip_serializing_if = "is_default")]
    pub activation: MlpActivation,
    #[serde(default = "yes", skip_serializing_if = "Clone::clone")]
    pub gated: bool,
    /// The width of a latent that the routed experts take and return, between two projections of the layer.
    #[serde(default, skip_serializing_if = "is_default")]
    pub latent: Option<usize>,
    /// Whether the shared expert and the latent's projections have biases. Routed experts never do.
    #[serde(default, skip_serializing_if = "is_default")]
    pub bias: bool,
}

impl MoeSpec {
    /// SwiGLU experts under a softmax router whose weights add up to one, with no other option.
    pub const fn new(experts: usize, top_k: usize, size: usize) -> Self {
        Self {
            experts,
            top_k,
            size,
            router: RouterKind::Softmax,
            groups: 1,
            top_groups: 1,
            normalize: true,
            scale: 1.0,
            shared: None,
            activation: MlpActivation::Silu,
            gated: true,
            latent: None,
            bias: false,
        }
    }
}

/// A shared expert, which every token passes through.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SharedSpec {
    pub size: usize,
    /// Whether the shared expert's output is multiplied by the sigmoid of a projection.
    pub gated: bool,
}

/// How a router scores the experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum RouterKind {
    /// By a softmax over all experts.
    Softmax,
    /// Each expert by a sigmoid of its own. A bias moves the choice, but not the weights.
    Sigmoid,
}
