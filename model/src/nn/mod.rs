//! The ops that sublayers are made of. Each is a method of the tape, which runs its forward and records its backward.
//!
//! An op computes no gradient for a frozen parameter, and saves nothing that only this gradient would need.

mod activation;
mod arriving;
mod attention;
mod context_exchange;
mod conv;
mod decay;
mod decode_cache;
mod delta_rule;
mod embedding;
mod experts;
mod head;
mod linear;
mod linear_input;
mod local_experts;
mod loss;
mod matmul;
mod mlp;
mod norm;
mod operands;
mod output_chunks;
mod output_gradient;
mod overlay;
mod remote_experts;
mod rope;
mod routed_rows;
mod router;
mod router_tokens;
mod scale;
mod target_rows;
mod token_info;
mod weight;
mod wide_norm;

pub(crate) use self::context_exchange::UlyssesRing;
pub(crate) use self::conv::Conv;
pub(crate) use self::decay::Decay;
pub(crate) use self::decode_cache::DecodeCache;
pub(crate) use self::embedding::Embedding;
pub(crate) use self::head::Head;
pub(crate) use self::linear::Linear;
pub(crate) use self::linear_input::LinearInput;
pub(crate) use self::loss::Targets;
pub(crate) use self::mlp::Mlp;
pub(crate) use self::norm::Norm;
pub(crate) use self::rope::Rope;
#[cfg(test)]
pub(crate) use self::routed_rows::F32_WEIGHS_OUTPUTS;
pub(crate) use self::router::Router;
pub(crate) use self::router_tokens::RouterTokens;
pub(crate) use self::token_info::{ContextExchange, SequenceMode, TokenInfo};
pub(crate) use self::wide_norm::WideNorm;
