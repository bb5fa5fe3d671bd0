//! Parameters: how they are declared, grouped, laid out in flat buffers and initialized. Nothing here holds memory.
//!
//! A *unit* is the embedding, one layer, or the final norm with the head: what FSDP gathers at once, and the smallest
//! thing that a pipeline stage can hold.

mod adapters;
mod declare;
mod dim;
mod groups;
mod init;
mod layout;
mod parameter;
mod region;
mod tracked;

pub use adapters::Adapters;
pub(crate) use adapters::{DOWN, EMBEDDING, HEAD, UP, WEIGHT};
pub(crate) use declare::{AdapterIds, Declare, Parts};
pub(crate) use dim::Dim;
pub(crate) use groups::Training;
pub use groups::{ParamGroup, ParamGroups};
pub(crate) use init::Init;
pub use init::RandomWeights;
pub(crate) use layout::{ALIGNMENT, BufferKey, BufferLayout, Kind, ParamId, ParamLayout};
pub(crate) use parameter::Parameter;
pub use region::{Region, State};
pub(crate) use tracked::{AmaxDecl, AmaxId, RouterDecl, RouterId};
