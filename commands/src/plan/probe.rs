//! Probes: dry runs of a single unit (the embedding, a layer or the LM head), whose results many layouts share.
//!
//! The cost of a unit's passes does not depend on how its state is sharded, nor the reverse, so they are measured
//! apart.

use std::collections::HashMap;

use primus_rt_collectives::{Axis, Layout};
use primus_rt_model::{Algorithm, Purpose, Recompute, Zero};
use primus_rt_runtime::Result;

use super::input::PlanInput;
use super::space::grid;
use super::unit_dry_run::{DryRunSettings, UnitDryRun, UnitKind};
use super::usage::{BytesSent, Time};

const ACTIVATION_AXES: &[Axis] = &[Axis::Tp, Axis::Ulysses, Axis::Ring, Axis::Context, Axis::Ep];

/// The cost of one micro-batch's forward and backward pass through one unit. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PassCost {
    pub forward: Time,
    pub backward: Time,
    /// The weight-gradient half of the backward pass, if the schedule splits it off.
    pub weights: Time,
    pub sent: BytesSent,
    /// The activations that the forward pass saves for the backward pass.
    pub kept: f64,
    /// The tensors that the input-gradient half saves for the weight-gradient half.
    pub kept_for_weights: f64,
    /// The temporary memory that a pass needs besides.
    pub scratch: f64,
    /// The size of the activations that pass between pipeline stages.
    pub boundary: f64,
}

/// The cost of one unit's weights, gradients and optimizer state. Its waits are for whole collectives, as if nothing
/// overlapped them.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StateCost {
    pub weights: f64,
    pub optimizer: f64,
    /// The gathered weights and unreduced gradients that exist while the unit is in use.
    pub scratch: f64,
    /// The time and traffic of a micro-batch, beyond those in its [`PassCost`].
    pub per_micro_batch: (Time, BytesSent),
    pub per_step: (Time, BytesSent),
}

#[derive(Clone, Copy)]
pub(super) struct PassSettings {
    pub micro_batch: usize,
    pub recompute: Recompute,
    pub splits_backward: bool,
}

/// Runs probes, once each.
pub(super) struct Probes<'a> {
    input: &'a PlanInput<'a>,
    /// For each layer, whether it has experts.
    has_experts: Vec<bool>,
    passes: HashMap<(UnitKind, [usize; 7]), Result<PassCost>>,
    states: HashMap<(UnitKind, [usize; 6]), Result<StateCost>>,
    /// The planning time spent so far, in about microseconds. It is counted and not measured, so that a plan is the
    /// same on every host.
    pub effort: f64,
}

impl<'a> Probes<'a> {
    pub fn new(input: &'a PlanInput) -> Self {
        let has_experts = input.spec.layers_with_experts().collect();
        Self { input, has_experts, passes: HashMap::new(), states: HashMap::new(), effort: 0.0 }
    }

    pub fn passes(&mut self, kind: UnitKind, layout: Layout, mut of: PassSettings) -> Result<PassCost> {
        let Layout { tp, ulysses, ring, .. } = layout;
        let ep = self.ep(kind, layout);
        if !matches!(kind, UnitKind::Layer(_)) {
            of.recompute = Recompute::None;
        }
        let key = (kind, [tp, ulysses, ring, ep, of.micro_batch, of.recompute as usize, of.splits_backward.into()]);
        if let Some(known) = self.passes.get(&key) {
            return known.clone();
        }
        let passes = self.measure_passes(kind, grid([tp, 1, ulysses, ring, ep]), of);
        self.passes.entry(key).or_insert(passes).clone()
    }

    /// The cost of a unit's state, measured with two replicas if `layout` has more than one.
    pub fn state(&mut self, kind: UnitKind, layout: Layout, zero: Zero, recompute: Recompute) -> Result<StateCost> {
        // A layer that runs again also reads its weights as the forward does, which ZeRO 3 may have to gather apart.
        let recompute = if (zero, recompute) == (Zero::Three, Recompute::Full) { recompute } else { Recompute::None };
        let mut small = grid([layout.tp, 1, 1, 1, self.ep(kind, layout)]);
        let shards = self.shards(layout);
        small.replicas = layout.replicas.min(2);
        let mut state = self.cached_state(kind, small, shards, (zero, recompute))?;
        let is_muon = matches!(self.input.config.optimizer.options.algorithm, Algorithm::Muon(_));
        if is_muon && matches!(kind, UnitKind::Layer(_)) {
            // Muon shares a stage's matrices out among its ranks. A probe has too few matrices for that.
            let alone = self.cached_state(kind, Layout::default(), 1, (Zero::One, Recompute::None))?;
            state.per_step.0.busy_s = alone.per_step.0.busy_s / (self.input.ranks / layout.pp) as f64;
        }
        Ok(state)
    }

