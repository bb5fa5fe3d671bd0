//! What each rank of a pipeline holds, and how its schedule runs.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use super::rig::Part;
use super::space::{Choice, Space};
use super::subject::Subject;
use crate::Result;
use crate::schedule::{self, Holding};

/// Past this many micro-batches for each chunk of the model, more change neither the wait nor what is held.
const STEADY: usize = 3;
/// The halves of a backward pass are timed in such parts of a forward pass.
const TICKS: f64 = 4.0;

pub(super) struct Pipeline {
    /// The kinds of blocks that there are.
    pub parts: Vec<Part>,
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
pub(super) struct Flow {
    /// A rank's wait in a step, in the times that it takes for one of them.
    pub bubble: f64,
    /// For each rank, the moments at which it may hold most.
    pub holdings: Vec<Vec<Holding>>,
}

pub(super) struct Pipelines<'a> {
    subject: &'a Subject<'a>,
    space: &'a Space<'a>,
    shapes: HashMap<[usize; 2], Rc<Pipeline>>,
    flows: HashMap<[usize; 5], Result<Rc<Flow>>>,
    /// As that of the probes.
    pub effort: f64,
}

impl<'a> Pipelines<'a> {
    pub fn new(subject: &'a Subject, space: &'a Space) -> Self {
        Self { subject, space, shapes: HashMap::new(), flows: HashMap::new(), effort: 0.0 }
    }

    pub fn shape(&mut self, choice: Choice) -> Rc<Pipeline> {
        let make = || Rc::new(shape(self.subject, self.space, choice));
        self.shapes.entry([choice.layout.pp, choice.schedule]).or_insert_with(make).clone()
    }

    /// `halves` are the times of a backward pass's two halves, as multiples of the forward's.
    pub fn flow(&mut self, choice: Choice, micro_batches: usize, halves: [f64; 2]) -> Result<Rc<Flow>> {
        let pp = choice.layout.pp;
        let count = micro_batches.min(STEADY * pp + micro_batches % pp);
        let [inputs, weights] = halves.map(|half| (half * TICKS).round() as u64);
        let ticks = [TICKS as u64, inputs, weights];
        let make = || {
            let parallel = self.space.parallel(choice);
            self.effort += 0.5 * (pp * parallel.virtual_stages * count) as f64;
            let schedule = parallel.resolve_schedule(count)?;
            let idle = schedule.idle_share_at(ticks)?;
            Ok(Rc::new(Flow { bubble: count as f64 * idle / (1.0 - idle), holdings: schedule.holdings() }))
        };
        self.flows.entry([pp, choice.schedule, count, inputs as usize, weights as usize]).or_insert_with(make).clone()
    }
}

fn shape(subject: &Subject, space: &Space, choice: Choice) -> Pipeline {
    let (config, parallel) = (subject.config, space.parallel(choice));
    let (holders, alike) = (parallel.holders(), subject.spec.first_alike(config.train.kept_in_bf16));
    let chunks = schedule::balance(&subject.model.unit_costs(config.data.seq_len), holders.len());
    let ends_meet = holders.first() == holders.last();
    let part = |block: usize| match block.checked_sub(1).map(|layer| alike.get(layer)) {
        Some(Some(&layer)) => Some(Part::Layer(layer)),
        Some(None) => (!ends_meet).then_some(Part::Head),
        None => Some(if ends_meet { Part::Ends } else { Part::Embedding }),
    };
    let mut parts: Vec<_> = (0..subject.model.units()).filter_map(part).collect();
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
    Pipeline { parts, stages, splits_backward }
}
