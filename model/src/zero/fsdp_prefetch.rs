//! FSDP (ZeRO 3): all-gathers the weights of the unit that is about to run, and prefetches the next unit's.

use super::all_gather::Weights;
use super::{ShardedParams, WeightUse};
use crate::error::Result;

impl ShardedParams {
    /// Makes the weights of the units `now` ready, and fetches those of `next` behind their use. ZeRO 3 frees the rest.
    pub(crate) fn unshard_and_prefetch(
        &mut self,
        now: (&[usize], WeightUse),
        next: (&[usize], WeightUse),
    ) -> Result<()> {
        let others =
            self.units.iter_mut().enumerate().filter(|(unit, _)| !now.0.contains(unit) && !next.0.contains(unit));
        let others = others.flat_map(|(_, buffers)| buffers.values_mut());
        others.flat_map(|buffer| buffer.gathered(WeightUse::Both)).for_each(Weights::release);
        self.gather(now, Weights::acquire)?;
        self.gather(next, Weights::prefetch)
    }

    /// Frees what ZeRO 3 has gathered, as a pass through other units would.
    pub fn release(&mut self) -> Result<()> {
        self.unshard_and_prefetch((&[], WeightUse::Both), (&[], WeightUse::Both))
    }

    fn gather(&mut self, (units, reading): (&[usize], WeightUse), how: fn(&mut Weights) -> Result<()>) -> Result<()> {
        units
            .iter()
            .try_for_each(|&unit| self.unit(unit)?.flat_map(|buffer| buffer.gathered(reading)).try_for_each(how))
    }
}
