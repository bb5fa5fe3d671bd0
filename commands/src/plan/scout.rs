//! Scouting: a quick look at a combination of degrees, for jobs that have too many to try all the settings of each.

use primus_rt_collectives::Layout;
use primus_rt_model::Zero;

use super::estimate::{Candidate, Estimate, Estimator};
use super::input::PlanInput;
use super::space::{LayoutChoice, SearchSpace};

/// A setting that takes this many times the best step time is given up. Recomputing only makes it slower, and a larger
/// micro-batch seldom gains that much.
const HOPELESS: f64 = 1.35;

/// Estimates a few likely settings of each combination of degrees, which takes a small part of the dry runs of all.
pub(super) struct Scout<'a, 'b> {
    pub input: &'a PlanInput<'a>,
    pub space: &'a SearchSpace<'a>,
    pub estimator: &'b mut Estimator<'a>,
    /// The best estimate of the search so far.
    pub best: Option<Estimate>,
}

impl Scout<'_, '_> {
    /// The best of the settings that were tried with these degrees.
    ///
    /// The state is sharded further only while that spares recomputation, and then over all ranks or over few. Schedules
    /// that split the backward pass are left out, since they need dry runs of their own.
    pub fn visit(&mut self, grid: Layout) -> Option<Estimate> {
        let mut choices = self.space.layouts(grid);
        let first = *choices.first()?;
        choices.retain(|&choice| choice.schedule == first.schedule || !self.estimator.splits_backward(choice));
        let shard_ranks = |choice: &LayoutChoice| self.input.ranks / grid.pp / choice.layout.replicas;
        let few = choices.iter().map(shard_ranks).filter(|&ranks| ranks >= self.input.links.node_size).min();
        let is_likely = |choice: &LayoutChoice| {
            choice.layout == first.layout || (choice.zero != Zero::One && Some(shard_ranks(choice)) == few)
        };
        choices.retain(is_likely);
        choices.sort_by_key(|choice| (choice.zero as u8, choice.layout.replicas));

        let least_recompute = self.space.recomputes().next();
        let mut found = None;
        for alike in choices.chunk_by(|a, b| (a.layout, a.zero) == (b.layout, b.zero)) {
            let Some(estimate) = self.least_recompute(alike) else { continue };
            found = Estimate::better(found, estimate);
            let recomputes = Some(estimate.candidate.recompute) != least_recompute;
            if !recomputes && (estimate.fits() || self.is_hopeless(&estimate)) {
                break;
            }
        }
        found
    }

    /// The best of `choices`, which differ only in their schedules, with the least recomputation that fits.
    fn least_recompute(&mut self, choices: &[LayoutChoice]) -> Option<Estimate> {
        let sequences = self.input.sequences(&self.space.parallel(choices[0]));
        let mut sizes = self.space.micro_batches(choices[0].layout, sequences);
        sizes.extend(self.input.config.train.micro_batch.filter(|_| sizes.is_empty()).map(|own| own.min(sequences)));
        let mut found: Option<Estimate> = None;
        for recompute in self.space.recomputes() {
            let mut last = None;
            for &micro_batch in &sizes {
                let estimate =
                    |&choice| self.estimator.estimate(Candidate { choice, micro_batch, recompute }, sequences).ok();
                let here = choices.iter().filter_map(estimate).fold(None, Estimate::better)?;
                found = Estimate::better(found, here);
                if self.is_hopeless(&here) {
                    return found;
                }
                if !here.fits() || last.replace(here.step_s).is_some_and(|last| here.step_s > 0.99 * last) {
                    break;
                }
            }
            if found.is_some_and(|found| found.fits()) {
                break;
            }
        }
        found
    }

    /// Whether `estimate` is far too slow. Under ZeRO 2 and 3 it cannot tell, since a larger micro-batch divides the
    /// traffic.
    fn is_hopeless(&self, estimate: &Estimate) -> bool {
        estimate.candidate.choice.zero == Zero::One
            && self.best.is_some_and(|best| best.fits() && estimate.step_s > HOPELESS * best.step_s)
    }
}
