//! Small dry runs of a model's parts, which many layouts share.
//!
//! What a part's passes cost does not depend on how its state is sharded, nor the reverse, so they are measured apart.

use std::collections::HashMap;

use primus_rt_collectives::{Axis, Layout};
use primus_rt_model::{Purpose, Recompute, Zero};

use super::rig::{Part, Rig, Setting};
use super::space::grid;
use super::subject::Subject;
use super::tally::{Sent, Time};
use crate::Result;

const ACTIVATION_AXES: &[Axis] = &[Axis::Tp, Axis::Ulysses, Axis::Ring, Axis::Context, Axis::Ep];

/// One micro-batch through one part. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Passes {
    pub forward: Time,
    pub backward: Time,
    /// The share of the backward that is put off, if it is split.
    pub weights: Time,
    pub sent: Sent,
    /// What the forward leaves for the backward, and what that leaves for its second half.
    pub kept: f64,
    pub kept_for_weights: f64,
    /// What a pass needs besides, for a while.
    pub scratch: f64,
    pub boundary: f64,
}

/// One part's weights, gradients and optimizer. Its waits are for whole collectives, as if nothing overlapped them.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct State {
    pub weights: f64,
    pub optimizer: f64,
    /// What is gathered, or not yet reduced, while the part is in use.
    pub scratch: f64,
    /// Beyond what its [`Passes`] have.
    pub per_micro_batch: (Time, Sent),
    pub per_step: (Time, Sent),
}

#[derive(Clone, Copy)]
pub(super) struct PassesOf {
    pub micro_batch: usize,
    pub recompute: Recompute,
    pub splits_backward: bool,
}

pub(super) struct Probes<'a> {
    subject: &'a Subject<'a>,
    /// For each layer, whether it has experts.
    routes: Vec<bool>,
    passes: HashMap<(Part, [usize; 7]), Result<Passes>>,
    states: HashMap<(Part, [usize; 6]), Result<State>>,
    /// About the microseconds that they have taken. It is counted, so that a plan is the same on every host.
    pub effort: f64,
}

impl<'a> Probes<'a> {
    pub fn new(subject: &'a Subject) -> Self {
        let routes = subject.spec.layers_with_experts().collect();
        Self { subject, routes, passes: HashMap::new(), states: HashMap::new(), effort: 0.0 }
    }

    pub fn passes(&mut self, part: Part, layout: Layout, mut of: PassesOf) -> Result<Passes> {
        let (Layout { tp, ulysses, ring, .. }, ep) = (layout, self.ep(part, layout));
        if !matches!(part, Part::Layer(_)) {
            of.recompute = Recompute::None;
        }
        let key = (part, [tp, ulysses, ring, ep, of.micro_batch, of.recompute as usize, of.splits_backward.into()]);
        if let Some(known) = self.passes.get(&key) {
            return known.clone();
        }
        let passes = self.measure_passes(part, grid([tp, 1, ulysses, ring, ep]), of);
        self.passes.entry(key).or_insert(passes).clone()
    }

    /// With two replicas, if `layout` has any more than one.
    pub fn state(&mut self, part: Part, layout: Layout, zero: Zero, recompute: Recompute) -> Result<State> {
        // A layer that runs again also reads its weights as the forward does, which ZeRO 3 may have to gather apart.
        let recompute = if (zero, recompute) == (Zero::Three, Recompute::Full) { recompute } else { Recompute::None };
        let (mut small, shards) = (grid([layout.tp, 1, 1, 1, self.ep(part, layout)]), self.shards(layout));
        small.replicas = layout.replicas.min(2);
        let key = (part, [small.tp, small.ep, small.replicas, shards, zero as usize, recompute as usize]);
        if let Some(known) = self.states.get(&key) {
            return known.clone();
        }
        let state = self.measure_state(part, small, shards, (zero, recompute));
        self.states.entry(key).or_insert(state).clone()
    }

    fn shards(&self, layout: Layout) -> usize {
        self.subject.ranks / layout.tp / layout.pp / layout.replicas
    }

    fn ep(&self, part: Part, layout: Layout) -> usize {
        if matches!(part, Part::Layer(layer) if self.routes[layer]) { layout.ep } else { 1 }
    }

