//! The kinds of parallelism that communicate inside a layer.
//!
//! | Kind | Shards | Where |
//! | --- | --- | --- |
//! | tensor, with sequence parallelism | heads and channels inside a sublayer, tokens between sublayers | `tensor`, `token_chunks` |
//! | context | the tokens of each sequence | `context` |
//! | expert | the experts of an MoE layer | `expert` |
//!
//! Data parallelism (ZeRO, FSDP) is in [`crate::zero`]. Pipeline parallelism is in the runtime crate.

mod context;
mod expert;
mod head_selection;
mod row_collectives;
mod tensor;
mod token_chunks;

pub(crate) use self::context::{BlockwiseAttention, Direction, RingAttention, TokenPlacement, ZigzagLayout};
pub(crate) use self::expert::{RoundTrip, Sum};
pub(crate) use self::row_collectives::{PendingRows, all_gather_rows, reduce_scatter_rows};
pub(crate) use self::tensor::{SequenceParallel, SharedHeads};
pub(crate) use self::token_chunks::TokenLayout;
