//! The commands of primus-rt other than training and evaluation, a module for each. Training calls none of them.
//!
//! They print nothing: `primus-rt-launch` parses their arguments and shows their results.
//!
//! This crate is a part of `primus-rt`. Only what that crate re-exports is kept stable between releases.

mod bench;
mod export;
mod fetch;
mod generate;
mod plan;
mod rehearse;
mod report;
mod translate;
mod verify;

pub use bench::{BenchBatch, STEP_CASES, StepBench, StepCase, kernels_as_json, model_case};
pub use export::{ConvertOptions, Converted, ExportOptions, ExportType, Exported, convert, export};
pub use fetch::{Fetched, fetch};
pub use generate::{GenerateOptions, Sample, generate};
pub use plan::{MemoryParts, Node, ParallelKeys, PlanOptions, PlanRow, Planned, plan};
pub use rehearse::{CollectiveTime, RehearsalProfile, RehearseOptions, Rehearsed, rehearse};
pub use report::write_report;
pub use translate::{Translation, translate};
pub use verify::{Comparison, Verdict, Verification, verify};
