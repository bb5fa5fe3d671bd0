//! Training and `eval`.

use std::env;

use primus_rt_runtime::train::{config_of_run, evaluate_checkpoint};
use primus_rt_runtime::{Config, TrainOptions};
use tracing::info;

use super::args::{ConfigArgs, EvalArgs, TrainArgs};
use crate::context::Context;
use crate::failure::{Classified, Result};
use crate::first_run::check_first_run;
use crate::progress::{Progress, describe};
use crate::ranks::{RanksArg, Task};
use crate::signals::catch_stops;

pub(crate) fn train(config: &ConfigArgs, ranks: RanksArg, args: &TrainArgs, context: &Context) -> Result<Task> {
    let stop = catch_stops(context.placement.as_ref().map(|placement| placement.launcher))?;
    let config = config.load(context)?;
    config.check_ranks(context.world_size(ranks)).classified()?;
    let mut options = TrainOptions::default();
    options.stop_after = args.stop_after;
    options.started = context.started;
    options.stop = stop.clone();
    options.fresh = args.fresh && !is_restart();
    let ignored_fresh = args.fresh && !options.fresh;
    let console = context.console.clone();
    let placed = config.clone();
    let task = Task::new(ranks, move |device, mesh| {
        let is_rank_0 = mesh.world().rank() == 0;
        if is_rank_0 && ignored_fresh {
            info!("the job was requeued, so it goes on in spite of --fresh");
        }
        check_first_run(device, mesh.world()).classified()?;
        let mut progress = Progress::new(&console, device, mesh.world());
        let outcome = primus_rt_runtime::train(&config, &options, device, mesh, &mut progress).classified()?;
        if is_rank_0 {
            info!("{outcome}");
        }
        Ok(())
    });
    Ok(task.placed_by(&placed).stopped_by(stop))
}

pub(crate) fn eval(args: EvalArgs, context: &Context) -> Result<Task> {
    let EvalArgs { run, config, set, step, ranks, format } = args;
    let config = match &run {
        Some(run) => config_of_run(&context.registry, run, step, context.world_size(ranks), &set),
        None => Config::load_with(&context.registry, &config.unwrap_or_default(), &set),
    };
    let config = config.classified()?;
    let console = context.console.clone();
    let placed = config.clone();
    let task = Task::new(ranks, move |device, mesh| {
        let mut progress = Progress::new(&console, device, mesh.world());
        let evaluation = match (&run, step) {
            (None, None) => primus_rt_runtime::evaluate(&config, device, mesh, &mut progress),
            _ => evaluate_checkpoint(&config, step, device, mesh, &mut progress),
        };
        let evaluation = evaluation.classified()?;
        if mesh.world().rank() == 0 { format.print(&evaluation, describe(&evaluation)) } else { Ok(()) }
    });
    Ok(task.placed_by(&placed))
}

/// Whether Slurm or torchrun has started this same command again, in which case `--fresh` would throw its progress
/// away.
fn is_restart() -> bool {
    let count = |name| env::var(name).ok()?.parse::<u64>().ok();
    ["SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"].into_iter().any(|name| count(name) > Some(0))
}
