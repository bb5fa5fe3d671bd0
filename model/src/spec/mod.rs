//! A model as data.
//!
//! Checkpoints and `primus_rt` exports store these types. A new field gets a default that keeps the meaning of older
//! files, and any other change needs a new format with its migration in `migration.rs`. Unknown fields are refused: an
//! old release must not run a newer model as something else.

mod activation;
mod balancing;
mod convert;
mod custom;
mod divisibility;
mod layer;
mod limits;
mod migration;
mod mixer_sizes;
mod mixers;
mod mlp;
mod mlp_kind;
mod model;
mod moe;
mod moe_sizes;
mod overrides;
mod rope;
mod sizes;
mod smaller;
mod stored;
mod stream;
mod teacher;
#[cfg(test)]
mod tests;

pub(crate) use activation::MlpActivation;
pub use custom::{CustomSpec, SublayerCode};
pub use layer::NormPosition;
pub(crate) use layer::{LayerSpec, OpSpec, SublayerSpec};
pub(crate) use limits::MAX_LAYERS;
pub use mixer_sizes::{AttentionSizes, ConvSizes, DeltaRuleSizes, Mamba2Sizes, MlaSizes};
pub(crate) use mixers::{AttentionSpec, ConvSpec, DeltaRuleSpec, Mamba2Spec, MixerSpec, MlaSpec};
pub use mixers::{OutputGate, QkNorm};
pub(crate) use mlp::{DenseSpec, MlpSpec};
pub use mlp_kind::MlpKind;
pub use model::{ModelSpec, NormKind};
pub use moe::RouterKind;
pub(crate) use moe::{MoeSpec, SharedSpec};
pub use moe_sizes::MoeSizes;
pub use overrides::Overrides;
pub use rope::RopeScaling;
pub(crate) use rope::{DEFAULT_THETA, RopeSpec, yarn_scale};
pub use sizes::{MixerKind, Sizes};
