//! What each rank of a pipeline holds, and how its schedule runs.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use primus_rt_runtime::Result;
use primus_rt_runtime::pipeline::{self, HeldPasses};

use super::input::PlanInput;
use super::space::{LayoutChoice, SearchSpace};
use super::unit_dry_run::UnitKind;

/// Past this many micro-batches for each chunk of the model, more change neither the wait nor what is held.
const STEADY: usize = 3;
/// The halves of a backward pass are timed in such parts of a forward pass.
const TICKS: f64 = 4.0;

pub(super) struct PipelineShape {
    /// The kinds of blocks that there are.
    pub parts: Vec<UnitKind>,
    pub stages: Vec<StageShape>,
    pub splits_backward: bool,
}

#[derive(Clone, Default)]
pub(super) struct StageShape {
    /// How many it has of each kind, by its place among the pipeline's parts. The first comes first in the model.
    pub counts: Vec<(usize, f64)>,
    pub chunks: f64,
    /// The tensors that it sends for a micro-batch.
    pub sends: f64,
}

/// A schedule for some number of micro-batches.
pub(super) struct ScheduleCost {
    /// A rank's wait in a step, in the times that it takes for one of them.
    pub bubble: f64,
    /// For each rank, the moments at which it may hold most.
    pub held_passes: Vec<Vec<HeldPasses>>,
}

pub(super) struct PipelineCache<'a> {
    input: &'a PlanInput<'a>,
    space: &'a SearchSpace<'a>,
    shapes: HashMap<[usize; 2], Rc<PipelineShape>>,
    schedule_costs: HashMap<[usize; 5], Result<Rc<ScheduleCost>>>,
    /// As that of the probes.
    pub effort: f64,
}

impl<'a> PipelineCache<'a> {
    pub fn new(input: &'a PlanInput, space: &'a SearchSpace) -> Self {
        Self { input, space, shapes: HashMap::new(), schedule_costs: HashMap::new(), effort: 0.0 }
    }

    pub fn shape(&mut self, choice: LayoutChoice) -> Rc<PipelineShape> {
        let make = || Rc::new(shape(self.input, self.space, choice));
        self.shapes.entry([choice.layout.pp, choice.schedule]).or_insert_with(make).clone()
    }

    /// `halves` are the times of a backward pass's two halves, as multiples of the forward's.
    pub fn schedule_cost(
        &mut self,
        choice: LayoutChoice,
        micro_batches: usize,
        halves: [f64; 2],
    ) -> Result<Rc<ScheduleCost>> {
        let pp = choice.layout.pp;
        let count = micro_batches.min(STEADY * pp + micro_batches % pp);
        let [inputs, weights] = halves.map(|half| (half * TICKS).round() as u64);
        let ticks = [TICKS as u64, inputs, weights];
        let make = || {
            let parallel = self.space.parallel(choice);
            self.effort += 0.5 * (pp * parallel.virtual_stages * count) as f64;
            let schedule = parallel.resolve_schedule(count)?;
            let idle = schedule.idle_share_at(ticks)?;
            Ok(Rc::new(ScheduleCost {
                bubble: count as f64 * idle / (1.0 - idle),
                held_passes: schedule.held_passes(),
            }))
        };
        self.schedule_costs
            .entry([pp, choice.schedule, count, inputs as usize, weights as usize])
            .or_insert_with(make)
            .clone()
    }
}

fn shape(input: &PlanInput, space: &SearchSpace, choice: LayoutChoice) -> PipelineShape {
    let (config, parallel) = (input.config, space.parallel(choice));
    let (holders, alike) = (parallel.holders(), input.spec.first_alike(config.train.kept_in_bf16));
    let chunks = pipeline::balance(&input.model.unit_costs(config.data.seq_len), holders.len());
    let ends_meet = holders.first() == holders.last();
    let part = |unit: usize| match unit.checked_sub(1).map(|layer| alike.get(layer)) {
        Some(Some(&layer)) => Some(UnitKind::Layer(layer)),
        Some(None) => (!ends_meet).then_some(UnitKind::Head),
        None => Some(if ends_meet { UnitKind::Ends } else { UnitKind::Embedding }),
    };
    let mut parts: Vec<_> = (0..input.model.units()).filter_map(part).collect();
    parts.sort_unstable();
    parts.dedup();

    let stage = |rank: usize| {
        let (held, mut counts) = ((0..holders.len()).filter(|&chunk| holders[chunk] == rank), BTreeMap::new());
        for part in held.clone().flat_map(|chunk| chunks[chunk].clone()).filter_map(part) {
            *counts.entry(parts.partition_point(|&other| other < part)).or_default() += 1.0;
        }
        let sends = holders.windows(2).filter(|pair| pair[0] != pair[1] && pair.contains(&rank)).count();
        StageShape { counts: counts.into_iter().collect(), chunks: held.count().max(1) as f64, sends: sends as f64 }
    };
    let stages = (0..choice.layout.pp).map(stage).collect();
    let splits_backward = parallel.resolve_schedule(choice.layout.pp).is_ok_and(|schedule| schedule.splits_backward());
    PipelineShape { parts, stages, splits_backward }
}
