//! The activation functions of MLPs and experts.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum MlpActivation {
    #[default]
    Silu,
    /// GELU in its tanh form.
    GeluTanh,
    /// The exact GELU.
    Gelu,
    Relu,
    ReluSquared,
}
