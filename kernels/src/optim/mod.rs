//! The kernels of an optimizer's step: the gradient's norm, and the updates that also round the new weights.

mod adamw;
mod muon;
mod squared_norm;
mod weight_copy;

pub use adamw::{AdamW, Moments};
pub use muon::{Muon, normalize_rows};
pub use squared_norm::squared_norm;
pub use weight_copy::WeightCopy;
