//! The kinds of parallelism that communicate inside a layer.
//!
//! | Kind | Shards | Where |
//! | --- | --- | --- |
//! | tensor, with sequence parallelism | heads and channels inside a sublayer, tokens between sublayers | `tensor` |
//! | context | the tokens of each sequence | `context` |
//! | expert | the experts of an MoE layer | `expert` |
//!
//! Data parallelism (ZeRO, FSDP) is in [`crate::zero`]. Pipeline parallelism is in the runtime crate.

mod context;
mod expert;
mod head_selection;
mod row_collectives;
mod tensor;

pub(crate) use self::context::{BlockwiseAttention, Direction, RingAttention, TokenPlacement, ZigzagLayout};
pub(crate) use self::expert::{RoundTrip, Sum};
pub(crate) use self::row_collectives::{all_gather_rows, reduce_scatter_rows};
pub(crate) use self::tensor::{SequenceParallel, SharedHeads};
