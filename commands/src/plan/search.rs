//! The search over layouts: all of them or, where that would take long, those around the best so far.

use std::cmp::Ordering;

use primus_rt_collectives::Layout;
use primus_rt_kernels::Meta;
use primus_rt_runtime::train::{memory, micro_batch};
use primus_rt_runtime::{Error, Result};

use super::estimate::{Candidate, Estimate, Estimator};
use super::input::{PlanInput, blank_batch};
use super::scout::Scout;
use super::space::{LONGEST_RING, LayoutChoice, SearchSpace, degrees};
use super::{PlanOptions, exact};

/// The most ranks on which every layout is tried. Experts make several times as many layouts, each slower to try.
const RANKS_FOR_ALL: usize = 64;
const RANKS_FOR_ALL_WITH_EXPERTS: usize = 16;
/// The planning time for scouting, and then for trying the best degrees in all their settings, in about microseconds.
/// A job with few combinations of degrees gets more, so that most are tried.
const EFFORT_FOR_SCOUTING: f64 = 1.4e6;
const EFFORT: f64 = 0.6e6;
const FEW_GRIDS: usize = 256;
const EFFORT_FOR_FEW: f64 = 6e6;
/// The planning time for dry runs of whole stages: for all runners-up together, and for one candidate that needs it.
const EFFORT_FOR_EXACT: f64 = 5e5;
const MOST_FOR_ONE: f64 = 5e6;

pub(super) struct Search<'a> {
    input: &'a PlanInput<'a>,
    space: &'a SearchSpace<'a>,
    estimator: Estimator<'a>,
    /// The estimates so far. When the search ends, they are sorted with the best first.
    pub found: Vec<Estimate>,
    /// The candidate that the config runs as it stands, if it can run.
    pub configured: Option<Candidate>,
    /// The number of combinations of degrees that were scouted.
    pub scouted: usize,
    /// The number of combinations of degrees that were not tried in all their settings.
    pub untried: usize,
    /// The number of combinations of degrees in all.
    pub grids: usize,
    /// The error of the first candidate that could not run.
    pub failure: Option<Error>,
}

impl<'a> Search<'a> {
    pub fn run(input: &'a PlanInput, space: &'a SearchSpace, options: &PlanOptions) -> Result<Self> {
        let estimator = Estimator::new(input, space);
        let mut waiting = space.grids();
        // Of two settings that are equally fast, the one that is found first is listed first.
        waiting.sort_by_cached_key(|&grid| std::cmp::Reverse(distance(degrees(space.own.layout), grid)));
        let found = Vec::new();
        let grids = waiting.len();
        let mut search =
            Self { input, space, estimator, found, configured: None, scouted: 0, untried: 0, grids, failure: None };
        if space.own.layout.ring <= LONGEST_RING && space.is_legal(space.own) {
            search.try_layout(space.own);
            search.add_configured()?;
        }
        let most = if grids <= FEW_GRIDS { EFFORT_FOR_FEW } else { EFFORT };
        let few_ranks = if input.spec.has_experts() { RANKS_FOR_ALL_WITH_EXPERTS } else { RANKS_FOR_ALL };
        let tries_all = options.all || input.ranks <= few_ranks;
        if !tries_all {
            search.scout(&mut waiting);
        }
        let limit = if tries_all { f64::INFINITY } else { search.estimator.effort() + most };
        while search.estimator.effort() < limit
            && let Some(grid) = waiting.pop()
        {
            let others = space.layouts(grid).into_iter().filter(|&choice| choice != space.own);
            others.for_each(|choice| search.try_layout(choice));
        }
        search.untried = waiting.len();
        search.make_the_best_exact()?;
        Ok(search)
    }

    /// Scouts the `grids` nearest to the best so far for a while, and then sorts them all with the most promising last.
    fn scout(&mut self, grids: &mut Vec<Layout>) {
        let limit = self.estimator.effort() + EFFORT_FOR_SCOUTING;
        let best = self.found.iter().copied().fold(None, Estimate::better);
        let mut scout = Scout { input: self.input, space: self.space, estimator: &mut self.estimator, best };
        let mut scores = Vec::new();
        let mut centre = None;
        while scout.estimator.effort() < limit {
            let best = degrees(scout.best.map_or(self.space.own, |best| best.candidate.choice).layout);
            if centre.replace(best) != Some(best) {
                grids.sort_by_cached_key(|&grid| std::cmp::Reverse(distance(best, grid)));
            }
            let Some(grid) = grids.pop() else { break };
            let found = scout.visit(grid);
            scout.best = found.into_iter().fold(scout.best, Estimate::better);
            scores.push((found.map_or([f64::INFINITY; 2], |found| found.score()), grid));
        }
        self.scouted = scores.len();
        scores.sort_by(|(a, _), (b, _)| b.partial_cmp(a).unwrap_or(Ordering::Equal));
        grids.extend(scores.into_iter().map(|(_, grid)| grid));
    }

