//! The ops that sublayers are made of. Each runs its forward on the tape and records its backward.

mod attention;
mod embedding;
mod experts;
mod grouped_linear;
mod linear;
mod loss;
mod matmul;
mod norm;
mod recurrent;
mod router;
mod token_info;
mod weight;
mod wide_norm;

pub(crate) use self::attention::Rope;
pub(crate) use self::embedding::Embedding;
pub(crate) use self::experts::Experts;
pub(crate) use self::grouped_linear::GroupedLinear;
pub(crate) use self::linear::Linear;
pub(crate) use self::loss::{Head, Targets};
pub(crate) use self::norm::Norm;
pub(crate) use self::recurrent::{Conv, Decay};
pub(crate) use self::router::{Router, RouterTokens};
pub(crate) use self::token_info::{Cache, Context, SequenceMode};
pub(crate) use self::wide_norm::WideNorm;
