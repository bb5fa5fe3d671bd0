//! Shows a run's events.

use std::time::Duration;

use indicatif::{FormattedDuration, HumanCount, ProgressBar};
use primus_rt_collectives::Group;
use primus_rt_kernels::Device;
use primus_rt_runtime::{Evaluation, Event, Observer, Start, StepMetrics};
use tracing::{info, warn};

use crate::console::Console;

/// How many of a run's steps stay on a terminal, above the bar. A log file gets them all.
const LINES_ON_A_TERMINAL: u64 = 20;
/// The estimate of the time left follows the mean of about this many steps.
const STEPS_IN_THE_MEAN: u64 = 50;

/// The observer of one rank. It is silent on all but rank 0.
pub(crate) struct Progress {
    console: Option<Console>,
    /// What the job runs on, in words.
    hardware: String,
    run: Option<Run>,
}

struct Run {
    start: Start,
    bar: Option<ProgressBar>,
    step_seconds: f64,
}

impl Progress {
    pub fn new(console: &Console, device: &Device, world: &Group) -> Self {
        let hardware = match world.size() {
            1 => device.name().to_owned(),
            ranks => format!("{ranks} ranks of {}", device.name()),
        };
        Self { console: (world.rank() == 0).then(|| console.clone()), hardware, run: None }
    }
}

impl Observer for Progress {
    fn observe(&mut self, event: Event<'_>) {
        let Some(console) = &self.console else { return };
        match event {
            Event::Start(start) => {
                info!(
                    "training {} parameters in {} on {}: {} x {} tokens a step, micro-batch {}, writing to {}",
                    HumanCount(start.parameters),
                    start.precision,
                    self.hardware,
                    start.global_batch,
                    start.seq_len,
                    start.micro_batch,
                    start.output_dir.display()
                );
                let bar = console.bar(start.last_step.saturating_sub(start.done_steps));
                self.run = Some(Run { start: start.clone(), bar, step_seconds: 0.0 });
            }
            Event::Step(metrics) => self.run.iter_mut().for_each(|run| run.step(metrics)),
            // Outside training an evaluation is the command's result, and goes to standard output.
            Event::Evaluation(evaluation) if self.run.is_some() => info!("{}", describe(evaluation)),
            Event::Checkpoint { step, path, took, stall, .. } => {
                let stall = stall.map(|stall| format!(", stalling training for at most {:.3} s", stall.as_secs_f64()));
                let path = path.display();
                let took = took.as_secs_f64();
                info!("saved step {step} to {path} in {took:.1} s{}", stall.unwrap_or_default());
            }
            _ => log(event),
        }
    }
}

/// Logs notes and warnings.
pub(crate) fn log(event: Event<'_>) {
    match event {
        Event::Note(note) => info!("{note}"),
        Event::Warning(warning) => warn!("{warning}"),
        _ => {}
    }
}

impl Run {
    fn step(&mut self, metrics: &StepMetrics) {
        let Start { done_steps, last_step, steps, global_batch, seq_len, .. } = self.start;
        let StepMetrics { step, loss, grad_norm, lr, tokens_per_s, .. } = *metrics;
        let taken = step - done_steps;
        // The first step also warms up, so the second replaces it.
        let seconds = global_batch as f64 * seq_len as f64 / tokens_per_s;
        self.step_seconds += (seconds - self.step_seconds) / taken.saturating_sub(1).clamp(1, STEPS_IN_THE_MEAN) as f64;
        let left = Duration::try_from_secs_f64(self.step_seconds * (last_step - step) as f64).unwrap_or_default();

        let distill = metrics.distill_loss.map(|loss| format!("  distill {loss:.4}")).unwrap_or_default();
        let head = format!("step {step}/{steps}  loss {loss:.4}{distill}");
        let mfu = metrics.mfu.map(|mfu| format!("  MFU {:.1}%", mfu * 100.0)).unwrap_or_default();
        let pace = format!("{} tokens/s{mfu}  {} left", HumanCount(tokens_per_s as u64), FormattedDuration(left));
        if let Some(bar) = &self.bar {
            bar.set_message(format!("{head}  {pace}"));
            bar.set_position(taken);
        }
        let every = self.bar.as_ref().map_or(1, |_| (last_step - done_steps).div_ceil(LINES_ON_A_TERMINAL));
        if taken == 1 || step == last_step || step.is_multiple_of(every) {
            info!("{head}  norm {grad_norm:.3}  lr {lr:.2e}  {pace}");
        }
    }
}

pub(crate) fn describe(evaluation: &Evaluation) -> String {
    let loss = |loss: f64, targets| format!("{loss:.4} over {} targets", HumanCount(targets));
    let Evaluation { step, valid_loss, valid_targets, ref valid_sources, .. } = *evaluation;
    let sources = valid_sources.iter();
    let lines = sources.map(|source| format!("\n  {}  {}", loss(source.valid_loss, source.valid_targets), source.path));
    format!("step {step}  validation loss {}{}", loss(valid_loss, valid_targets), String::from_iter(lines))
}
