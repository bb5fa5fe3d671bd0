//! Launches the delta rule's kernels. Where sequences and heads are too few to fill the GPU, each sequence is cut into
//! segments that run in parallel. A segment's *summary* is its affine map of the state, `S ← M S + B`. Applying those
//! in order gives each segment its initial state, as context parallelism does across ranks.

mod grads;
mod plan;
mod scan;

use self::plan::{CHUNK, Pass, tiles_bytes};
use self::scan::{Scan, Segments};
use super::{DeltaInputs, Shape};
use crate::device::gpu::{Source, arguments, records, source};
use crate::{DType, Error, Result, Tensor, ops};

const COMMON: Source = source!("delta.cuh");
const GATES: Source = source!("delta_gates.cuh");
const LOADS: Source = source!("delta_loads.cuh");

const NONE: Option<&Tensor> = None;

pub(super) fn forward(
    shape: &Shape,
    inputs: &DeltaInputs,
    positions: &Tensor,
    carried: Option<&Tensor>,
) -> Result<(Tensor, Vec<Tensor>)> {
    let call = Call::prepare(shape, inputs, positions)?;
    if call.segments.per_sequence == 1 {
        return call.scan(records(inputs.q.device(), 0, 0)?, carried, carried);
    }
    let summaries = call.summarize()?;
    let entering = call.spread(&summaries, Pass::Forward, carried, carried)?;
    call.scan(summaries, Some(&entering), None)
}

pub(super) fn summarize(shape: &Shape, inputs: &DeltaInputs, positions: &Tensor) -> Result<(Tensor, Vec<Tensor>)> {
    let call = Call::prepare(shape, inputs, positions)?;
    let summaries = call.summarize()?;
    Ok((call.compose(&summaries, Pass::Forward)?, vec![call.prepared, call.decayed, summaries]))
}

pub(super) fn forward_from(
    shape: &Shape,
    inputs: &DeltaInputs,
    prepared: &[Tensor],
    states: &Tensor,
) -> Result<(Tensor, Vec<Tensor>)> {
    let (call, [summaries]) = Call::reopen(shape, inputs, prepared)?;
    let entering = call.spread(summaries, Pass::Forward, Some(states), None)?;
    call.scan(summaries.clone(), Some(&entering), None)
}

/// Returns the summaries of the sequences, and of their segments.
pub(super) fn summarize_backward(
    shape: &Shape,
    inputs: &DeltaInputs,
    saved: &[Tensor],
    d_o: &Tensor,
) -> Result<[Tensor; 2]> {
    let (call, [forward, ..]): (_, &[_; 4]) = Call::reopen(shape, inputs, saved)?;
    let summaries = call.summarize_backward(forward, d_o)?;
    Ok([call.compose(&summaries, Pass::Backward)?, summaries])
}

/// The backward. `leaving` holds the gradient of the final states, and `summarize_backward`'s second result; either may
/// be missing.
pub(super) fn backward(
    shape: &Shape,
    inputs: &DeltaInputs,
    saved: &[Tensor],
    d_o: &Tensor,
    leaving: [Option<&Tensor>; 2],
    grads: &DeltaInputs,
) -> Result<()> {
    let (call, [forward, entering, writes, states]) = Call::reopen(shape, inputs, saved)?;
    let given = match leaving {
        [d_states, _] if call.segments.per_sequence == 1 => d_states.cloned(),
        [d_states, summaries] => {
            let summaries = summaries.cloned().map_or_else(|| call.summarize_backward(forward, d_o), Ok)?;
            Some(call.spread(&summaries, Pass::Backward, d_states, None)?)
        }
    };
    let states = &if shape.erases() { states.clone() } else { call.recompute_states(entering)? };
    let dstates = &states.empty_like()?;
    call.launch_scan(Scan::Whole(Pass::Backward), d_o, arguments![given.as_ref(), NONE, &grads.v, dstates])?;
    call.launch_grads(d_o, [writes, states, dstates], grads)
}

pub(super) fn compose(shape: &Shape, summaries: &Tensor, whole: &Tensor) -> Result<()> {
    let columns = shape.value_dim + shape.key_dim;
    let (plan, fold) = shape.fold(whole.device().limits(), columns, summaries.height(), Pass::Forward);
    plan.launch(whole.device(), arguments![fold, summaries, NONE, NONE, whole])
}

pub(super) fn spread(shape: &Shape, summaries: &Tensor, first: &Tensor, entering: &Tensor) -> Result<()> {
    let (plan, fold) = shape.fold(first.device().limits(), shape.value_dim, summaries.height(), Pass::Forward);
    plan.launch(first.device(), arguments![fold, summaries, first, entering, NONE])
}

/// A call's inputs, and what `delta_prepare` made of them.
struct Call<'a> {
    shape: &'a Shape,
    inputs: &'a DeltaInputs,
    segments: Segments,
    prepared: Tensor,
    decayed: Tensor,
}

impl<'a> Call<'a> {
    fn prepare(shape: &'a Shape, inputs: &'a DeltaInputs, positions: &Tensor) -> Result<Self> {
        let DeltaInputs { q, k, g, beta, .. } = inputs;
        let device = inputs.q.device();
        let count = shape.chunk_heads();
        let prepared = records(device, count, shape.prepared_bytes())?;
        let decayed = records(device, count, shape.decayed_bytes())?;
        let common = arguments![shape, q, k, g, beta, positions, &prepared];
        if shape.erases() {
            shape
                .prepare(device.limits())
                .launch(device, &[&common[..], arguments![&decayed, shape.scale]].concat())?;
        } else {
            shape.mamba2_prepare(device.limits()).launch(device, common)?;
        }
        Ok(Self { shape, inputs, segments: Segments::new(shape, device.limits()), prepared, decayed })
    }

