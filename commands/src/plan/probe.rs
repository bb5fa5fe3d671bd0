//! Small dry runs of a model's parts, which many layouts share.
//!
//! What a part's passes cost does not depend on how its state is sharded, nor the reverse, so they are measured apart.

use std::collections::HashMap;

use primus_rt_collectives::{Axis, Layout};
use primus_rt_model::{Purpose, Recompute, Zero};
use primus_rt_runtime::Result;

use super::input::PlanInput;
use super::space::grid;
use super::unit_dry_run::{Setting, UnitDryRun, UnitKind};
use super::usage::{Time, Traffic};

const ACTIVATION_AXES: &[Axis] = &[Axis::Tp, Axis::Ulysses, Axis::Ring, Axis::Context, Axis::Ep];

/// One micro-batch through one part. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PassCost {
    pub forward: Time,
    pub backward: Time,
    /// The share of the backward that is put off, if it is split.
    pub weights: Time,
    pub sent: Traffic,
    /// What the forward leaves for the backward, and what that leaves for its second half.
    pub kept: f64,
    pub kept_for_weights: f64,
    /// What a pass needs besides, for a while.
    pub scratch: f64,
    pub boundary: f64,
}

/// One part's weights, gradients and optimizer. Its waits are for whole collectives, as if nothing overlapped them.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StateCost {
    pub weights: f64,
    pub optimizer: f64,
    /// What is gathered, or not yet reduced, while the part is in use.
    pub scratch: f64,
    /// Beyond what its [`PassCost`] have.
    pub per_micro_batch: (Time, Traffic),
    pub per_step: (Time, Traffic),
}

#[derive(Clone, Copy)]
pub(super) struct PassSettings {
    pub micro_batch: usize,
    pub recompute: Recompute,
    pub splits_backward: bool,
}

pub(super) struct Probes<'a> {
    input: &'a PlanInput<'a>,
    /// For each layer, whether it has experts.
    routes: Vec<bool>,
    passes: HashMap<(UnitKind, [usize; 7]), Result<PassCost>>,
    states: HashMap<(UnitKind, [usize; 6]), Result<StateCost>>,
    /// About the microseconds that they have taken. It is counted, so that a plan is the same on every host.
    pub effort: f64,
}

impl<'a> Probes<'a> {
    pub fn new(input: &'a PlanInput) -> Self {
        let routes = input.spec.layers_with_experts().collect();
        Self { input, routes, passes: HashMap::new(), states: HashMap::new(), effort: 0.0 }
    }

    pub fn passes(&mut self, part: UnitKind, layout: Layout, mut of: PassSettings) -> Result<PassCost> {
        let (Layout { tp, ulysses, ring, .. }, ep) = (layout, self.ep(part, layout));
        if !matches!(part, UnitKind::Layer(_)) {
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
    pub fn state(&mut self, part: UnitKind, layout: Layout, zero: Zero, recompute: Recompute) -> Result<StateCost> {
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
        self.input.ranks / layout.tp / layout.pp / layout.replicas
    }

    fn ep(&self, part: UnitKind, layout: Layout) -> usize {
        if matches!(part, UnitKind::Layer(layer) if self.routes[layer]) { layout.ep } else { 1 }
    }

    fn measure_passes(&mut self, part: UnitKind, layout: Layout, of: PassSettings) -> Result<PassCost> {
        let (config, context) = (self.input.config, layout.ulysses * layout.ring);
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
        let even = self.run(part, &setting, |run| passes(run, of.splits_backward))?;
        if layout.ep == 1 {
            return Ok(even);
        }
        // Training makes room for uneven routes.
        setting.routes_evenly = false;
        let PassCost { kept, kept_for_weights, scratch, .. } =
            self.run(part, &setting, |run| passes(run, of.splits_backward))?;
        Ok(PassCost { kept, kept_for_weights, scratch, ..even })
    }

    fn measure_state(
        &mut self,
        part: UnitKind,
        layout: Layout,
        shards: usize,
        (zero, recompute): (Zero, Recompute),
    ) -> Result<StateCost> {
        let config = self.input.config;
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
        let weights = self.run(part, &setting, |run| Ok(run.live_bytes()))?;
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

    fn run<T>(
        &mut self,
        part: UnitKind,
        setting: &Setting,
        measure: impl FnOnce(&mut UnitDryRun) -> Result<T>,
    ) -> Result<T> {
        let mut run = UnitDryRun::new(self.input, part, setting)?;
        let result = measure(&mut run);
        let Layout { ring, ulysses, ep, .. } = setting.parallel.layout;
        let tokens = setting.sequences * setting.seq_len / ring;
        self.effort +=
            100.0 + 2.0 * run.time().launches + (tokens / 50 + setting.ranks / 100 + 10 * (ulysses + ep)) as f64;
        result
    }
}

fn passes(run: &mut UnitDryRun, splits_backward: bool) -> Result<PassCost> {
    let (resting, start) = (run.live_bytes(), run.time());
    let recorded = run.forward()?;
    let (kept, turn) = (run.live_bytes() - resting, run.time());
    let put_off = if splits_backward {
        run.backward_inputs(recorded)?
    } else {
        run.backward(recorded, false).map(|()| Vec::new())?
    };
    let (kept_for_weights, split) = (run.live_bytes() - resting, run.time());
    run.backward_weights(put_off)?;
    let (end, mut sent) = (run.time(), run.sent());
    // The first pass also gathers the weights.
    (*sent.along(Some(Axis::Shard)), *sent.along(None)) = (0.0, 0.0);
    Ok(PassCost {
        forward: turn - start,
        backward: end - turn,
        weights: end - split,
        sent,
        kept,
        kept_for_weights,
        scratch: run.peak_bytes() - resting - kept,
        boundary: run.boundary_bytes()?,
    })
}

/// A step of three micro-batches: the first may gather, the last may reduce, and the second is like any further one.
///
/// All of the part's memory is in `optimizer`.
fn state(run: &mut UnitDryRun) -> Result<StateCost> {
    let resting = run.live_bytes();
    run.update()?;
    let mut marks = vec![(run.time(), run.sent(), resting)];
    for last in [false, false, true] {
        let recorded = run.forward()?;
        run.backward(recorded, last)?;
        if last {
            run.update()?;
        }
        marks.push((run.time(), run.sent(), run.peak_bytes()));
    }
    let between = |from: usize, to: usize| (marks[to].0 - marks[from].0, marks[to].1 - marks[from].1);
    let ((time, sent), (all_time, all_sent)) = (between(1, 2), between(0, 3));
    Ok(StateCost {
        weights: 0.0,
        optimizer: resting,
        scratch: marks[1].2 - resting,
        per_micro_batch: (time, sent),
        per_step: (all_time - time * 3.0, all_sent - sent * 3.0),
    })
}
