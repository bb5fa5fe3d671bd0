//! FSDP prefetch: while one unit (the embedding, a layer or the LM head) computes, the next one's weights are
//! all-gathered.

use super::all_gather::Weights;
use super::{ShardedParams, WeightUse};
use crate::error::Result;

/// Some units, and the GEMMs that are about to read their weights.
type Units<'a> = (&'a [usize], WeightUse);

impl ShardedParams {
    /// All-gathers the weights of the units that run `now`, and starts the all-gather of those that run `next`.
    ///
    /// Under ZeRO 3 it first frees the gathered weights of all other units. Under ZeRO 1 and 2, weights stay gathered
    /// until the next update.
    pub(crate) fn unshard_and_prefetch(&mut self, now: Units, next: Units) -> Result<()> {
        for (unit, buffers) in self.units.iter_mut().enumerate() {
            if !now.0.contains(&unit) && !next.0.contains(&unit) {
                buffers.values_mut().flat_map(|buffer| buffer.gathered(WeightUse::Both)).for_each(Weights::reshard);
            }
        }
        self.for_each_gathered(now, Weights::unshard)?;
        self.for_each_gathered(next, Weights::prefetch)?;
        for &unit in now.0 {
            let mut copies = self.unit_mut(unit)?.values_mut().filter_map(|buffer| buffer.fp8.as_mut());
            copies.try_for_each(|fp8| fp8.prepare(now.1))?;
        }
        Ok(())
    }

    /// Frees all weights that ZeRO 3 has gathered, as a pass through other units would.
    pub fn release(&mut self) -> Result<()> {
        self.unshard_and_prefetch((&[], WeightUse::Both), (&[], WeightUse::Both))
    }

    fn for_each_gathered(&mut self, (units, weight_use): Units, action: fn(&mut Weights) -> Result<()>) -> Result<()> {
        for &unit in units {
            self.unit_mut(unit)?.values_mut().flat_map(|buffer| buffer.gathered(weight_use)).try_for_each(action)?;
        }
        Ok(())
    }
}
