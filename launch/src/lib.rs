//! The command line of primus-rt.
//!
//! This crate is a part of `primus-rt`. Only what that crate re-exports is kept stable between releases.

mod children;
mod cli;
mod commands;
mod console;
mod device;
mod failure;
mod first_run;
mod progress;
mod ranks;
mod signals;

use std::process::ExitCode;
use std::time::Instant;
use std::{fs, panic};

use clap::Parser;
use clap::error::ErrorKind;
use primus_rt_collectives::{Failure, Mesh, Placement};
use primus_rt_kernels::Device;
use primus_rt_runtime::{Config, DeviceChoice, Registry};

use crate::cli::{Cli, Command, ConfigArgs};
use crate::commands::{bench, doctor, init, models, plan, prepare, train, verify, views};
use crate::console::Console;
pub use crate::device::device_of;
use crate::failure::{Classified, Result, refusal};
pub use crate::first_run::check_first_run;
use crate::ranks::Task;

/// Does what the process's arguments ask, and returns its exit status.
pub fn main(registry: Registry) -> ExitCode {
    start(registry, dispatch)
}

/// Runs `work` on the launcher's ranks, or else on `ranks` of this host, and returns the exit status.
pub fn run_ranks(
    ranks: usize,
    device: DeviceChoice,
    work: impl Fn(&Device, &Mesh) -> Result<()> + Send + Sync + 'static,
) -> ExitCode {
    start(Registry::default(), |context| {
        if !(1..=cli::MOST_RANKS).contains(&(ranks as u64)) {
            return Err(refusal(format!("{ranks} ranks on one host: use 1 to {}", cli::MOST_RANKS)));
        }
        let ranks = cli::RanksArg { ranks: context.placement.is_none().then_some(ranks) };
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

#[derive(Clone, Copy)]
enum Exit {
    Done = 0,
    Failed = 1,
    Refused = 2,
}

impl Exit {
    fn of(failure: &Failure) -> Self {
        if failure.is_refusal() { Self::Refused } else { Self::Failed }
    }

    fn report(failure: &Failure) -> Self {
        tracing::error!("{failure}");
        Self::of(failure)
    }
}

/// What every command may need of its process.
struct Context {
    console: Console,
    placement: Option<Placement>,
    started: Instant,
    registry: Registry,
}

impl Context {
    fn load(&self, args: &ConfigArgs) -> Result<Config> {
        Config::load_with(&self.registry, &args.config, &args.set).classified()
    }

    /// How many ranks the command will have.
    fn world_size(&self, ranks: cli::RanksArg) -> usize {
        self.placement.as_ref().map_or(ranks.ranks.unwrap_or(1), |placement| placement.size)
    }

    /// Runs a command that has no ranks.
    fn alone(&self, name: &str, command: impl FnOnce() -> Result<()>) -> Result<Option<Task>> {
        match &self.placement {
            Some(Placement { launcher, size: size @ 2.., .. }) => {
                Err(refusal(format!("{launcher} started {size} copies of `{name}`, which is one process; start one")))
            }
            _ => command().map(|()| None),
        }
    }
}

fn run(context: &Context, dispatch: impl FnOnce(&Context) -> Result<Option<Task>>) -> Result<Exit> {
    let Some(task) = dispatch(context).transpose() else { return Ok(Exit::Done) };
    match &context.placement {
        Some(placement) => ranks::run_launched(placement, task),
        None => task?.run_here(),
    }
}

/// Runs a command that has no ranks, or returns what its ranks are to do.
fn dispatch(context: &Context) -> Result<Option<Task>> {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return usage(&error, context).map(|()| None),
    };
    match (cli.command, cli.config) {
        (None, Some(config)) => train::train(&config, cli.ranks, &cli.train, context).map(Some),
        (None, None) => Err(refusal("--config is missing; `primus-rt init` writes one to start from")),
        (Some(Command::Init { dir }), _) => context.alone("init", || init::run(&dir)),
        (Some(Command::Prepare(args)), _) => context.alone("prepare", || prepare::run(args, &context.console)),
        (Some(Command::Eval { config, ranks, format }), _) => train::eval(&config, ranks, format, context).map(Some),
        (Some(Command::Verify { config, ranks, format }), _) => verify::task(&config, ranks, format, context).map(Some),
        (Some(Command::Plan(args)), _) => context.alone("plan", || plan::run(args, context)),
        (Some(Command::Fetch { config, ranks: _ }), _) => {
            context.alone("fetch", || models::fetch(&context.load(&config)?))
        }
        (Some(Command::Export(args)), _) => context.alone("export", || models::export(args)),
        (Some(Command::Generate(args)), _) => context.alone("generate", || models::generate(args, &context.registry)),
        (Some(Command::Report { runs, out }), _) => context.alone("report", || views::report(&runs, &out)),
        (Some(Command::Translate { flags }), _) => context.alone("translate", || views::translate(&flags)),
        (Some(Command::Bench(args)), _) => bench::task(args, context).map(Some),
        (Some(Command::Doctor { ranks, format }), _) if context.world_size(ranks) == 1 => {
            doctor::run(format, context.placement.as_ref()).map(|()| None)
        }
        (Some(Command::Doctor { ranks, format }), _) => {
            Ok(Some(doctor::task(ranks, format, context.placement.clone())))
        }
    }
}

/// Prints the help or the version, or refuses the arguments.
fn usage(error: &clap::Error, context: &Context) -> Result<()> {
    let text = error.to_string();
    let text = text.trim_end();
    match error.kind() {
        ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => Err(refusal(format!("nothing to do\n\n{text}"))),
        _ if error.use_stderr() => Err(refusal(text.strip_prefix("error: ").unwrap_or(text))),
        _ if context.placement.as_ref().is_some_and(|placement| placement.rank > 0) => Ok(()),
        _ => console::print(text),
    }
}
