//! Checks and benchmarks that users run on their own hardware: `doctor`'s self-check and `bench`'s kernel cases.

pub mod bench;
pub(crate) mod cases;
pub(crate) mod head;
mod native_mxfp8;
pub(crate) mod random;
pub(crate) mod self_check;
