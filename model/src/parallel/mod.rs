//! Tensor, context and expert parallelism.

mod context;
mod expert;
mod tensor;

pub(crate) use self::context::{Ring, SharedHeads, Toward};
pub(crate) use self::expert::Dispatch;
pub(crate) use self::tensor::{SequenceParallel, dense_as, dense_copy};
