//! Training in primus-rt, from a config to checkpoints and metrics.
//!
//! | Module | Holds |
//! | --- | --- |
//! | [`mod@train`] | The step, the run loop, evaluation, the learning-rate schedule and the choice of micro-batch |
//! | [`output`] | The files of `output.dir`: metrics, status, traces and dumps |
//! | [`setup`] | A job's model, data, starting weights and parallel layout, opened and checked |
//! | [`checkpoint`] | The checkpoint format: writing, checking, reading and pruning |
//! | [`config`] | `run.toml` |
//! | [`pipeline`] | Pipeline schedules, and the executor that runs them |
//!
//! Each module imports only those below it.
//!
//! Every rank of a job calls [`train()`] or [`evaluate`] with the same [`Config`], and with its own device and its view
//! of the mesh. A rank that fails returns at once: whoever started the ranks must end the others.
//!
//! This crate is a part of `primus-rt`. Only what that crate re-exports is kept stable between releases.

pub mod checkpoint;
pub mod config;
mod consensus;
mod error;
mod event;
pub mod files;
pub mod host;
pub mod output;
pub mod pipeline;
pub mod setup;
pub mod train;

pub use config::{Config, DeviceChoice, Registry};
pub use consensus::Consensus;
pub use error::{Error, OnFile, Result};
pub use event::{Evaluation, Event, Observer, SourceEvaluation, Start, StepMetrics};
pub use pipeline::{Action, Pipeline, Schedule, Work};
pub use train::{Outcome, TrainOptions, evaluate, train};
