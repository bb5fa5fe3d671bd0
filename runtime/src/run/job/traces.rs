//! The steps that `output.trace` names.

use primus_rt_kernels::Interval;
use primus_rt_model::ShardedParams;

use super::Job;
use crate::output::trace;
use crate::step_stats::StepStats;
use crate::trainer::Step;
use crate::{Event, Result};

impl Job<'_> {
    /// Also returns this rank's intervals, if step `number` is one to trace.
    pub(super) fn take_step(
        &mut self,
        number: u64,
        step: &Step,
        before_update: impl FnOnce(&ShardedParams) -> Result<()>,
    ) -> Result<(StepStats, Option<Vec<Interval>>)> {
        if !self.session.config.output.trace.contains(&number) {
            return Ok((self.trainer.step(step, before_update)?, None));
        }
        // The ranks share no clock, so each counts from here.
        self.session.world().barrier()?;
        let (report, intervals) = self.session.device.record(|| self.trainer.step(step, before_update))?;
        Ok((report, Some(intervals)))
    }

    /// A trace that cannot be written is not worth the run.
    pub(super) fn write_trace(&mut self, step: u64, intervals: Vec<Interval>) -> Result<()> {
        let _busy = self.session.mesh.control().busy("writing a trace");
        let Some(gathered) = trace::gather(&self.session.mesh, intervals)? else { return Ok(()) };
        match trace::write(self.session.config.output_dir(), step, &gathered) {
            Ok(path) => self.observer.observe(Event::Note(&format!("wrote {}, for Perfetto", path.display()))),
            Err(error) => self.observer.observe(Event::Warning(&format!("step {step} has no trace: {error}"))),
        }
        Ok(())
    }
}
