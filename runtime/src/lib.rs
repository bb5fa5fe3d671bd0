//! The config, trainer, checkpoints and metrics of primus-rt.
//!
//! Every rank of a job calls [`train`], [`evaluate`] or [`bench_step`] with the same [`Config`], and with its own device
//! and its view of the mesh. A rank that fails returns at once: whoever started the ranks must end the others.

mod bench;
mod checkpoint;
mod clock;
mod config;
mod error;
mod evaluation;
mod event;
mod export;
mod fetch;
mod files;
mod gather;
mod generate;
mod host;
mod inputs;
mod layout;
mod learning_rate;
mod memory;
mod origin;
mod output;
mod plan;
mod plots;
mod registry;
mod run;
mod schedule;
mod session;
mod shared_data;
mod step_stats;
mod tensor_file;
mod together;
mod trainer;
mod translate;
mod verify;
mod weights;
mod workload;

pub use bench::{STEP_CASES, StepBench, bench_step, kernels_as_json};
pub use config::{Config, DeviceChoice, layout_of};
pub use error::{Error, Result};
pub use evaluation::evaluate;
pub use event::{Evaluation, Event, Observer, Start, StepMetrics};
pub use export::{ExportOptions, ExportType, Exported, export};
pub use fetch::{Fetched, fetch};
pub use generate::{GenerateOptions, Sample, generate};
pub use plan::{MemoryParts, Node, ParallelKeys, PlanOptions, PlanRow, Planned, plan};
pub use plots::write_report;
pub use registry::Registry;
pub use run::{Outcome, TrainOptions, train};
pub use schedule::{Action, Pipeline, Schedule, Work};
pub use translate::{Translation, translate};
pub use verify::{Comparison, Verdict, Verification, verify};
