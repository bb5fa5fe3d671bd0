//! Parameters: how they are declared, grouped, laid out in flat buffers and initialized. Nothing here holds memory.
//!
//! A *unit* is the embedding, one layer, or the final norm with the head: what FSDP gathers at once, and the smallest
//! thing that a pipeline stage can hold.

mod declare;
mod dim;
mod groups;
mod init;
mod layout;
mod parameter;
mod region;
mod tracked;

pub(crate) use declare::{Declare, Parts};
pub(crate) use dim::Dim;
pub(crate) use groups::Training;
pub use groups::{ParamGroup, ParamGroups};
pub(crate) use init::Init;
pub(crate) use layout::{ALIGNMENT, BufferKey, BufferLayout, Kind, ParamId, ParamLayout};
pub(crate) use parameter::Parameter;
pub use region::{Region, State};
pub(crate) use tracked::{AmaxDecl, AmaxId, RouterDecl, RouterId};
