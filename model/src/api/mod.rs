//! What `primus-rt` exports for programs that bring their own sublayers and context exchanges.
//!
//! Every public item here, but for those of [`bridge`], is a promise to all later releases. So each type wraps the
//! one that the crates use among themselves, and shows only what is meant. Nothing else in this crate imports
//! this module: it adapts a user's types to the traits that the built-in sublayers and exchange implement.

mod attention;
pub mod bridge;
mod custom_sublayer;
mod declare;
mod error;
mod mesh;
mod options;
mod tape;
mod tensor;
mod tokens;

pub use self::attention::{Attended, Attention, Block, ContextExchange};
pub use self::declare::{Declare, Init, Linear, Norm, Parameter, Width};
pub use self::error::{Error, Result};
pub use self::mesh::{Group, Mesh, Pending};
pub use self::options::Options;
pub use self::tape::{Activation, Backward, Sublayer, Tape, Var};
pub use self::tensor::{DType, Device, Tensor};
pub use self::tokens::Tokens;
