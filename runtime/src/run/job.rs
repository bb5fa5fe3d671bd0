//! The loop around the trainer's step: metrics, evaluations and checkpoints.

use std::path::Path;
use std::time::Instant;

use primus_rt_kernels::ops::AdamW;

use super::Outcome;
use super::feed::{Feed, Portion};
use crate::checkpoint::{self, RunState, STATES, Store};
use crate::clock::Clock;
use crate::output::{Phase, RunFolder, dump};
use crate::report::{Notice, Report};
use crate::session::Session;
use crate::together::Together;
use crate::trainer::{Step, Trainer};
use crate::{Error, Event, Observer, Result, StepMetrics, evaluation, files};

/// This many steps in a row with a non-finite gradient end the job.
const MOST_SKIPPED_STEPS: u32 = 5;

pub(super) struct Job<'a> {
    session: &'a Session<'a>,
    trainer: Trainer<'a>,
    state: RunState,
    /// The lead's.
    folder: Option<RunFolder>,
    observer: &'a mut dyn Observer,
    clock: Clock,
    dump: Option<&'a Path>,
    dump_activations: Option<&'a Path>,
    /// Whether the current step has its checkpoint, and its evaluation.
    is_saved: bool,
    is_evaluated: bool,
    skipped_in_a_row: u32,
}

impl<'a> Job<'a> {
    pub fn new(
        session: &'a Session<'a>,
        trainer: Trainer<'a>,
        state: RunState,
        folder: Option<RunFolder>,
        started: Instant,
        observer: &'a mut dyn Observer,
    ) -> Result<Self> {
        let (config, world) = (session.config, session.world());
        let is_evaluated = world.on_lead(|| Ok(folder.as_ref().is_some_and(RunFolder::is_evaluated)))?;
        let dumps = [&config.output.dump, &config.output.dump_activations].map(Option::as_deref);
        // A resumed run keeps the dumps of its first step.
        let is_wanted = world.on_lead(|| Ok(dumps.map(|path| state.step == 0 || !path.is_some_and(files::exists))))?;
        let [dump, dump_activations] = [0, 1].map(|index| dumps[index].filter(|_| is_wanted[index]));
        let state_bytes = session.inputs.model.parameter_count() * (STATES.len() * size_of::<f32>()) as u64;
        let clock = Clock::new(config, started, state_bytes / session.mesh.shard().size() as u64);
        let is_saved = session.inputs.resumed().is_some();
        Ok(Self {
            session,
            trainer,
            state,
            folder,
            observer,
            clock,
            dump,
            dump_activations,
            is_saved,
            is_evaluated,
            skipped_in_a_row: 0,
        })
    }

    pub fn run(mut self, feed: Feed, first: Portion, last_step: u64) -> Result<Outcome> {
        let outcome = self.train(feed, first, last_step).and_then(|()| self.end());
        outcome.map_err(|error| {
            // The first error matters more than one in recording it.
            let _ = self.set_status(Phase::Failed);
            // Work has been done, so not even bad input is a refusal now.
            if error.is_refusal() { Error::failed(error) } else { error }
        })
    }

    fn train(&mut self, mut feed: Feed, mut portion: Portion, last_step: u64) -> Result<()> {
        if let Some(path) = self.dump_activations {
            dump::activations(path, self.session, &self.state.data, &mut self.trainer.shards)?;
        }
        while self.state.step < last_step {
            // Also that of the step which the run resumed at, if the last job ended before it.
            self.evaluate_if(self.evaluation_is_due(self.state.step))?;
            let began = Instant::now();
            let next = (self.state.step + 1 < last_step).then(|| feed.read()).transpose();
            let Notice { next_targets, next_batch_failed, save_is_due, time_is_up } =
                self.step(portion, &next, began)?;
            let is_due = save_is_due || is_every(self.state.step, self.session.config.checkpoint.every);
            if (is_due && !self.may_have_diverged()) || next_batch_failed {
                self.save()?;
            }
            let next = if next_batch_failed { self.session.world().agree_on_input(next) } else { next };
            match next? {
                Some(next) if !time_is_up => portion = Portion { targets: next_targets, ..next },
                Some(_) => {
                    self.observer.observe(Event::Note("stopping, to save within train.time_limit_s"));
                    return self.save();
                }
                None => break,
            }
        }
        // Saved first: nothing that goes wrong in an evaluation may cost the run.
        self.save()?;
        self.evaluate_if(self.is_finished() || self.evaluation_is_due(self.state.step))
    }

    fn end(&mut self) -> Result<Outcome> {
        let step = self.state.step;
        if self.may_have_diverged() {
            let first = step + 1 - u64::from(self.skipped_in_a_row);
            self.observer.observe(Event::Warning(&format!(
                "the run may have diverged: no gradient has been finite since step {first}; \
                 check the loss in metrics.jsonl before using its last checkpoint"
            )));
        }
        self.set_status(if self.is_finished() { Phase::Finished } else { Phase::Stopped })?;
        Ok(if self.is_finished() { Outcome::Finished { step } } else { Outcome::Stopped { step } })
    }

