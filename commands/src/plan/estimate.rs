//! A step's time, memory and traffic, added up from those of the model's units: the embedding, layers and LM head.

use primus_rt_collectives::{Axis, Layout, Links};
use primus_rt_model::Recompute;
use primus_rt_runtime::Result;
use primus_rt_runtime::pipeline::HeldPasses;

use super::input::PlanInput;
use super::pipeline::{PipelineCache, StageShape};
use super::probe::{PassCost, PassSettings, Probes, StateCost};
use super::space::{LayoutChoice, SearchSpace};
use super::usage::{BytesSent, Time};

/// The allocator's fragmentation, as a share of the state of a unit that is gathered and freed again.
const GAPS: f64 = 0.3;

/// One way to run the config.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Candidate {
    pub choice: LayoutChoice,
    pub micro_batch: usize,
    pub recompute: Recompute,
}

/// The predicted cost of a candidate's step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Estimate {
    pub candidate: Candidate,
    pub step_s: f64,
    /// The pipeline bubble: the share of the step for which the mean stage waits for the others.
    pub bubble: f64,
    /// The most bytes that any stage's rank sends out of its node.
    pub network_bytes: f64,
    /// The pipeline stage that needs most memory. The fields below are that stage's.
    pub stage: usize,
    pub memory: Memory,
    /// The bytes that the driver and NCCL leave for tensors.
    pub room: f64,
    pub sent: BytesSent,
    /// The number of kernel launches for one micro-batch.
    pub launches: f64,
    /// Whether `memory` and `sent` have since been taken from dry runs of the whole stage.
    pub is_exact: bool,
}

impl Estimate {
    pub fn fits(&self) -> bool {
        self.memory.total <= self.room
    }

    /// The key by which a search prefers estimates. Where nothing fits, the way on is towards less memory.
    pub fn score(&self) -> [f64; 2] {
        if self.fits() { [0.0, self.step_s] } else { [1.0, self.memory.total] }
    }

    /// The better of the `best` so far and a `new` estimate.
    pub fn better(best: Option<Self>, new: Self) -> Option<Self> {
        best.filter(|best| best.score() <= new.score()).or(Some(new))
    }
}

/// A rank's memory, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Memory {
    pub weights: f64,
    pub optimizer: f64,
    pub activations: f64,
    pub total: f64,
}

/// Estimates candidates, and caches the dry runs and schedules that they share.
pub(super) struct Estimator<'a> {
    input: &'a PlanInput<'a>,
    probes: Probes<'a>,
    pipelines: PipelineCache<'a>,
    /// The last layout, and its [`PlanInput::room`]. A search tries many candidates of each layout in a row.
    room: (Layout, u64),
    own_effort: f64,
}

/// The cost of each kind of unit under one candidate, from which a stage's figures are summed.
struct CandidateCost<'a> {
    input: &'a PlanInput<'a>,
    layout: Layout,
    costs: Vec<(PassCost, StateCost)>,
    micro_batches: f64,
    /// The number of micro-batches, with a short last one counted as a fraction.
    whole_micro_batches: f64,
}

impl<'a> Estimator<'a> {
    pub fn new(input: &'a PlanInput, space: &'a SearchSpace) -> Self {
        let room = (space.own.layout, input.room(space.own.layout));
        Self { input, probes: Probes::new(input), pipelines: PipelineCache::new(input, space), room, own_effort: 0.0 }
    }

    /// The planning time spent so far, in about microseconds.
    pub fn effort(&self) -> f64 {
        self.probes.effort + self.pipelines.effort + self.own_effort
    }

    /// Whether the choice's schedule runs the weight gradients apart.
    pub fn splits_backward(&mut self, choice: LayoutChoice) -> bool {
        self.pipelines.shape(choice).splits_backward
    }