    fn measure_passes(&mut self, part: Part, layout: Layout, of: PassesOf) -> Result<Passes> {
        let (config, context) = (self.subject.config, layout.ulysses * layout.ring);
        let holders = (context..).step_by(context).find(|holders| holders.is_multiple_of(layout.ep));
        let mut setting = Setting {
            parallel: config.parallel.clone(),
            recompute: of.recompute,
            purpose: Purpose::Train,
            ranks: layout.tp * holders.unwrap_or(context),
            timed: ACTIVATION_AXES,
            routes_evenly: true,
            sequences: of.micro_batch,
            seq_len: config.data.seq_len,
        };
        (setting.parallel.layout, setting.parallel.zero) = (layout, Zero::One);
        let even = self.run(part, &setting, |rig| passes(rig, of.splits_backward))?;
        if layout.ep == 1 {
            return Ok(even);
        }
        // Training makes room for uneven routes.
        setting.routes_evenly = false;
        let Passes { kept, kept_for_weights, scratch, .. } =
            self.run(part, &setting, |rig| passes(rig, of.splits_backward))?;
        Ok(Passes { kept, kept_for_weights, scratch, ..even })
    }

    fn measure_state(
        &mut self,
        part: Part,
        layout: Layout,
        shards: usize,
        (zero, recompute): (Zero, Recompute),
    ) -> Result<State> {
        let config = self.subject.config;
        let mut setting = Setting {
            parallel: config.parallel.clone(),
            recompute,
            purpose: Purpose::Evaluate,
            ranks: layout.tp * shards * layout.replicas,
            timed: &[Axis::Shard],
            routes_evenly: true,
            sequences: 1,
            seq_len: 1,
        };
        (setting.parallel.layout, setting.parallel.zero, setting.parallel.overlap) = (layout, zero, false);
        let weights = self.run(part, &setting, |rig| Ok(rig.live_bytes()))?;
        setting.purpose = Purpose::Train;
        let mut state = self.run(part, &setting, state)?;
        (state.weights, state.optimizer) = (weights, state.optimizer - weights);

        // What the passes themselves take is what a micro-batch takes under ZeRO 1.
        setting.parallel.zero = Zero::One;
        let own = if zero == Zero::One { state } else { self.run(part, &setting, self::state)? };
        let ((time, sent), (own_time, own_sent)) = (state.per_micro_batch, own.per_micro_batch);
        (state.per_micro_batch, state.scratch) =
            ((time - own_time, sent - own_sent), (state.scratch - own.scratch).max(0.0));
        Ok(state)
    }

    fn run<T>(&mut self, part: Part, setting: &Setting, measure: impl FnOnce(&mut Rig) -> Result<T>) -> Result<T> {
        let mut rig = Rig::new(self.subject, part, setting)?;
        let result = measure(&mut rig);
        let Layout { ring, ulysses, ep, .. } = setting.parallel.layout;
        let tokens = setting.sequences * setting.seq_len / ring;
        self.effort +=
            100.0 + 2.0 * rig.time().launches + (tokens / 50 + setting.ranks / 100 + 10 * (ulysses + ep)) as f64;
        result
    }
}

fn passes(rig: &mut Rig, splits_backward: bool) -> Result<Passes> {
    let (resting, start) = (rig.live_bytes(), rig.time());
    let recorded = rig.forward()?;
    let (kept, turn) = (rig.live_bytes() - resting, rig.time());
    let put_off = if splits_backward {
        rig.backward_inputs(recorded)?
    } else {
        rig.backward(recorded, false).map(|()| Vec::new())?
    };
    let (kept_for_weights, split) = (rig.live_bytes() - resting, rig.time());
    rig.backward_weights(put_off)?;
    let (end, mut sent) = (rig.time(), rig.sent());
    // The first pass also gathers the weights.
    (*sent.along(Some(Axis::Shard)), *sent.along(None)) = (0.0, 0.0);
    Ok(Passes {
        forward: turn - start,
        backward: end - turn,
        weights: end - split,
        sent,
        kept,
        kept_for_weights,
        scratch: rig.peak_bytes() - resting - kept,
        boundary: rig.boundary_bytes()?,
    })
}

/// A step of three micro-batches: the first may gather, the last may reduce, and the second is like any further one.
///
/// All of the part's memory is in `optimizer`.
fn state(rig: &mut Rig) -> Result<State> {
    let resting = rig.live_bytes();
    rig.update()?;
    let mut marks = vec![(rig.time(), rig.sent(), resting)];
    for last in [false, false, true] {
        let recorded = rig.forward()?;
        rig.backward(recorded, last)?;
        if last {
            rig.update()?;
        }
        marks.push((rig.time(), rig.sent(), rig.peak_bytes()));
    }
    let between = |from: usize, to: usize| (marks[to].0 - marks[from].0, marks[to].1 - marks[from].1);
    let ((time, sent), (all_time, all_sent)) = (between(1, 2), between(0, 3));
    Ok(State {
        weights: 0.0,
        optimizer: resting,
        scratch: marks[1].2 - resting,
        per_micro_batch: (time, sent),
        per_step: (all_time - time * 3.0, all_sent - sent * 3.0),
    })
}
