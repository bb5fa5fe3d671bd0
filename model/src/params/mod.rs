//! Parameters: how they are declared, laid out in flat buffers and initialized. Nothing here holds memory.

mod declare;
mod dim;
mod init;
mod layout;
mod parameter;
mod region;
mod tracked;

pub(crate) use declare::{Declare, Parts};
pub(crate) use dim::Dim;
pub(crate) use init::Init;
pub(crate) use layout::{ALIGNMENT, BufferLayout, Kind, ParamId, ParamLayout};
pub(crate) use parameter::Parameter;
pub use region::Region;
pub(crate) use tracked::{AmaxDecl, AmaxId, RouterDecl, RouterId};
