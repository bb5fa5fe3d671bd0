//! The units (embedding, layers, LM head) that each pipeline stage holds, and the bubble and activations that its
//! schedule causes.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use primus_rt_model::Recompute;
use primus_rt_runtime::Result;
use primus_rt_runtime::pipeline::{self, HeldPasses};

use super::input::PlanInput;
use super::space::{LayoutChoice, SearchSpace};
use super::unit_dry_run::UnitKind;

/// The number of micro-batches per pipeline rank at which the steady state is reached: more change neither the bubble
/// nor the activations held.
const STEADY: usize = 3;
/// The time of a forward pass, in the ticks to which the halves of a backward pass are rounded.
const TICKS: f64 = 4.0;

/// How a model's units are spread over the pipeline's stages.
pub(super) struct PipelineShape {
    /// The kinds of unit that the model has.
    pub kinds: Vec<UnitKind>,
    pub stages: Vec<StageShape>,
    pub splits_backward: bool,
}

/// The units and transfers of one pipeline stage.
#[derive(Clone, Default)]
pub(super) struct StageShape {
    /// The stage's number of units of each kind, by index into [`PipelineShape::kinds`], in the model's order.
    pub counts: Vec<(usize, f64)>,
    pub chunks: f64,
    /// The number of tensors that the stage sends for a micro-batch.
    pub sends: f64,
}

/// The cost of a pipeline schedule for some number of micro-batches.
pub(super) struct ScheduleCost {
    /// A rank's idle time in a step, in multiples of its time for one micro-batch.
    pub bubble: f64,
    /// For each rank, the passes that it holds at each moment that may be its peak.
    pub held_passes: Vec<Vec<HeldPasses>>,
}

/// Computes pipeline shapes and schedule costs, once each.
pub(super) struct PipelineCache<'a> {
    input: &'a PlanInput<'a>,
    space: &'a SearchSpace<'a>,
    shapes: HashMap<[usize; 2], Rc<PipelineShape>>,
    schedule_costs: HashMap<[usize; 6], Result<Rc<ScheduleCost>>>,
    /// The planning time spent so far, in about microseconds.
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

    /// The cost of the choice's schedule. `halves` are the times of a backward pass's two halves, as multiples of the
    /// forward pass's.
    pub fn schedule_cost(
        &mut self,
        choice: LayoutChoice,
        recompute: Recompute,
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
            let schedule = parallel.resolve_schedule(count, recompute)?;
            let idle = schedule.idle_share_at(ticks)?;
            Ok(Rc::new(ScheduleCost {
                bubble: count as f64 * idle / (1.0 - idle),
                held_passes: schedule.held_passes(),
            }))
        };
        self.schedule_costs
            .entry([pp, choice.schedule, recompute as usize, count, inputs as usize, weights as usize])
            .or_insert_with(make)
            .clone()
    }
}

fn shape(input: &PlanInput, space: &SearchSpace, choice: LayoutChoice) -> PipelineShape {
    let config = input.config;
    let parallel = space.parallel(choice);
    let holders = parallel.holders();
    let alike = input.model.first_alike(config.train.kept_in_bf16, &input.groups);
    let chunks = pipeline::balance(&input.model.unit_costs(config.data.seq_len), holders.len());
    let ends_meet = holders.first() == holders.last();
    let kind = |unit: usize| match unit.checked_sub(1).map(|layer| alike.get(layer)) {
        Some(Some(&layer)) => Some(UnitKind::Layer(layer)),
        Some(None) => (!ends_meet).then_some(UnitKind::Head),
        None => Some(if ends_meet { UnitKind::Ends } else { UnitKind::Embedding }),
    };
    let mut kinds: Vec<_> = (0..input.model.units()).filter_map(kind).collect();
    kinds.sort_unstable();
    kinds.dedup();

    let stage = |rank: usize| {
        let held = (0..holders.len()).filter(|&chunk| holders[chunk] == rank);
        let mut counts = BTreeMap::new();
        for kind in held.clone().flat_map(|chunk| chunks[chunk].clone()).filter_map(kind) {
            *counts.entry(kinds.partition_point(|&other| other < kind)).or_default() += 1.0;
        }
        let sends = holders.windows(2).filter(|pair| pair[0] != pair[1] && pair.contains(&rank)).count();
        StageShape { counts: counts.into_iter().collect(), chunks: held.count().max(1) as f64, sends: sends as f64 }
    };
    let stages = (0..choice.layout.pp).map(stage).collect();
    let splits_backward =
        parallel.resolve_schedule(choice.layout.pp, Recompute::None).is_ok_and(|schedule| schedule.splits_backward());
    PipelineShape { kinds, stages, splits_backward }
}
