//! Training and evaluation as calls.

use std::path::Path;
use std::time::Duration;

use primus_rt_collectives::Mesh;
use primus_rt_launch::{check_first_run, device_of};
use primus_rt_runtime::{self as runtime, Registry};

use crate::{DeviceChoice, Error, Evaluation, Event, Options, Outcome, Program, Result, TrainOptions};

/// A run's settings. Loading checks all that can be checked without opening another file.
#[derive(Clone, Debug)]
pub struct Config(runtime::Config);

impl Config {
    /// Reads the file at `path`, and applies `overrides`, each the `KEY=VALUE` of a `--set`. The error lists every
    /// fault.
    ///
    /// It may name only what is built in. For more, use [`Program::config`].
    pub fn load(path: &Path, overrides: &[String]) -> Result<Self> {
        Program::new().config(path, overrides)
    }

    pub(crate) fn load_with(registry: &Registry, path: &Path, overrides: &[String]) -> Result<Self> {
        runtime::Config::load_with(registry, path, overrides).map(Self).map_err(public)
    }

    /// The `[custom]` table, which the runtime records and never reads.
    pub fn custom(&self) -> &Options {
        self.0.custom()
    }

    /// The kind of device to run on.
    pub fn device(&self) -> DeviceChoice {
        self.0.device()
    }

    /// How long a rank waits for the others.
    pub fn timeout(&self) -> Duration {
        self.0.timeout()
    }

    /// The folder that the run writes to.
    pub fn output_dir(&self) -> &Path {
        self.0.output_dir()
    }

    /// Refuses a number of ranks that this config cannot run on.
    pub fn check_ranks(&self, ranks: usize) -> Result<()> {
        self.0.check_ranks(ranks).map_err(public)
    }
}

/// Trains on one rank as `config` says, from its newest checkpoint if it has one, and calls `observe` between steps.
///
/// ```no_run
/// use primus_rt::{Config, Event, TrainOptions};
///
/// let config = Config::load("run.toml".as_ref(), &["train.steps=100".into()])?;
/// let outcome = primus_rt::train(&config, &TrainOptions::default(), |event| {
///     if let Event::Step(metrics) = event {
///         println!("step {}: loss {}", metrics.step, metrics.loss);
///     }
/// })?;
/// println!("{outcome}; validation loss {}", primus_rt::evaluate(&config)?.valid_loss);
/// # Ok::<(), primus_rt::Error>(())
/// ```
pub fn train(config: &Config, options: &TrainOptions, mut observe: impl FnMut(Event<'_>)) -> Result<Outcome> {
    let device = device_of(&config.0).map_err(public)?;
    let mesh = Mesh::single();
    check_first_run(&device, mesh.world()).map_err(public)?;
    runtime::train(&config.0, options, &device, &mesh, &mut observe).map_err(public)
}

/// Measures the loss on the validation data, of the run's newest checkpoint or else of its starting weights.
pub fn evaluate(config: &Config) -> Result<Evaluation> {
    let device = device_of(&config.0).map_err(public)?;
    runtime::evaluate(&config.0, &device, &Mesh::single(), &mut |_: Event<'_>| {}).map_err(public)
}

fn public(error: impl Into<runtime::Error>) -> Error {
    let error = error.into();
    if error.is_refusal() { Error::refused(error) } else { Error::failed(error) }
}
