//! The settings that a plan may choose among.

use primus_rt_collectives::Layout;
use primus_rt_data::MAX_TOKENS_PER_RANK;
use primus_rt_model::{Recompute, Zero};
use primus_rt_runtime::config::{Parallel, RECOMPUTE, ZERO_LEVELS};
use primus_rt_runtime::pipeline::ScheduleKind;
use primus_rt_runtime::setup::{LayoutConstraints, divisors};
use primus_rt_runtime::train::micro_batch;

use super::input::PlanInput;

/// The highest `parallel.ring` that a plan tries, since a dry run follows each hop round the ring.
pub(super) const LONGEST_RING: usize = 1024;
const VIRTUAL_STAGES: [usize; 3] = [2, 3, 4];

/// The keys of a [`Parallel`] that a plan chooses, in a form that is cheap to copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LayoutChoice {
    pub layout: Layout,
    /// An index into [`SearchSpace::schedules`].
    pub schedule: usize,
    pub zero: Zero,
}

/// The layouts, micro-batches and `train.recompute` settings that a config and its `--set` options leave open.
pub(super) struct SearchSpace<'a> {
    input: &'a PlanInput<'a>,
    /// The keys that `--set` gave.
    fixed: Vec<&'a str>,
    /// Each schedule with its virtual stages, and the config's other keys. The first is the default.
    schedules: Vec<Parallel>,
    /// The config's layout.
    pub own: LayoutChoice,
}

impl<'a> SearchSpace<'a> {
    pub fn new(input: &'a PlanInput, assignments: &'a [String]) -> Self {
        let own = &input.config.parallel;
        let built_in = [(ScheduleKind::OneForwardOneBackward, 1), (ScheduleKind::ZeroBubble, 1)].into_iter();
        let built_in = built_in.chain(VIRTUAL_STAGES.map(|stages| (ScheduleKind::Interleaved, stages)));
        let mut schedules = Vec::from_iter(built_in.map(|(kind, stages)| scheduled(own, kind, stages)));
        let is_own =
            |other: &Parallel| other.schedule.name == own.schedule.name && other.virtual_stages == own.virtual_stages;
        let schedule = schedules.iter().position(is_own).unwrap_or_else(|| {
            schedules.push(own.clone());
            schedules.len() - 1
        });
        let fixed = assignments.iter().filter_map(|text| Some(text.split_once('=')?.0.trim())).collect();
        Self { input, fixed, schedules, own: LayoutChoice { layout: own.layout, schedule, zero: own.zero } }
    }

    pub fn parallel(&self, LayoutChoice { layout, schedule, zero }: LayoutChoice) -> Parallel {
        let mut parallel = self.schedules[schedule].clone();
        parallel.layout = layout;
        parallel.zero = zero;
        parallel
    }

