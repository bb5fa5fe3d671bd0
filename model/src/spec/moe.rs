//! The spec of a mixture of experts.

use serde::{Deserialize, Serialize};

/// A weighted sum of the `top_k` SwiGLU experts that a router chooses for each token.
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
