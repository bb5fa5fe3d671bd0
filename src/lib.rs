//! A library for experiments in parallelism, and for training from a program.
//!
//! A [`Program`] is the `primus-rt` command line with parts of one's own, which a `run.toml` chooses by name:
//!
//! | Trait | Key | Decides |
//! | --- | --- | --- |
//! | [`Schedule`] | `parallel.schedule` | which rank holds each chunk of the model, and the order of its work |
//! | [`ContextExchange`] | `parallel.context_exchange` | how attention's queries meet the keys of other ranks |
//! | [`Sublayer`] | `model.pattern`, `model.mlp` | what a layer computes, and how its parameters are cut |
//!
//! ```no_run
//! use primus_rt::{Action, Pipeline, Program, Result, Schedule, Work};
//!
//! /// All forwards, and then all backwards.
//! struct GPipe;
//!
//! impl Schedule for GPipe {
//!     fn actions(&self, pipeline: &Pipeline, micro_batches: usize) -> Result<Vec<Action>> {
//!         let chunks = 0..self.placement(pipeline).len();
//!         let pass = |work, chunk| (0..micro_batches).map(move |micro| Action::new(work, chunk, micro));
//!         let forwards = chunks.clone().flat_map(|chunk| pass(Work::Forward, chunk));
//!         Ok(forwards.chain(chunks.rev().flat_map(|chunk| pass(Work::Backward, chunk))).collect())
//!     }
//! }
//!
//! fn main() -> std::process::ExitCode {
//!     Program::new().schedule("gpipe", GPipe).main()
//! }
//! ```
//!
//! [`run_ranks`] gives a [`Mesh`] and its collectives without any model, and [`train`] runs a [`Config`] on one rank.

mod one_rank;
mod program;

pub use primus_rt_collectives::{Axis, Layout, Reduce};
pub use primus_rt_model::api::{
    Activation, Attended, Attention, Backward, Block, ContextExchange, DType, Declare, Device, Error, Group, Init,
    Linear, Mesh, Norm, Options, Parameter, Pending, Result, Sublayer, Tape, Tensor, Tokens, Var, Width,
};
pub use primus_rt_runtime::{
    Action, DeviceChoice, Evaluation, Event, Outcome, Pipeline, Schedule, SourceEvaluation, Start, StepMetrics,
    TrainOptions, Work,
};

pub use self::one_rank::{Config, evaluate, train};
pub use self::program::{Program, run_ranks};
