//! Parameters: how they are declared, laid out, sharded and updated.

mod buffer;
mod init;
mod layout;
mod parameter;
mod region;
mod shards;

use buffer::Buffer;
pub(crate) use init::Init;
use layout::{ALIGNMENT, BufferLayout};
pub(crate) use layout::{Declare, Kind, Layout, ParamId, Parts};
pub(crate) use parameter::{Axis, Parameter};
pub use region::Region;
pub use shards::{Purpose, Shards, State};
