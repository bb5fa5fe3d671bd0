//! Tracing the steps that `output.trace` names.

use primus_rt_kernels::{Interval, NvtxRange};
use primus_rt_model::ShardedParams;

use super::RunLoop;
use crate::output::trace;
use crate::train::step::Step;
use crate::train::step_stats::StepStats;
use crate::{Event, Result};

impl RunLoop<'_> {
    /// Takes the step, and also returns this rank's intervals if step `number` is one to trace.
    pub(super) fn take_step(
        &mut self,
        number: u64,
        step: &Step,
        before_update: impl FnOnce(&ShardedParams) -> Result<()>,
    ) -> Result<(StepStats, Option<Vec<Interval>>)> {
        let _range = NvtxRange::start(|| format!("step {number}"));
        if !self.session.config.output.trace.contains(&number) {
            return Ok((self.trainer.step(step, before_update)?, None));
        }
        // The ranks share no clock, so each counts from here.
        self.session.world().barrier()?;
        let (stats, intervals) = self.session.device.record(|| self.trainer.step(step, before_update))?;
        Ok((stats, Some(intervals)))
    }

    /// Gathers and writes a step's trace. A failure to write it is only a warning.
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
