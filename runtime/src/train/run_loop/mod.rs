//! The run loop: it repeats the step, with metrics, evaluations and checkpoints around it.

mod saves;
mod traces;

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use primus_rt_collectives::Axis;
use primus_rt_data::FileHasher;
use primus_rt_kernels::{Fence, HostSnapshot};
use primus_rt_model::{ShardedParams, Update};

use super::clock::Clock;
use super::data_loader::{DataLoader, StepBatch};
use super::evaluation;
use super::saver::Saver;
use super::step::Step;
use super::step_stats::{StepFlags, StepStats};
use super::trainer::Trainer;
use super::{Outcome, TrainOptions};
use crate::checkpoint::{IoWatchdog, RunState};
use crate::consensus::Consensus;
use crate::output::{Phase, RunFolder, dump};
use crate::setup::Session;
use crate::{Error, Event, Observer, Result, StepMetrics, files};

/// This many steps in a row with a non-finite gradient end the job.
const MOST_SKIPPED_STEPS: u64 = 5;
const AFTER_DIVERGING: &str = "go back to a checkpoint from before the loss began to rise, and go on with a lower \
                               optimizer.lr, or with data.skip over those batches";
const IF_ONLY_THE_BATCHES: &str = "If the loss had not risen, branch from the checkpoint that was just saved as \
                                   diverged, with model.init = \"continue\"";

/// Where a job starts and ends.
pub(super) struct Course {
    pub state: RunState,
    /// The step at which the run's budget is used up.
    pub steps: u64,
    /// The hasher of the token files. Only rank 0 has it.
    pub file_hasher: Option<FileHasher>,
}

/// One rank's state in the run loop.
pub(super) struct RunLoop<'a> {
    session: &'a Session<'a>,
    trainer: Trainer<'a>,
    state: RunState,
    /// The step at which the run is finished.
    steps: u64,
    /// The hasher of the token files. Only rank 0 has it.
    file_hasher: Option<FileHasher>,
    /// The run's `output.dir`. Only rank 0 has it.
    folder: Option<RunFolder>,
    saver: Saver,
    observer: &'a mut dyn Observer,
    clock: Clock,
    stop: &'a AtomicBool,
    dump: Option<&'a Path>,
    dump_activations: Option<&'a Path>,
    /// Whether the current step has its checkpoint, complete or on its way.
    is_saved: bool,
    /// The number of updates in the newest checkpoint, or in the state that the job started from.
    saved_updates: u64,
    /// Whether a milestone's save has been started, and no checkpoint has been completed since.
    owes_milestone: bool,
    /// Whether the current step has its evaluation.
    is_evaluated: bool,
    /// How long the last save held the training thread up, if it went on in the background.
    pause: Option<Duration>,
}

