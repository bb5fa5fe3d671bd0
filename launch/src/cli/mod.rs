//! The command line: its grammar in `args`, and a module per command.

mod args;
mod bench;
mod doctor;
mod init;
mod models;
mod plan;
mod prepare;
mod rehearse;
mod train;
mod verify;
mod views;

use clap::Parser;
use clap::error::ErrorKind;

use self::args::{Cli, Command};
use crate::console;
use crate::context::Context;
use crate::failure::{Result, refusal};
use crate::ranks::Task;

/// Runs a command that has no ranks, or returns what its ranks are to do.
pub(crate) fn dispatch(context: &Context) -> Result<Option<Task>> {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return usage(&error, context).map(|()| None),
    };
    match (cli.command, cli.config) {
        (None, Some(config)) => train::train(&config, cli.ranks, &cli.train, context).map(Some),
        (None, None) => Err(refusal("--config is missing; `primus-rt init` writes one to start from")),
        (Some(Command::Init { dir }), _) => context.alone("init", || init::run(&dir)),
        (Some(Command::Prepare(args)), _) => context.alone("prepare", || prepare::run(args, &context.console)),
        (Some(Command::Eval(args)), _) => train::eval(args, context).map(Some),
        (Some(Command::Verify { config, ranks, format }), _) => verify::task(&config, ranks, format, context).map(Some),
        (Some(Command::Plan(args)), _) => context.alone("plan", || plan::run(args, context)),
        (Some(Command::Rehearse(args)), _) => context.alone("rehearse", || rehearse::run(&args, context)),
        (Some(Command::Fetch { config, ranks: _ }), _) => {
            context.alone("fetch", || models::fetch(&config.load(context)?))
        }
        (Some(Command::Export(args)), _) => context.alone("export", || models::export(args)),
        (Some(Command::Convert(args)), _) => context.alone("convert", || models::convert(args)),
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
