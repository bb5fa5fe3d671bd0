//! When the run loop saves a checkpoint, and what it reports of each save.

use std::time::Instant;

use super::{RunLoop, is_every};
use crate::train::save_thread::{CompletedSave, SaveKind};
use crate::train::step_stats::StepFlags;
use crate::{Event, Result};

impl RunLoop<'_> {
    /// After a step: takes the result of a save that has ended on all ranks, and starts one that is due.
    pub(super) fn tend_saves(&mut self, flags: &StepFlags) -> Result<()> {
        if !flags.is_saving {
            self.finish_save()?;
        }
        if flags.next_batch_failed {
            return self.save();
        }
        let every = self.session.config.checkpoint.every;
        let is_due = flags.save_is_due || self.clock.owes_save || is_every(self.state.step, every);
        self.clock.owes_save = is_due && self.state.skipped_in_a_row > 0;
        if is_due && !self.clock.owes_save { self.start_save(SaveKind::Resumable) } else { Ok(()) }
    }

    /// Saves the current step unless that has been done, and waits until its checkpoint is complete.
    pub(super) fn save(&mut self) -> Result<()> {
        if !self.is_saved {
            self.start_save(SaveKind::Resumable)?;
            self.pause = None;
        }
        self.finish_save()
    }

    /// Saves the updates that no checkpoint has, in a job that is about to fail on non-finite gradients.
    ///
    /// The cause may be the batches, and the weights still good. But they may as well have diverged, so the run does
    /// not resume from them. Returns whether there is such a checkpoint.
    pub(super) fn save_diverged(&mut self) -> bool {
        if self.state.updates == self.saved_updates {
            return false;
        }
        let saved = self.start_save(SaveKind::Diverged).and_then(|()| {
            self.pause = None;
            self.finish_save()
        });
        saved.inspect_err(|error| self.observer.observe(Event::Warning(&error.to_string()))).is_ok()
    }

    fn start_save(&mut self, kind: SaveKind) -> Result<()> {
        let began = Instant::now();
        self.finish_save()?;
        let waited = began.elapsed();
        let is_background = self.saver.saves_in_background();
        self.state.statistics = self.trainer.stage.running_stats().snapshot();
        self.saver.start(self.state.clone(), kind, &self.trainer)?;
        self.saved_updates = self.state.updates;
        self.is_saved = true;
        self.pause = is_background.then_some(waited);
        if !is_background {
            self.finish_save()?;
        }
        self.clock.last_save = Instant::now();
        Ok(())
    }

    pub(super) fn finish_save(&mut self) -> Result<()> {
        let Some(CompletedSave { step, path, copied_in, took, trouble }) = self.saver.finish()? else { return Ok(()) };
        self.clock.save = took;
        let stall = self.pause.map(|waited| waited + copied_in);
        self.observer.observe(Event::Checkpoint { step, path: &path, took, stall });
        if let Some(trouble) = trouble {
            self.observer.observe(Event::Warning(&format!("after saving step {step}: {trouble}")));
        }
        Ok(())
    }
}
