//! The fused ops. Each folder holds one op's contract and checks, CPU code, GPU code and tests.
//!
//! All of them follow these rules:
//! - *Activations* are `[tokens, channels]`, in f32 (on the CPU only) or bf16, and may be column views. Widths are
//!   stored [`padded`](crate::padded) with zeros, head by head, and ops keep those zeros and their gradients zero.
//! - Matrices have the activations' dtype. Other parameters, and every parameter's gradient, are dense f32.
//! - A forward allocates its result. A backward overwrites the inputs' gradients and adds to the parameters'.
//! - The same arguments give the same bits.

mod activate;
mod attention;
mod beta;
mod conv;
mod copy;
pub(crate) mod cross_entropy;
mod decay;
mod delta_rule;
mod distance;
mod embedding;
pub(crate) mod groups;
mod join_heads;
mod kl_divergence;
mod low_rank;
mod norm;
mod permute;
mod reduce;
mod rope;
mod route;
mod scale_rows;
mod sequences;
mod time_step;
mod transfer;

pub use activate::{Activate, Activation, MlpActivation};
pub use attention::{Attended, Attention, AttentionInputs, Span};
pub use beta::Beta;
pub use conv::{CausalConv, ConvGrads, MAX_CONV_WIDTH};
pub use copy::{add, add_bias, copy, sum};
pub use cross_entropy::CrossEntropy;
pub use decay::{Decay, DecayGrads};
pub use delta_rule::{DeltaInputs, DeltaPrepared, DeltaRule, DeltaSaved, MAX_HEAD_DIM, MAX_VALUE_DIM, Recurrence};
pub use distance::distance;
pub use embedding::{embed, embed_backward};
pub(crate) use groups::GROUPS_HEADER;
pub use groups::Groups;
pub use join_heads::JoinHeads;
pub use kl_divergence::KlDivergence;
pub(crate) use kl_divergence::KlInputs;
pub use low_rank::{LowRank, UpGrad};
pub use norm::{Gate, MAX_NORM_WIDTH, Norm, NormGrads, SplitNorm};
pub use permute::{Destinations, Permutation};
pub use reduce::add_column_sums;
pub(crate) use reduce::add_column_sums_to_each;
pub(crate) use rope::ROPE_HEADER;
pub use rope::Rope;
pub use route::{Balance, Load, MAX_EXPERTS, MAX_TOP_K, Router, Routes, Scoring, update_expert_bias};
pub(crate) use scale_rows::scale_rows_in_place;
pub use scale_rows::{scale_rows, scale_rows_backward};
pub use sequences::Sequences;
pub use time_step::TimeStep;
pub use transfer::{COLLECTIVE_CLUSTER, COLLECTIVE_SMS, Transfer};