    pub fn constraints(&self) -> LayoutConstraints<'_> {
        let PlanInput { ranks, config, model, .. } = self.input;
        LayoutConstraints { ranks: *ranks, global_batch: config.data.global_batch, model: Some(model) }
    }

    /// Whether training accepts the layout.
    pub fn is_legal(&self, choice: LayoutChoice) -> bool {
        let parallel = self.parallel(choice);
        let tokens = || self.input.sequences(&parallel) * self.input.config.data.seq_len;
        self.constraints().faults(&parallel).is_empty() && tokens() <= MAX_TOKENS_PER_RANK
    }

    /// Whether the search must keep the config's value of any key of the layout.
    pub fn fixes_layout_keys(&self) -> bool {
        let keys = ["tp", "pp", "schedule", "virtual_stages", "ulysses", "ring", "ep", "replicas", "zero"];
        keys.into_iter().any(|key| self.is_fixed("parallel", key))
    }

    /// The combinations of degrees that may be legal, with one replica. The tests here only spare [`Self::is_legal`]
    /// some work.
    pub fn grids(&self) -> Vec<Layout> {
        let PlanInput { ranks, model, config, .. } = self.input;
        let own = self.own.layout;
        let cuts = |tp, ulysses, ep| model.faults(&grid([tp, 1, ulysses, 1, ep])).is_empty();
        let eps: Vec<_> = self.degrees("ep", own.ep, *ranks).filter(|&ep| cuts(1, 1, ep)).collect();
        let mut grids = Vec::new();
        for tp in self.degrees("tp", own.tp, *ranks).filter(|&tp| cuts(tp, 1, 1)) {
            for ulysses in self.degrees("ulysses", own.ulysses, ranks / tp).filter(|&ulysses| cuts(tp, ulysses, 1)) {
                for pp in self.degrees("pp", own.pp, ranks / tp / ulysses).filter(|&pp| pp <= model.units()) {
                    let rest = ranks / tp / ulysses / pp;
                    let is_possible =
                        |&ring: &usize| config.data.global_batch.is_multiple_of(rest / ring) && ring <= LONGEST_RING;
                    for ring in self.degrees("ring", own.ring, rest).filter(is_possible) {
                        let eps = eps.iter().filter(|&&ep| (rest * ulysses).is_multiple_of(ep));
                        grids.extend(eps.map(|&ep| grid([tp, pp, ulysses, ring, ep])));
                    }
                }
            }
        }
        grids
    }

    /// The legal layouts with these degrees. Layouts that differ only in a key without effect are listed once.
    pub fn layouts(&self, grid: Layout) -> Vec<LayoutChoice> {
        let holders = self.input.ranks / grid.tp / grid.pp;
        let is_legal = |&schedule: &usize| self.is_legal(LayoutChoice { layout: grid, schedule, zero: Zero::One });
        let schedules = Vec::from_iter(self.schedules_of(grid).filter(is_legal));
        let mut choices = Vec::new();
        for replicas in self.degrees("replicas", self.own.layout.replicas, holders / grid.ep) {
            let mut layout = grid;
            layout.replicas = replicas;
            let levels = match holders > replicas || (self.input.spec.has_experts() && grid.tp > 1) {
                _ if self.is_fixed("parallel", "zero") => &[self.own.zero][..],
                true => &ZERO_LEVELS,
                false => &[Zero::One],
            };
            for &schedule in &schedules {
                choices.extend(levels.iter().map(|&zero| LayoutChoice { layout, schedule, zero }));
            }
        }
        choices
    }

    pub fn recomputes(&self) -> impl Iterator<Item = Recompute> + use<> {
        let only = self.is_fixed("train", "recompute").then_some(self.input.config.train.recompute);
        RECOMPUTE.into_iter().map(|(_, recompute)| recompute).filter(move |&other| only.is_none_or(|own| own == other))
    }

    /// The micro-batches to try, rising by about a factor of two for as long as that may gain speed. The config's own
    /// is not among them.
    pub fn micro_batches(&self, layout: Layout, sequences: usize) -> Vec<usize> {
        if self.is_fixed("train", "micro_batch") && self.input.config.train.micro_batch.is_some() {
            return Vec::new();
        }
        let most = micro_batch::most_useful_on_gpu(layout, self.input.config.data.seq_len).clamp(1, sequences);
        let doubling = std::iter::successors(Some(1), |&size| (size < most).then(|| most.min(2 * size)));
        let mut sizes: Vec<_> = doubling.map(|size| micro_batch::even_cut(sequences, size)).collect();
        // One rank has few settings, so it can afford more.
        sizes.extend((1..most).filter(|&size| self.input.ranks == 1 && sequences.is_multiple_of(size)));
        sizes.sort_unstable();
        sizes.dedup();
        sizes
    }

    fn schedules_of(&self, grid: Layout) -> impl Iterator<Item = usize> {
        let pp = grid.pp;
        let own = &self.schedules[self.own.schedule];
        let [by_name, by_stages] = ["schedule", "virtual_stages"].map(|key| self.is_fixed("parallel", key));
        let for_one_stage = if by_name || by_stages { self.own.schedule } else { 0 };
        (0..self.schedules.len()).filter(move |&index| {
            let other = &self.schedules[index];
            (pp > 1 || index == for_one_stage)
                && (!by_name || other.schedule.name == own.schedule.name)
                && (!by_stages || other.virtual_stages == own.virtual_stages)
        })
    }

    /// The divisors of `ranks` that `parallel.KEY` may be.
    fn degrees(&self, key: &str, own: usize, ranks: usize) -> impl Iterator<Item = usize> + use<> {
        let is_fixed = self.is_fixed("parallel", key);
        divisors(ranks).filter(move |&degree| !is_fixed || degree == own)
    }

    fn is_fixed(&self, table: &str, key: &str) -> bool {
        self.fixed.iter().any(|&fixed| fixed == table || fixed.split_once('.') == Some((table, key)))
    }
}

pub(super) fn scheduled(parallel: &Parallel, kind: ScheduleKind, virtual_stages: usize) -> Parallel {
    let mut parallel = parallel.clone();
    parallel.schedule = kind.into();
    parallel.virtual_stages = virtual_stages;
    parallel
}

pub(super) fn grid([tp, pp, ulysses, ring, ep]: [usize; 5]) -> Layout {
    let mut layout = Layout::default();
    layout.tp = tp;
    layout.pp = pp;
    layout.ulysses = ulysses;
    layout.ring = ring;
    layout.ep = ep;
    layout
}

pub(super) fn degrees(Layout { tp, pp, ulysses, ring, ep, .. }: Layout) -> [usize; 5] {
    [tp, pp, ulysses, ring, ep]
}
