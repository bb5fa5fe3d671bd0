//! Context parallelism (CP): each rank holds a share of the tokens of every sequence.
//!
//! `zigzag` says which tokens. Attention reaches the other ranks' tokens through `ulysses` and `ring`. Recurrent
//! layers and convolutions need only `state_passing`, whose messages do not grow with the sequence length.

mod blockwise;
mod placement;
mod ring;
mod state_passing;
mod state_tree;
mod ulysses;
mod zigzag;

pub(crate) use self::blockwise::BlockwiseAttention;
pub(crate) use self::placement::TokenPlacement;
pub(crate) use self::ring::RingAttention;
pub(crate) use self::state_passing::Direction;
pub(crate) use self::zigzag::ZigzagLayout;
