//! The command line of primus-rt.
//!
//! This crate is a part of `primus-rt`. Only what that crate re-exports is kept stable between releases.

mod children;
mod cli;
mod console;
mod context;
mod device;
mod failure;
mod first_run;
mod progress;
mod ranks;
mod signals;

use std::process::ExitCode;
use std::time::Instant;
use std::{fs, panic};

use primus_rt_collectives::{Mesh, Placement};
use primus_rt_kernels::Device;
use primus_rt_runtime::{DeviceChoice, Registry};

use crate::console::Console;
use crate::context::Context;
pub use crate::device::device_of;
use crate::failure::{Classified, Exit, Result, refusal};
pub use crate::first_run::check_first_run;
use crate::ranks::{MOST_RANKS, RanksArg, Task};

/// Does what the process's arguments ask, and returns its exit status.
pub fn main(registry: Registry) -> ExitCode {
    start(registry, cli::dispatch)
}

/// Runs `work` on the launcher's ranks, or else on `ranks` of this host, and returns the exit status.
pub fn run_ranks(
    ranks: usize,
    device: DeviceChoice,
    work: impl Fn(&Device, &Mesh) -> Result<()> + Send + Sync + 'static,
) -> ExitCode {
    start(Registry::default(), |context| {
        if !(1..=MOST_RANKS).contains(&(ranks as u64)) {
            return Err(refusal(format!("{ranks} ranks on one host: use 1 to {}", MOST_RANKS)));
        }
        let ranks = RanksArg { ranks: context.placement.is_none().then_some(ranks) };
        Ok(Some(Task::new(ranks, work).on(device)))
    })
}

fn start(registry: Registry, dispatch: impl FnOnce(&Context) -> Result<Option<Task>>) -> ExitCode {
    // A program that has started threads must set them itself.
    if fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1) {
        // SAFETY: the process has no other thread.
        unsafe { primus_rt_collectives::set_nccl_variables() };
    }
    let started = Instant::now();
    signals::outlive_oversized_writes();
    quieten_parquet();
    let placement = Placement::from_env().classified();
    let console = Console::install(placement.iter().flatten().next().map_or(0, |placement| placement.rank));
    let exit = placement.and_then(|placement| run(&Context { console, placement, started, registry }, dispatch));
    ExitCode::from(exit.unwrap_or_else(|failure| Exit::report(&failure)) as u8)
}

/// The Parquet library panics on some damaged files. Its reader here turns that into an error that names the file.
fn quieten_parquet() {
    let default = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if !panic.location().is_some_and(|location| location.file().contains("/parquet-")) {
            default(panic);
        }
    }));
}

fn run(context: &Context, dispatch: impl FnOnce(&Context) -> Result<Option<Task>>) -> Result<Exit> {
    let Some(task) = dispatch(context).transpose() else { return Ok(Exit::Done) };
    match &context.placement {
        Some(placement) => ranks::run_launched(placement, task),
        None => task?.run_here(),
    }
}