    /// Rebuilds a call from its `saved` tensors, and returns those that it does not hold.
    fn reopen<const N: usize>(
        shape: &'a Shape,
        inputs: &'a DeltaInputs,
        saved: &'a [Tensor],
    ) -> Result<(Self, &'a [Tensor; N])> {
        let parts = saved.split_first_chunk().and_then(|(first, rest)| Some((first.clone(), rest.try_into().ok()?)));
        let ([prepared, decayed], rest) =
            parts.ok_or_else(|| Error::argument("delta_rule", "the saved tensors are not a GPU's"))?;
        Ok((
            Self { shape, inputs, segments: Segments::new(shape, inputs.q.device().limits()), prepared, decayed },
            rest,
        ))
    }

    /// Returns o, and all that the backward needs.
    fn scan(
        &self,
        summaries: Tensor,
        entering: Option<&Tensor>,
        leaving: Option<&Tensor>,
    ) -> Result<(Tensor, Vec<Tensor>)> {
        let shape = self.shape;
        let inputs = self.inputs;
        let device = self.prepared.device();
        let o = inputs.v.empty_like()?;
        let kept = if shape.erases() { shape.chunk_heads() } else { 0 };
        let writes = records(device, kept, tiles_bytes(shape.value_dim, CHUNK))?;
        let states = records(device, kept, tiles_bytes(shape.value_dim, shape.key_dim))?;
        // The caller may change the states that it gave.
        let restart = match entering.filter(|_| !shape.erases()) {
            Some(entering) => entering.empty_like().and_then(|copy| ops::copy(entering, &copy).map(|()| copy))?,
            None => records(device, 0, 0)?,
        };
        self.launch_scan(Scan::Whole(Pass::Forward), &inputs.v, arguments![entering, leaving, &o, &writes, &states])?;
        Ok((o, vec![self.prepared.clone(), self.decayed.clone(), summaries, restart, writes, states]))
    }

    /// The state that enters each chunk, from those that enter the segments, or from zero if `entering` is empty.
    /// Without erasing that costs little more than storing them in the forward would.
    fn recompute_states(&self, entering: &Tensor) -> Result<Tensor> {
        let shape = self.shape;
        let states = records(entering.device(), shape.chunk_heads(), tiles_bytes(shape.value_dim, shape.key_dim))?;
        let entering = Some(entering).filter(|entering| !entering.is_empty());
        self.launch_scan(Scan::States, &self.inputs.v, arguments![entering, NONE, NONE, NONE, &states])?;
        Ok(states)
    }

    /// Returns each segment's summary `[B | M]`.
    fn summarize(&self) -> Result<Tensor> {
        let summaries = self.for_each_segment(self.shape.summaries())?;
        self.launch_scan(Scan::Summary(Pass::Forward), &self.inputs.v, arguments![NONE, &summaries, NONE, NONE, NONE])?;
        Ok(summaries)
    }

    /// Returns each segment's backward summary `[Z | Mᵀ]`.
    fn summarize_backward(&self, forward: &Tensor, d_o: &Tensor) -> Result<Tensor> {
        let summaries = self.for_each_segment(self.shape.summaries())?;
        if forward.shape() != summaries.shape() {
            return Err(Error::argument("delta_rule", "only a forward from states has a summary of its backward"));
        }
        self.launch_scan(Scan::Summary(Pass::Backward), d_o, arguments![forward, &summaries, NONE, NONE])?;
        Ok(summaries)
    }

    /// Each sequence's summary (its affine map of the state or of its gradient), composed from those of its segments.
    fn compose(&self, summaries: &Tensor, pass: Pass) -> Result<Tensor> {
        if self.segments.per_sequence == 1 {
            return Ok(summaries.clone());
        }
        let whole = Tensor::empty(summaries.device(), DType::F32, self.shape.sequences, summaries.width())?;
        let (plan, fold) = self.shape.fold(
            summaries.device().limits(),
            self.shape.value_dim + self.shape.key_dim,
            self.segments.per_sequence,
            pass,
        );
        plan.launch(summaries.device(), arguments![fold, summaries, NONE, NONE, &whole])?;
        Ok(whole)
    }

    /// The states from which `pass` starts each segment, given those from which it starts each sequence.
    fn spread(&self, summaries: &Tensor, pass: Pass, first: Option<&Tensor>, last: Option<&Tensor>) -> Result<Tensor> {
        if let (1, Some(first)) = (self.segments.per_sequence, first) {
            return Ok(first.clone());
        }
        let entering = self.for_each_segment(self.shape.states())?;
        let (plan, fold) =
            self.shape.fold(summaries.device().limits(), self.shape.value_dim, self.segments.per_sequence, pass);
        plan.launch(summaries.device(), arguments![fold, summaries, first, &entering, last])?;
        Ok(entering)
    }

    fn for_each_segment(&self, [sequences, cols]: [usize; 2]) -> Result<Tensor> {
        Tensor::empty(self.prepared.device(), DType::F32, sequences * self.segments.per_sequence, cols)
    }
}