impl<'a> RunLoop<'a> {
    pub fn new(
        session: &'a Session<'a>,
        (trainer, snapshot): (Trainer<'a>, Option<HostSnapshot>),
        Course { state, steps, file_hasher }: Course,
        folder: Option<RunFolder>,
        options: &'a TrainOptions,
        observer: &'a mut dyn Observer,
    ) -> Result<Self> {
        let config = session.config;
        let world = session.world();
        let is_saved = session.inputs.resumed().is_some();
        let is_evaluated = world.on_rank_0(|| Ok(folder.as_ref().is_some_and(RunFolder::is_evaluated)))?;
        let dumps = [&config.output.dump, &config.output.dump_activations].map(Option::as_deref);
        // A resumed run keeps the dumps of its first step.
        let is_wanted = world.on_rank_0(|| Ok(dumps.map(|path| !is_saved || !path.is_some_and(files::exists))))?;
        let [dump, dump_activations] = [0, 1].map(|index| dumps[index].filter(|_| is_wanted[index]));
        Ok(Self {
            session,
            trainer,
            saved_updates: state.updates,
            state,
            steps,
            file_hasher,
            owes_milestone: false,
            saver: Saver::new(session, snapshot, folder.as_ref().map(|folder| folder.locked_status().clone())),
            folder,
            observer,
            clock: Clock::new(session, options.started),
            stop: &options.stop,
            dump,
            dump_activations,
            is_saved,
            is_evaluated,
            pause: None,
        })
    }

    pub fn run(mut self, loader: DataLoader, first: StepBatch, last_step: u64) -> Result<Outcome> {
        let mesh = &self.session.mesh;
        let _watch = mesh.control().watch(mesh.group(Axis::Pp).rank());
        let outcome = self.train(loader, first, last_step).and_then(|flow| self.end(flow.is_continue()));
        outcome.map_err(|error| {
            // A save in flight is still good. The first error matters more than one in that, or in recording it.
            let watchdog = self.saver.watchdog().for_cleanup();
            let _ = self.set_state(Phase::Failed, watchdog);
            let _ = self.finish_save();
            // Closing the folder waits for the thread that writes its lock.
            let folder = self.folder.take();
            let _ = watchdog.run(self.session.config.output_dir(), |_| drop(folder));
            // Work has been done, so not even bad input is a refusal now.
            if error.is_refusal() { Error::failed(error) } else { error }
        })
    }

    /// Takes steps up to `last_step`. Returns `Break` if the job was stopped with work left.
    fn train(&mut self, mut loader: DataLoader, mut current: StepBatch, last_step: u64) -> Result<ControlFlow<()>> {
        if let Some(path) = self.dump_activations {
            let _busy = self.session.mesh.control().busy("writing a dump");
            dump::activations(path, self.session, &self.state.data, |batch, sample| {
                self.trainer.activations(batch, sample)
            })?;
        }
        while self.state.step < last_step {
            // Also that of the step which the run resumed at, if the last job ended before it.
            if self.evaluate_if(self.evaluation_is_due(self.state.step))?.is_break() {
                return self.save().map(ControlFlow::Break);
            }
            let began = Instant::now();
            let next = (self.state.step + 1 < last_step).then(|| self.read_batch(&mut loader)).transpose();
            let flags = self.step(current, &next, began)?;
            self.tend_saves(&flags)?;
            let next = if flags.next_batch_failed { self.session.world().agree_on_input(next) } else { next };
            let Some(next) = next? else { break };
            if flags.stop_requested || flags.time_is_up {
                let why = if flags.stop_requested { "as requested" } else { "to save within train.time_limit_s" };
                self.observer.observe(Event::Note(&format!("stopping, {why}")));
                return self.save().map(ControlFlow::Break);
            }
            current = StepBatch { targets: flags.next_targets, ..next };
        }
        // Saved first: nothing that goes wrong in an evaluation may cost the run.
        self.save()?;
        self.evaluate_if(self.is_finished() || self.evaluation_is_due(self.state.step))
    }

    fn read_batch(&self, loader: &mut DataLoader) -> Result<StepBatch> {
        self.file_hasher.iter().try_for_each(FileHasher::check)?;
        loader.read()
    }

    fn end(&mut self, is_done: bool) -> Result<Outcome> {
        self.folder.iter().try_for_each(RunFolder::flush_metrics)?;
        let step = self.state.step;
        let is_finished = is_done && self.is_finished();
        if self.state.skipped_in_a_row > 0 {
            let first = (step + 1).saturating_sub(self.state.skipped_in_a_row);
            let news = format!("the run may have diverged: no gradient has been finite since step {first}");
            if is_finished {
                return Err(Error::failed(format!("{news}; check the loss in metrics.jsonl, or {AFTER_DIVERGING}")));
            }
            self.observer.observe(Event::Warning(&news));
        }
        self.set_state(if is_finished { Phase::Finished } else { Phase::Stopped }, self.saver.watchdog())?;
        Ok(if is_finished { Outcome::Finished { step } } else { Outcome::Stopped { step } })
    }

    fn step(&mut self, current: StepBatch, next: &Result<Option<StepBatch>>, began: Instant) -> Result<StepFlags> {
        let step = self.state.step + 1;
        let StepBatch { batch, targets, cursor_after } = current;
        let flags = StepFlags {
            next_targets: next.iter().flatten().map(|next| next.targets).sum(),
            next_batch_failed: next.is_err(),
            save_is_due: self.clock.save_is_due(),
            time_is_up: self.clock.time_is_up(self.evaluation_is_due(step)),
            stop_requested: self.stop.load(Relaxed),
            is_saving: self.saver.is_busy(),
        };
        let lr = self.state.learning_rate.at(self.state.schedule_step(step, self.session.tokens_per_step()));
        let update = Update { lr, number: self.state.updates + 1 };
        let dump = self.dump.take();
        let fence = self.saver.fence.take();
        let control = self.session.mesh.control();
        let _warming_up = self.clock.step.is_zero().then(|| control.warm_up());
        let _busy = dump.map(|_| control.busy("writing a dump"));
        let session = self.session;
        let before_update = |shards: &ShardedParams| {
            if let Some(path) = dump {
                dump::gradients(path, &session.inputs.export, shards, session.world())?;
            }
            // A background save may still be copying the state that the update overwrites.
            Ok(fence.as_ref().map_or(Ok(()), Fence::wait)?)
        };
        let work = Step { batch: &batch, targets, update, flags };
        let (stats, intervals) = self.take_step(step, &work, before_update)?;
        self.clock.step = began.elapsed();
        intervals.map_or(Ok(()), |intervals| self.write_trace(step, intervals))?;

        self.state.step = step;
        self.state.data = cursor_after;
        self.is_saved = false;
        self.is_evaluated = false;
        self.state.tokens = self.state.tokens.saturating_add(self.session.tokens_per_step());
        self.record(&stats, targets, lr)?;
        self.count_update(stats.grad_norm)?;
        Ok(stats.flags)
    }

    fn record(&mut self, stats: &StepStats, targets: u64, lr: f64) -> Result<()> {
        let tokens_per_s = self.session.tokens_per_step() as f64 / self.clock.step.as_secs_f64();
        let config = self.session.config;
        let mean = |sum: f64| if targets == 0 { f64::NAN } else { sum / targets as f64 };
        let metrics = StepMetrics {
            step: self.state.step,
            loss: mean(stats.losses.cross_entropy),
            z_loss: (config.train.z_loss > 0.0).then(|| mean(stats.losses.z_loss)),
            distill_loss: config.distill.as_ref().map(|_| mean(stats.losses.distillation)),
            grad_norm: stats.grad_norm,
            lr,
            targets,
            tokens: self.state.tokens,
            tokens_per_s,
            mfu: self.session.mfu(tokens_per_s),
            peak_memory_bytes: stats.peak_memory,
            saturated_tensors: stats.end.saturation.as_ref().map(|saturation| saturation.tensors),
            most_saturated: stats.end.saturation.as_ref().and_then(|saturation| saturation.worst.clone()),
            expert_load: stats.end.experts.map(|load| load.busiest),
            idle_experts: stats.end.experts.map(|load| load.idle),
            aux_loss: stats.end.experts.and_then(|load| load.aux_loss),
        };
        self.observer.observe(Event::Step(&metrics));
        self.folder.as_ref().map_or(Ok(()), |folder| folder.record_step(metrics, self.observer))
    }

    fn count_update(&mut self, grad_norm: f64) -> Result<()> {
        let RunState { step, updates, skipped_in_a_row: skipped, .. } = &mut self.state;
        if grad_norm.is_finite() {
            *updates += 1;
            *skipped = 0;
            return Ok(());
        }
        *skipped = skipped.saturating_add(1);
        let news = format!("step {step}: the gradient is not finite");
        self.observer.observe(Event::Warning(&format!("{news}, so it was not applied")));
        if *skipped < MOST_SKIPPED_STEPS {
            return Ok(());
        }
        let failure = format!("{news}, for {skipped} steps in a row; {AFTER_DIVERGING}");
        Err(Error::failed(if self.save_diverged() { format!("{failure}. {IF_ONLY_THE_BATCHES}") } else { failure }))
    }

    /// Evaluates if that `is_due`. Returns `Break` if a stop cuts the evaluation short, which leaves it to the next
    /// job.
    fn evaluate_if(&mut self, is_due: bool) -> Result<ControlFlow<()>> {
        if !is_due || self.is_evaluated || self.session.inputs.data.valid_batch_count() == 0 {
            return Ok(ControlFlow::Continue(()));
        }
        let began = Instant::now();
        // A job that has taken no step overruns its limit rather than achieve nothing.
        let must_stop = || self.stop.load(Relaxed) || (!self.clock.step.is_zero() && self.clock.time_is_up(false));
        let evaluation = evaluation::measure(self.session, &mut self.trainer, self.state.step, must_stop);
        // All ranks agree on bad validation data, so they can still save.
        if evaluation.as_ref().is_err_and(Error::is_refusal) {
            self.save()?;
        }
        let Some(evaluation) = evaluation? else {
            self.observer.observe(Event::Note("stopping in an evaluation, which the next job makes up"));
            return Ok(ControlFlow::Break(()));
        };
        self.clock.evaluation = began.elapsed();
        self.is_evaluated = true;
        self.observer.observe(Event::Evaluation(&evaluation));
        let recorded = self.folder.as_ref().map(|folder| folder.record_evaluation(evaluation, self.observer));
        recorded.unwrap_or(Ok(())).map(ControlFlow::Continue)
    }

    fn set_state(&self, state: Phase, watchdog: IoWatchdog) -> Result<()> {
        let Some(locked_status) = self.folder.as_ref().map(RunFolder::locked_status).cloned() else { return Ok(()) };
        let _busy = self.session.mesh.control().busy("saving");
        let write =
            move |progress: &_| locked_status.sync_metrics(progress).and(locked_status.set_state(state, progress));
        watchdog.run(self.session.config.output_dir(), write)?
    }

    fn is_finished(&self) -> bool {
        self.state.step >= self.steps
    }

    fn evaluation_is_due(&self, step: u64) -> bool {
        is_every(step, self.session.config.eval.every)
    }
}

fn is_every(step: u64, every: u64) -> bool {
    step > 0 && step.is_multiple_of(every)
}
