//! When the run loop saves a checkpoint, what it reports of each save, and what it does when one fails.
//!
//! An error of the file system, such as a full disk, may pass, and ending the job would lose the steps in memory. So
//! training goes on and a later step is saved. A job that has to end waits and tries again, for a limited time.

use std::thread;
use std::time::Instant;

use super::{RunLoop, is_every};
use crate::consensus::Consensus;
use crate::train::save_thread::{CompletedSave, SaveKind};
use crate::train::step_stats::StepFlags;
use crate::{Error, Event, Result};

impl RunLoop<'_> {
    /// After a step: takes the result of a save that has ended on all ranks, and starts one that is due.
    pub(super) fn tend_saves(&mut self, flags: &StepFlags) -> Result<()> {
        if !flags.is_saving {
            self.finish_save_and_go_on()?;
        }
        if flags.next_batch_failed {
            return self.save();
        }
        let every = self.session.config.checkpoint.every;
        let is_due = flags.save_is_due || self.clock.owes_save || is_every(self.state.step, every);
        self.clock.owes_save = is_due && self.state.skipped_in_a_row > 0;
        if !is_due || self.clock.owes_save {
            return Ok(());
        }
        let began = Instant::now();
        self.finish_save_and_go_on()?;
        self.pause = self.saver.saves_in_background().then(|| began.elapsed());
        self.start_save(self.resumable())?;
        if self.pause.is_none() {
            self.finish_save_and_go_on()?;
        }
        self.clock.last_save = Instant::now();
        Ok(())
    }

    /// Saves the current step unless that has been done, and waits until its checkpoint is complete.
    pub(super) fn save(&mut self) -> Result<()> {
        self.finish_save_and_go_on()?;
        if self.is_saved { Ok(()) } else { self.save_patiently(self.resumable()) }
    }

    /// Saves the updates that no checkpoint has, in a job that is about to fail on non-finite gradients.
    ///
    /// The cause may be the batches, and the weights still good. But they may as well have diverged, so the run does
    /// not resume from them. Returns whether there is such a checkpoint.
    pub(super) fn save_diverged(&mut self) -> bool {
        let saved = self.finish_save_and_go_on().and_then(|()| {
            let has_new_updates = self.state.updates != self.saved_updates;
            if has_new_updates { self.save_patiently(SaveKind::Diverged).map(|()| true) } else { Ok(false) }
        });
        saved.inspect_err(|error| self.observer.observe(Event::Warning(&error.to_string()))).unwrap_or(false)
    }

    /// Waits for the save in flight, if there is one, and reports its checkpoint.
    pub(super) fn finish_save(&mut self) -> Result<()> {
        let Some(CompletedSave { step, updates, path, copied_in, took, trouble }) = self.saver.finish()? else {
            return Ok(());
        };
        self.clock.note_saved(took);
        self.saved_updates = updates;
        self.owes_milestone = false;
        let stall = self.pause.map(|waited| waited + copied_in);
        self.observer.observe(Event::Checkpoint { step, path: &path, took, stall });
        if let Some(trouble) = trouble {
            self.observer.observe(Event::Warning(&format!("after saving step {step}: {trouble}")));
        }
        Ok(())
    }

    /// As [`finish_save`](Self::finish_save), but an error of the file system only sets the time of the next attempt.
    fn finish_save_and_go_on(&mut self) -> Result<()> {
        match self.finish_save() {
            Err(error) if error.is_io() => {
                self.is_saved = false;
                self.clock.note_failed_save();
                self.observer.observe(Event::Warning(&format!("{error}. The job goes on, and will try again")));
                Ok(())
            }
            ended => ended,
        }
    }

    /// Saves the current step while training waits, trying again until the clock's patience is used up.
    fn save_patiently(&mut self, kind: SaveKind) -> Result<()> {
        let patience = self.clock.patience(self.session.config.timeout());
        let began = Instant::now();
        self.pause = None;
        loop {
            self.start_save(kind)?;
            let error = match self.finish_save() {
                Err(error) if error.is_io() => error,
                ended => return ended,
            };
            let time_left = self.session.world().on_rank_0(|| Ok(patience.saturating_sub(began.elapsed())))?;
            if time_left.is_zero() {
                return Err(Error::failed(format!("{error}. Earlier checkpoints stay")));
            }
            let seconds = time_left.as_secs_f64().ceil();
            self.observer.observe(Event::Warning(&format!("{error}. The job keeps trying for {seconds} s more")));
            let _busy = self.session.mesh.control().busy("waiting to save");
            thread::sleep((began.elapsed() / 2).max(patience / 64).min(time_left));
        }
    }

    fn start_save(&mut self, kind: SaveKind) -> Result<()> {
        self.state.statistics = self.trainer.stage.running_stats().snapshot();
        self.state.token_files = self.file_hasher.as_ref().map(|hasher| hasher.checksums()).unwrap_or_default();
        if let Some(folder) = &self.folder {
            // The checkpoint matters more than lines that cannot be written yet.
            folder.flush_metrics().or_else(|error| if error.is_io() { Ok(()) } else { Err(error) })?;
        }
        self.saver.start(self.state.clone(), kind, &self.trainer)?;
        self.is_saved = true;
        self.owes_milestone |= is_every(self.state.step, self.session.config.checkpoint.keep_every);
        self.clock.next_attempt = None;
        Ok(())
    }

    /// The kind of a save that the run may resume from.
    fn resumable(&self) -> SaveKind {
        if self.owes_milestone { SaveKind::LateMilestone } else { SaveKind::Resumable }
    }
}
