//! Parameters: how they are declared, laid out, sharded and updated.

mod amax;
mod axis;
mod buffer;
mod copies;
mod gradients;
mod init;
mod layout;
mod loads;
mod packed;
mod parameter;
mod region;
mod shards;
mod stored;
mod weights;

pub(crate) use amax::AmaxId;
pub use amax::Statistics;
pub(crate) use axis::Axis;
use buffer::Buffer;
pub(crate) use init::Init;
use layout::{ALIGNMENT, BufferLayout};
pub(crate) use layout::{Declare, Kind, Layout, ParamId, Parts};
pub use loads::ExpertLoad;
pub(crate) use loads::{Loads, TallyId};
pub(crate) use packed::Reading;
pub(crate) use parameter::Parameter;
pub use region::Region;
pub use shards::{ShardedParams, State, StepEnd};
pub use stored::Stored;
