//! Trains hybrids of Gated DeltaNet, Kimi Delta Attention, Mamba2 and attention from a program, as the `primus-rt`
//! binary does from a shell. A run here has one rank, on the device that its config asks for.
//!
//! ```no_run
//! use primus_rt::{Config, Event, TrainOptions};
//!
//! let config = Config::load("run.toml".as_ref(), &["train.steps=100".into()])?;
//! let outcome = primus_rt::train(&config, &TrainOptions::default(), |event| {
//!     if let Event::Step(metrics) = event {
//!         println!("step {}: loss {}", metrics.step, metrics.loss);
//!     }
//! })?;
//! println!("{outcome}; validation loss {}", primus_rt::evaluate(&config)?.valid_loss);
//! # Ok::<(), primus_rt::Error>(())
//! ```

use primus_rt_collectives::Mesh;
use primus_rt_launch::device_of;
pub use primus_rt_runtime::{
    Config, DeviceChoice, Error, Evaluation, Event, Outcome, Result, Start, StepMetrics, TrainOptions,
};

/// Trains as `config` says, from its newest checkpoint if it has one, and calls `observe` between steps.
pub fn train(config: &Config, options: &TrainOptions, mut observe: impl FnMut(Event<'_>)) -> Result<Outcome> {
    primus_rt_runtime::train(config, options, &device_of(config)?, &Mesh::single(), &mut observe)
}

/// The loss on the validation data, of the run's newest checkpoint or else of its starting weights.
pub fn evaluate(config: &Config) -> Result<Evaluation> {
    primus_rt_runtime::evaluate(config, &device_of(config)?, &Mesh::single(), &mut |_: Event<'_>| {})
}
