//! The entry points for a program's `main`.

use std::path::Path;
use std::process::ExitCode;

use primus_rt_collectives::Failure;
use primus_rt_model::api::bridge;
use primus_rt_runtime::Registry;

use crate::{Config, ContextExchange, Declare, DeviceChoice, Mesh, Options, Result, Schedule, Sublayer};

/// The `primus-rt` command line, with schedules, context exchanges and sublayers of one's own.
///
/// Names match in any letter case. One that is taken, even by something built in, gets the new meaning, so a later
/// release's additions cannot change what a program does.
#[derive(Clone, Debug, Default)]
#[must_use = "call `main` to run it"]
pub struct Program(Registry);

impl Program {
    /// A program with only the built-in parts.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a value of `parallel.schedule`.
    pub fn schedule(mut self, name: &str, schedule: impl Schedule + 'static) -> Self {
        self.0.add_schedule(name, schedule);
        self
    }

    /// Adds a value of `parallel.context_exchange`. `open` gets a rank's mesh and `[custom]`.
    ///
    /// All ranks call it together before the first pass, so it may [split](crate::Group::split) groups. Checks and dry
    /// runs call it too, on a [meta device](crate::Device::is_dry_run); a refusal there rules the layout out.
    pub fn context_exchange<E: ContextExchange + 'static>(
        mut self,
        name: &str,
        open: impl Fn(&Mesh, &Options) -> Result<E> + Send + Sync + 'static,
    ) -> Self {
        self.0.add_exchange(name, open);
        self
    }

    /// Adds a value of `model.mlp` and of the entries of `model.pattern`. `build` is called for each such layer.
    pub fn sublayer<S: Sublayer + 'static>(
        mut self,
        name: &str,
        build: impl Fn(&mut Declare) -> Result<S> + Send + Sync + 'static,
    ) -> Self {
        self.0.add_sublayer(name, build);
        self
    }

    /// As [`Config::load`], for a config that may name this program's parts.
    pub fn config(&self, path: &Path, overrides: &[String]) -> Result<Config> {
        Config::load_with(&self.0, path, overrides)
    }

    /// Does what the process's arguments ask, as `primus-rt` would, and returns the exit status.
    ///
    /// Let it be all that `main` does: on GPUs `--ranks` starts the program again for each rank, and a rank of a
    /// launcher's job ends its process here.
    pub fn main(self) -> ExitCode {
        primus_rt_launch::main(self.0)
    }
}

/// Runs `work` on every rank of a job, reports the first failure, and returns the exit status.
///
/// Under mpirun, srun or torchrun each process is one rank. Otherwise there are `ranks` of them: threads on the CPU,
/// or a process for each GPU. As with [`Program::main`], let it be all that `main` does.
pub fn run_ranks(
    ranks: usize,
    device: DeviceChoice,
    work: impl Fn(&Mesh) -> Result<()> + Send + Sync + 'static,
) -> ExitCode {
    primus_rt_launch::run_ranks(ranks, device, move |device, mesh| {
        work(&bridge::mesh(mesh, device)).map_err(|error| Failure::new(&error, error.is_refusal()))
    })
}