    /// Estimates a step in which each data-parallel rank takes this many `sequences`.
    pub fn estimate(&mut self, candidate: Candidate, sequences: usize) -> Result<Estimate> {
        let Candidate { choice: choice @ LayoutChoice { layout, zero, .. }, micro_batch, recompute } = candidate;
        let pipeline = self.pipelines.shape(choice);
        let count = sequences.div_ceil(micro_batch);
        self.own_effort += 2.0 + layout.pp as f64 / 8.0;
        let of = PassSettings { micro_batch, recompute, splits_backward: pipeline.splits_backward };
        let micro_batches = count as f64;
        let whole_micro_batches = sequences as f64 / micro_batch as f64;
        let cost = |&kind| {
            let mut passes = self.probes.passes(kind, layout, of)?;
            // The experts' counts take as many bytes in a short last micro-batch as in a whole one.
            if layout.ep > 1 && !sequences.is_multiple_of(micro_batch) {
                let last =
                    self.probes.passes(kind, layout, PassSettings { micro_batch: sequences % micro_batch, ..of })?;
                passes.sent = (passes.sent * (micro_batches - 1.0) + last.sent) * whole_micro_batches.recip();
            }
            Ok((passes, self.probes.state(kind, layout, zero, recompute)?))
        };
        let costs = pipeline.kinds.iter().map(cost).collect::<Result<_>>()?;
        let sum = CandidateCost { input: self.input, layout, costs, micro_batches, whole_micro_batches };

        let stages = &pipeline.stages;
        let halves = if pipeline.splits_backward { sum.halves(&stages[stages.len() / 2]) } else { [1.0; 2] };
        let schedule_cost = self.pipelines.schedule_cost(choice, recompute, count, halves)?;
        let times: Vec<_> = stages.iter().map(|stage| sum.seconds(stage)).collect();
        let busy = || times.iter().map(|[micro_batch_s, rest_s]| micro_batches * micro_batch_s + rest_s);
        let mean = |total: f64| total / stages.len() as f64;
        let step_s = busy().fold(0.0, f64::max) + schedule_cost.bubble * mean(times.iter().map(|times| times[0]).sum());
        let bubble = 1.0 - mean(busy().sum()) / step_s;

        let memories =
            stages.iter().zip(&schedule_cost.held_passes).map(|(stage, held_passes)| sum.memory(stage, held_passes));
        let (stage, memory) = memories.enumerate().max_by(|a, b| a.1.total.total_cmp(&b.1.total)).unwrap_or_default();
        let sent = sum.sent(&stages[stage]);
        let launches = sum.passes(&stages[stage]).launches;
        if self.room.0 != layout {
            self.room = (layout, self.input.room(layout));
        }
        let room = self.room.1 as f64;
        let network_bytes = stages.iter().map(|stage| sum.network_bytes(stage)).fold(0.0, f64::max);
        Ok(Estimate { candidate, step_s, bubble, network_bytes, stage, memory, room, sent, launches, is_exact: false })
    }
}

