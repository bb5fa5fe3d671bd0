//! Setting a job up: opening its model, data and starting weights, and checking them against its parallel layout.
//!
//! Nothing here writes to `output.dir`, so a refusal has changed nothing.

mod base;
pub(crate) mod consistency;
mod groups;
mod inputs;
mod layout;
mod objective;
pub mod origin;
mod placement;
mod session;
mod tuning;
mod weights;
mod workload;

pub(crate) use self::base::checksum_of;
pub use self::base::open_base;
pub use self::groups::param_groups;
pub(crate) use self::groups::unused_groups;
pub(crate) use self::inputs::Attachments;
pub use self::inputs::{Inputs, adapt_spec};
pub use self::layout::{LayoutConstraints, divisors};
pub use self::objective::open_objective;
pub use self::session::Session;
pub use self::weights::Weights;
pub(crate) use self::weights::was_trained_by;
pub use self::workload::Workload;