    fn step(&mut self, portion: Portion, next: &Result<Option<Portion>>, began: Instant) -> Result<Notice> {
        let (step, Portion { batch, targets, cursor_after }) = (self.state.step + 1, portion);
        let notice = Notice {
            next_targets: next.iter().flatten().map(|next| next.targets).sum(),
            next_batch_failed: next.is_err(),
            save_is_due: self.clock.save_is_due(),
            time_is_up: self.clock.time_is_up(self.evaluation_is_due(step)),
        };
        let lr = self.state.learning_rate.at(step);
        let adamw = AdamW { lr, step: self.state.updates + 1, ..self.session.config.optimizer.adamw };
        let report = self.trainer.step(&Step { batch: &batch, targets, adamw, dump: self.dump.take(), notice })?;
        self.clock.step = began.elapsed();

        (self.state.step, self.state.data, self.is_saved, self.is_evaluated) = (step, cursor_after, false, false);
        self.state.tokens = self.state.tokens.saturating_add(self.session.tokens_per_step());
        self.record(&report, targets, lr)?;
        self.count_update(report.grad_norm)?;
        Ok(report.notice)
    }

    fn record(&mut self, report: &Report, targets: u64, lr: f64) -> Result<()> {
        let tokens_per_s = self.session.tokens_per_step() as f64 / self.clock.step.as_secs_f64();
        let metrics = StepMetrics {
            step: self.state.step,
            loss: if targets == 0 { f64::NAN } else { report.loss_sum / targets as f64 },
            grad_norm: report.grad_norm,
            lr,
            targets,
            tokens: self.state.tokens,
            tokens_per_s,
            mfu: self.session.mfu(tokens_per_s),
            peak_memory_bytes: report.peak_memory,
        };
        self.observer.observe(Event::Step(&metrics));
        self.folder.as_mut().map_or(Ok(()), |folder| folder.record_step(&metrics))
    }

    fn count_update(&mut self, grad_norm: f64) -> Result<()> {
        if grad_norm.is_finite() {
            (self.state.updates, self.skipped_in_a_row) = (self.state.updates + 1, 0);
            return Ok(());
        }
        self.skipped_in_a_row += 1;
        let step = self.state.step;
        self.observer
            .observe(Event::Warning(&format!("step {step}: the gradient is not finite, so it was not applied")));
        if self.skipped_in_a_row < MOST_SKIPPED_STEPS {
            return Ok(());
        }
        Err(Error::failed(format!(
            "step {step}: the gradient was not finite in {MOST_SKIPPED_STEPS} steps in a row; \
             move away any checkpoint from after the loss began to rise, and resume with a lower optimizer.lr, \
             or with data.skip over those batches"
        )))
    }

    fn evaluate_if(&mut self, is_due: bool) -> Result<()> {
        if !is_due || self.is_evaluated || self.session.inputs.data.valid_batch_count() == 0 {
            return Ok(());
        }
        let began = Instant::now();
        let evaluation = evaluation::measure(self.session, &mut self.trainer, self.state.step);
        // All ranks agree on bad validation data, so they can still save.
        if evaluation.as_ref().is_err_and(Error::is_refusal) {
            self.save()?;
        }
        let evaluation = evaluation?;
        (self.clock.evaluation, self.is_evaluated) = (began.elapsed(), true);
        self.observer.observe(Event::Evaluation(&evaluation));
        self.folder.as_mut().map_or(Ok(()), |folder| folder.record_evaluation(&evaluation))
    }

    fn save(&mut self) -> Result<()> {
        if self.is_saved {
            return Ok(());
        }
        let (config, world, began) = (self.session.config, self.session.world(), Instant::now());
        self.set_status(Phase::Running)?;
        let store = Store::of_run(config.output_dir());
        let path = &store.folder(self.state.step);
        let add_files = |folder: &Path| self.session.inputs.save_files(folder);
        checkpoint::save(path, &self.state, &mut self.trainer.shards, world, add_files)?;
        self.is_saved = true;
        self.observer.observe(Event::Checkpoint { step: self.state.step, path });
        self.folder.as_mut().map_or(Ok(()), |folder| folder.record_checkpoint(self.state.step))?;
        if !self.may_have_diverged()
            && let Err(error) = world.on_lead(|| Ok(store.prune(&config.checkpoint)))?
        {
            self.observer.observe(Event::Warning(&format!("an old checkpoint stays: {error}")));
        }
        self.clock.saved(began.elapsed());
        Ok(())
    }

    fn set_status(&mut self, state: Phase) -> Result<()> {
        self.folder.as_mut().map_or(Ok(()), |folder| folder.set_status(state, self.state.step))
    }

    /// Then the older checkpoints may be the only good ones.
    fn may_have_diverged(&self) -> bool {
        self.skipped_in_a_row > 0
    }

    fn is_finished(&self) -> bool {
        self.state.step >= self.session.config.train.steps
    }

    fn evaluation_is_due(&self, step: u64) -> bool {
        is_every(step, self.session.config.eval.every)
    }
}

fn is_every(step: u64, every: u64) -> bool {
    step > 0 && step.is_multiple_of(every)
}