impl CandidateCost<'_> {
    fn over<T>(&self, stage: &StageShape, figure: impl Fn(&PassCost, &StateCost) -> T) -> T
    where
        T: Default + std::ops::Add<Output = T> + std::ops::Mul<f64, Output = T>,
    {
        let term = |&(kind, count): &(usize, f64)| figure(&self.costs[kind].0, &self.costs[kind].1) * count;
        stage.counts.iter().map(term).fold(T::default(), |sum, term| sum + term)
    }

    fn passes(&self, stage: &StageShape) -> Time {
        self.over(stage, |passes, _| passes.forward + passes.backward)
    }

    /// The times of the input-gradient and weight-gradient passes, as multiples of the forward pass's.
    fn halves(&self, stage: &StageShape) -> [f64; 2] {
        let forward = self.over(stage, |passes, _| passes.forward).seconds();
        let inputs = self.over(stage, |passes, _| passes.backward - passes.weights).seconds();
        [inputs, self.over(stage, |passes, _| passes.weights).seconds()].map(|half| (half / forward).clamp(0.25, 8.0))
    }

    /// A stage's time for each micro-batch, and for the rest of a step.
    fn seconds(&self, stage: &StageShape) -> [f64; 2] {
        let Some(&(first, _)) = stage.counts.first() else { return [0.0; 2] };
        let first = &self.costs[first];
        let passes = self.passes(stage);
        let each = self.over(stage, |_, state| state.per_micro_batch.0);
        let once = self.over(stage, |_, state| state.per_step.0);
        let passes = Time { host_s: passes.host_s, ..passes * (self.whole_micro_batches / self.micro_batches) };
        let computing = (passes + Time { waiting_s: 0.0, ..each }).seconds();

        // A stage's first unit is the last to be reduced and the first to be gathered, with nothing to hide behind.
        // Without a pipeline, that is so only between steps.
        let StateCost { per_micro_batch, per_step, .. } = first.1;
        let in_pipeline = self.layout.pp > 1;
        let turning = per_micro_batch.0.waiting_s;
        let (each_s, room) = self.overlap(computing, each.waiting_s, if in_pipeline { turning / 2.0 } else { 0.0 });
        let crossing = self.crossing_replicas(self.over(stage, |_, state| state.per_step.1));
        let exposed = per_step.0.waiting_s + self.crossing_replicas(per_step.1);
        let once_s = self.overlap(room, once.waiting_s + crossing, exposed).0;
        let once_s = once_s + if in_pipeline { 0.0 } else { turning.min(each.waiting_s - each_s) };

        let hop = self.hop_seconds(first.0.boundary);
        let micro_batch_s = (computing + each_s + hop * stage.sends.min(2.0)).max(hop * stage.sends);
        [micro_batch_s, Time { waiting_s: 0.0, ..once }.seconds() + once_s]
    }

    /// Overlaps `transfers` seconds of communication, but for the `exposed` ones, with `room` seconds of computation.
    /// Returns the time that they add, and the computation that is left for other transfers to overlap.
    fn overlap(&self, room: f64, transfers: f64, exposed: f64) -> (f64, f64) {
        // In one queue, the next collective of a pass waits for the transfer, and the pass for that.
        let is_queued = self.input.links.has_one_queue && self.layout.communicates_in_passes();
        let can_hide = if self.input.config.parallel.overlap && !is_queued { transfers - exposed } else { 0.0 };
        let hidden = can_hide.clamp(0.0, room);
        (transfers - (1.0 - Links::INTERFERENCE) * hidden, room - hidden)
    }

    fn hop_seconds(&self, bytes: f64) -> f64 {
        if self.layout.pp == 1 { 0.0 } else { self.input.links.hop_seconds(self.pipeline_spread(), bytes as u64) }
    }

    fn crossing_replicas(&self, mut sent: BytesSent) -> f64 {
        let bytes = *sent.along(Some(Axis::Replicas)) * self.more_replicas();
        self.input.links.ring_seconds(self.replicas_spread(), bytes as u64)
    }

    /// The number of a pipeline's ranks, and how many of them share a node.
    fn pipeline_spread(&self) -> [usize; 2] {
        self.input.links.spread(self.layout.pp, |stage| stage * (self.input.ranks / self.layout.pp))
    }

    /// The number of a shard's replicas, and how many of them share a node.
    fn replicas_spread(&self) -> [usize; 2] {
        let Layout { replicas, pp, .. } = self.layout;
        self.input.links.spread(replicas, |replica| replica * (self.input.ranks / pp / replicas))
    }

    /// The ratio of the bytes that an all-reduce sends across the layout's replicas to those across a probe's two
    /// replicas.
    fn more_replicas(&self) -> f64 {
        2.0 - 2.0 / self.layout.replicas as f64
    }

    fn memory(&self, stage: &StageShape, held_passes: &[HeldPasses]) -> Memory {
        let weights = self.over(stage, |_, state| state.weights);
        let optimizer = self.over(stage, |_, state| state.optimizer);
        let kept = self.over(stage, |passes, _| passes.kept);
        let deferred = self.over(stage, |passes, _| passes.kept_for_weights);
        let held = |held: &HeldPasses| held.passes as f64 * kept + held.weight_passes as f64 * deferred;
        let activations = held_passes.iter().map(held).fold(0.0, f64::max) / stage.chunks;
        // While one unit is in use, the next one's weights arrive, or the last one's gradients leave.
        let scratch = |&(kind, count): &(usize, f64)| {
            self.costs[kind].0.scratch + self.costs[kind].1.scratch * (count.min(2.0) + GAPS)
        };
        let p2p_buffers = stage.sends.min(2.0) * 2.0 * self.costs[0].0.boundary;
        let total =
            weights + optimizer + activations + p2p_buffers + stage.counts.iter().map(scratch).fold(0.0, f64::max);
        Memory { weights, optimizer, activations, total }
    }

    fn sent(&self, stage: &StageShape) -> BytesSent {
        let mut sent = self.over(stage, |passes, state| self.in_a_step(passes, state, |sent| sent));
        *sent.along(Some(Axis::Replicas)) *= self.more_replicas();
        *sent.along(Some(Axis::Pp)) += self.pipeline_bytes(stage);
        sent
    }

    /// What a rank of the stage sends out of its node. Probes have neither the layout's pipeline nor all its replicas.
    fn network_bytes(&self, stage: &StageShape) -> f64 {
        let [replicas, local] = self.replicas_spread();
        let crossing = if local < replicas { self.more_replicas() / local as f64 } else { 0.0 };
        let leaving = |mut sent: BytesSent| sent.network + *sent.along(Some(Axis::Replicas)) * crossing;
        let [pp, local] = self.pipeline_spread();
        let between_stages = if local < pp { self.pipeline_bytes(stage) } else { 0.0 };
        self.over(stage, |passes, state| self.in_a_step(passes, state, leaving)) + between_stages
    }

    /// A figure of one unit's traffic, summed over a step.
    fn in_a_step<T>(&self, passes: &PassCost, state: &StateCost, figure: impl Fn(BytesSent) -> T) -> T
    where
        T: std::ops::Add<Output = T> + std::ops::Mul<f64, Output = T>,
    {
        figure(passes.sent) * self.whole_micro_batches
            + figure(state.per_micro_batch.1) * self.micro_batches
            + figure(state.per_step.1)
    }

    fn pipeline_bytes(&self, stage: &StageShape) -> f64 {
        stage.sends * self.costs[0].0.boundary * self.whole_micro_batches
    }
}