    fn cached_state(
        &mut self,
        kind: UnitKind,
        layout: Layout,
        shards: usize,
        of: (Zero, Recompute),
    ) -> Result<StateCost> {
        let key = (kind, [layout.tp, layout.ep, layout.replicas, shards, of.0 as usize, of.1 as usize]);
        if let Some(known) = self.states.get(&key) {
            return known.clone();
        }
        let state = self.measure_state(kind, layout, shards, of);
        self.states.entry(key).or_insert(state).clone()
    }

    fn shards(&self, layout: Layout) -> usize {
        self.input.ranks / layout.tp / layout.pp / layout.replicas
    }

    fn ep(&self, kind: UnitKind, layout: Layout) -> usize {
        if matches!(kind, UnitKind::Layer(layer) if self.has_experts[layer]) { layout.ep } else { 1 }
    }

    fn measure_passes(&mut self, kind: UnitKind, layout: Layout, of: PassSettings) -> Result<PassCost> {
        let config = self.input.config;
        let context = layout.ulysses * layout.ring;
        let holders = (context..).step_by(context).find(|holders| holders.is_multiple_of(layout.ep));
        let mut settings = DryRunSettings {
            parallel: config.parallel.clone(),
            recompute: of.recompute,
            purpose: Purpose::Train,
            ranks: layout.tp * holders.unwrap_or(context),
            timed: ACTIVATION_AXES,
            routes_evenly: true,
            sequences: of.micro_batch,
            seq_len: config.data.seq_len,
        };
        settings.parallel.layout = layout;
        settings.parallel.zero = Zero::One;
        let even = self.run(kind, &settings, |run| passes(run, of.splits_backward))?;
        if layout.ep == 1 {
            return Ok(even);
        }
        // Training makes room for uneven routes.
        settings.routes_evenly = false;
        let PassCost { kept, kept_for_weights, scratch, .. } =
            self.run(kind, &settings, |run| passes(run, of.splits_backward))?;
        Ok(PassCost { kept, kept_for_weights, scratch, ..even })
    }

    fn measure_state(
        &mut self,
        kind: UnitKind,
        layout: Layout,
        shards: usize,
        (zero, recompute): (Zero, Recompute),
    ) -> Result<StateCost> {
        let config = self.input.config;
        let mut settings = DryRunSettings {
            parallel: config.parallel.clone(),
            recompute,
            purpose: Purpose::Evaluate,
            ranks: layout.tp * shards * layout.replicas,
            timed: &[Axis::Shard],
            routes_evenly: true,
            sequences: 1,
            seq_len: 1,
        };
        settings.parallel.layout = layout;
        settings.parallel.zero = zero;
        settings.parallel.overlap = false;
        let weights = self.run(kind, &settings, |run| Ok(run.live_bytes()))?;
        settings.purpose = Purpose::Train;
        let mut state = self.run(kind, &settings, state)?;
        state.weights = weights;
        state.optimizer -= weights;

        // What the passes themselves take is what a micro-batch takes under ZeRO 1.
        settings.parallel.zero = Zero::One;
        let own = if zero == Zero::One { state } else { self.run(kind, &settings, self::state)? };
        let (time, sent) = state.per_micro_batch;
        let (own_time, own_sent) = own.per_micro_batch;
        state.per_micro_batch = (time - own_time, sent - own_sent);
        state.scratch = (state.scratch - own.scratch).max(0.0);
        Ok(state)
    }

    fn run<T>(
        &mut self,
        kind: UnitKind,
        settings: &DryRunSettings,
        measure: impl FnOnce(&mut UnitDryRun) -> Result<T>,
    ) -> Result<T> {
        let mut run = UnitDryRun::new(self.input, kind, settings)?;
        let result = measure(&mut run);
        let Layout { ring, ulysses, ep, .. } = settings.parallel.layout;
        let tokens = settings.sequences * settings.seq_len / ring;
        self.effort +=
            100.0 + 2.0 * run.time().launches + (tokens / 50 + settings.ranks / 100 + 10 * (ulysses + ep)) as f64;
        result
    }
}

fn passes(run: &mut UnitDryRun, splits_backward: bool) -> Result<PassCost> {
    let resting = run.live_bytes();
    let start = run.time();
    let recorded = run.forward()?;
    let kept = run.live_bytes() - resting;
    let turn = run.time();
    let deferred = if splits_backward {
        run.backward_inputs(recorded)?
    } else {
        run.backward(recorded, false).map(|()| Vec::new())?
    };
    let kept_for_weights = run.live_bytes() - resting;
    let split = run.time();
    run.backward_weights(deferred)?;
    let end = run.time();
    // The first pass also gathers the weights.
    let sent = run.sent_along(ACTIVATION_AXES);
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

/// Measures a step of three micro-batches: the first may gather, the last may reduce, and the second is like any
/// further one.
///
/// The result has all of the unit's memory in `optimizer`.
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
    let (time, sent) = between(1, 2);
    let (all_time, all_sent) = between(0, 3);
    Ok(StateCost {
        weights: 0.0,
        optimizer: resting,
        scratch: marks[1].2 - resting,
        per_micro_batch: (time, sent),
        per_step: (all_time - time * 3.0, all_sent - sent * 3.0),
    })
}