    /// Tries a layout with each `train.recompute`, and with rising micro-batches until one does not fit.
    fn try_layout(&mut self, choice: LayoutChoice) {
        let sequences = self.input.sequences(&self.space.parallel(choice));
        let sizes = self.space.micro_batches(choice.layout, sequences);
        for recompute in self.space.recomputes() {
            let mut own = self.input.config.train.micro_batch.map(|size| size.min(sequences));
            for &micro_batch in &sizes {
                own.take_if(|own| *own == micro_batch);
                if !self.try_candidate(Candidate { choice, micro_batch, recompute }, sequences) {
                    break;
                }
            }
            own.map(|micro_batch| self.try_candidate(Candidate { choice, micro_batch, recompute }, sequences));
        }
    }

    /// Estimates a candidate, and returns whether it fits in memory.
    fn try_candidate(&mut self, candidate: Candidate, sequences: usize) -> bool {
        let estimate = match self.estimator.estimate(candidate, sequences) {
            Ok(estimate) => estimate,
            Err(error) => {
                self.failure.get_or_insert(error);
                return false;
            }
        };
        self.found.push(estimate);
        estimate.fits()
    }

    /// Adds the config's own layout, with the micro-batch that training would choose.
    fn add_configured(&mut self) -> Result<()> {
        let input = self.input;
        let space = self.space;
        let recompute = self.input.config.train.recompute;
        let candidate = |micro_batch| Candidate { choice: space.own, micro_batch, recompute };
        let on_stage = |stage| exact::workload(input, space, candidate(1), stage, Meta::of(input.node.card));
        let workload = on_stage(0)?;
        let budget = input.room(space.own.layout) as f64;
        let batch = blank_batch(workload.sequences * workload.seq_len);
        let micro_batch = micro_batch::choose_for_gpu(&workload, |micro_batch| {
            let Ok(estimate) = self.estimator.estimate(candidate(micro_batch), workload.sequences) else {
                return Ok(false);
            };
            let is_clear = !(0.7..1.3).contains(&(estimate.memory.total / budget));
            if is_clear || estimate.effort_to_be_exact(input, space) > MOST_FOR_ONE {
                return Ok(estimate.memory.total <= budget);
            }
            Ok(memory::dry_run(&on_stage(estimate.stage)?, &batch, micro_batch)?.peak_memory() as f64 <= budget)
        })?;
        self.configured = Some(candidate(micro_batch));
        if !self.found.iter().any(|estimate| estimate.candidate == candidate(micro_batch)) {
            self.try_candidate(candidate(micro_batch), workload.sequences);
        }
        Ok(())
    }

    /// Replaces estimates with dry runs of whole stages: the config's own, then the best until one really fits, and
    /// then others as the planning time allows.
    fn make_the_best_exact(&mut self) -> Result<()> {
        let input = self.input;
        let space = self.space;
        self.found.sort_by(order);
        let mut left = if input.ranks == 1 { MOST_FOR_ONE } else { EFFORT_FOR_EXACT };
        // Once a sum has proved too low, the next are taken to be as far off, lest each of them need a dry run.
        let mut has_winner = false;
        let mut shortfall = 1.0_f64;
        for estimate in &mut self.found {
            let sum = estimate.memory.total;
            estimate.memory.total *= if has_winner { 1.0 } else { shortfall };
            let must = (!has_winner && estimate.fits()) || Some(estimate.candidate) == self.configured;
            let effort = if must || left > 0.0 { estimate.effort_to_be_exact(input, space) } else { f64::INFINITY };
            left -= effort;
            if left >= 0.0 || (must && effort <= MOST_FOR_ONE) {
                estimate.make_exact(input, space)?;
                shortfall = shortfall.max(estimate.memory.total / sum);
            }
            has_winner |= estimate.fits();
        }
        self.found.sort_by(order);
        Ok(())
    }
}

fn order(a: &Estimate, b: &Estimate) -> Ordering {
    b.fits().cmp(&a.fits()).then(a.step_s.total_cmp(&b.step_s))
}

/// How far apart two sets of degrees are, by their log ratios. Of two equally far, the one with lower degrees is
/// nearer.
fn distance(from: [usize; 5], to: Layout) -> u64 {
    let factor = |(from, to): (usize, usize)| 1e3 * (to as f64 / from as f64).ln().abs() + (to as f64).ln();
    from.into_iter().zip(degrees(to)).map(factor).sum::<f64>() as u64
}
