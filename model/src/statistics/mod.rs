//! State that training measures rather than learns: FP8 amax histories and the experts' loads.

mod amax_history;
mod expert_load;

pub(crate) use amax_history::DelayedScaling;
pub use amax_history::Statistics;
pub use expert_load::ExpertLoad;
pub(crate) use expert_load::ExpertLoads;
