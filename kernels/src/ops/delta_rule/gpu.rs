//! Launches the delta rule's kernels. Where sequences and heads are too few to fill the GPU, each sequence is cut into
//! segments, which pass summaries as the runs of different ranks do.

mod plan;

use self::plan::{Pass, Segments};
use super::{DeltaInputs, Shape};
use crate::gpu::{Source, arguments, records, source};
use crate::{DType, Error, Result, Tensor};

const PREPARE: Source = source!("delta_prepare.cu", source!("delta.cuh"), source!("delta_gates.cuh"));
const SCAN: Source = source!("delta_scan.cu", source!("delta.cuh"), source!("delta_scan.cuh"));
const SCAN_BACKWARD: Source = source!("delta_scan_backward.cu", source!("delta.cuh"), source!("delta_scan.cuh"));
const FOLD: Source = source!("delta_fold.cu", source!("delta.cuh"));
const GRADS: Source = source!("delta_grads.cu", source!("delta.cuh"), source!("delta_gates.cuh"));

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
    Ok((call.compose(&summaries, Pass::Forward)?, vec![call.mixing, call.decayed, summaries]))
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
    let (call, [forward, _, _]) = Call::reopen(shape, inputs, saved)?;
    let summaries = call.summarize_backward(forward, d_o)?;
    Ok([call.compose(&summaries, Pass::Backward)?, summaries])
}

/// `leaving` is the gradient of the last states, and `summarize_backward`'s second result; either may be missing.
pub(super) fn backward(
    shape: &Shape,
    inputs: &DeltaInputs,
    positions: &Tensor,
    saved: &[Tensor],
    d_o: &Tensor,
    leaving: [Option<&Tensor>; 2],
    grads: &DeltaInputs,
) -> Result<()> {
    let (call, [forward, writes, states]) = Call::reopen(shape, inputs, saved)?;
    let given = match leaving {
        [d_states, _] if call.segments.per_sequence == 1 => d_states.cloned(),
        [d_states, summaries] => {
            let summaries = summaries.cloned().map_or_else(|| call.summarize_backward(forward, d_o), Ok)?;
            Some(call.spread(&summaries, Pass::Backward, d_states, None)?)
        }
    };
    let (Call { segments, mixing, decayed, .. }, device, dstates) = (&call, d_o.device(), &states.empty_like()?);
    let (DeltaInputs { q, k, g, beta, .. }, scale, jobs) = (inputs, shape.scale, shape.grads_jobs());
    let DeltaInputs { q: dq, k: dk, v: dv, g: dg, beta: dbeta } = grads;
    let arguments = arguments![shape, segments, q, k, d_o, mixing, decayed, given.as_ref(), NONE, dv, dstates];
    shape.scan(device, Pass::Backward, segments).launch(device, arguments)?;
    let arguments = arguments![
        shape, q, k, g, beta, positions, d_o, dv, mixing, writes, states, dstates, dq, dk, dg, dbeta, scale, jobs
    ];
    shape.grads(device).launch(device, arguments)
}

pub(super) fn fold(shape: &Shape, summaries: &Tensor, states: &Tensor) -> Result<()> {
    let (plan, fold) = shape.fold(shape.value_dim, 1, Pass::Forward);
    plan.launch(states.device(), arguments![fold, summaries, states, NONE, states])
}

/// A call's inputs, and what `delta_prepare` made of them.
struct Call<'a> {
    shape: &'a Shape,
    inputs: &'a DeltaInputs,
    segments: Segments,
    mixing: Tensor,
    decayed: Tensor,
}

impl<'a> Call<'a> {
    fn prepare(shape: &'a Shape, inputs: &'a DeltaInputs, positions: &Tensor) -> Result<Self> {
        let (DeltaInputs { q, k, g, beta, .. }, device, count) = (inputs, inputs.q.device(), shape.chunk_heads());
        let mixing = records(device, count, shape.mixing_bytes())?;
        let decayed = records(device, count, shape.decayed_bytes())?;
        shape.prepare().launch(device, arguments![shape, q, k, g, beta, positions, &mixing, &decayed, shape.scale])?;
        Ok(Self { shape, inputs, segments: shape.segments(device), mixing, decayed })
    }

    /// Also returns the rest of `saved`.
    fn reopen<const N: usize>(
        shape: &'a Shape,
        inputs: &'a DeltaInputs,
        saved: &'a [Tensor],
    ) -> Result<(Self, &'a [Tensor; N])> {
        let parts = saved.split_first_chunk().and_then(|(first, rest)| Some((first.clone(), rest.try_into().ok()?)));
        let ([mixing, decayed], rest) =
            parts.ok_or_else(|| Error::argument("delta_rule", "the saved tensors are not a GPU's"))?;
        Ok((Self { shape, inputs, segments: shape.segments(inputs.q.device()), mixing, decayed }, rest))
    }

    /// Returns o, and all that the backward needs.
    fn scan(
        self,
        summaries: Tensor,
        entering: Option<&Tensor>,
        leaving: Option<&Tensor>,
    ) -> Result<(Tensor, Vec<Tensor>)> {
        let Self { shape, inputs: DeltaInputs { q, k, v, .. }, segments, mixing, decayed } = self;
        let (device, o) = (q.device(), v.empty_like()?);
        let writes = records(device, shape.chunk_heads(), shape.writes_bytes())?;
        let states = records(device, shape.chunk_heads(), shape.state_bytes())?;
        let arguments =
            arguments![shape, &segments, q, k, v, &mixing, &decayed, entering, leaving, &o, &writes, &states];
        shape.scan(device, Pass::Forward, &segments).launch(device, arguments)?;
        Ok((o, vec![mixing, decayed, summaries, writes, states]))
    }

    /// Each segment's `[B | M]`.
    fn summarize(&self) -> Result<Tensor> {
        let Self { shape, inputs: DeltaInputs { q, k, v, .. }, segments, mixing, decayed } = self;
        let summaries = self.for_each_segment(shape.summaries())?;
        let arguments = arguments![*shape, segments, q, k, v, mixing, decayed, NONE, &summaries, NONE, NONE, NONE];
        shape.summarize(q.device(), Pass::Forward, segments).launch(q.device(), arguments)?;
        Ok(summaries)
    }

    /// Each segment's `[Z | Mᵀ]`.
    fn summarize_backward(&self, forward: &Tensor, d_o: &Tensor) -> Result<Tensor> {
        let Self { shape, inputs: DeltaInputs { q, k, .. }, segments, mixing, decayed } = self;
        let summaries = self.for_each_segment(shape.summaries())?;
        if forward.shape() != summaries.shape() {
            return Err(Error::argument("delta_rule", "only a forward from states has a summary of its backward"));
        }
        let arguments = arguments![*shape, segments, q, k, d_o, mixing, decayed, forward, &summaries, NONE, NONE];
        shape.summarize(q.device(), Pass::Backward, segments).launch(q.device(), arguments)?;
        Ok(summaries)
    }

    /// Each sequence's summary, from those of its segments.
    fn compose(&self, summaries: &Tensor, pass: Pass) -> Result<Tensor> {
        if self.segments.per_sequence == 1 {
            return Ok(summaries.clone());
        }
        let whole = Tensor::empty(summaries.device(), DType::F32, self.shape.sequences, summaries.width())?;
        let (plan, fold) = self.shape.fold(self.shape.value_dim + self.shape.key_dim, self.segments.per_sequence, pass);
        plan.launch(summaries.device(), arguments![fold, summaries, NONE, NONE, &whole])?;
        Ok(whole)
    }

    /// The states from which `pass` starts each segment, given those from which it starts each sequence.
    fn spread(&self, summaries: &Tensor, pass: Pass, first: Option<&Tensor>, last: Option<&Tensor>) -> Result<Tensor> {
        if let (1, Some(first)) = (self.segments.per_sequence, first) {
            return Ok(first.clone());
        }
        let entering = self.for_each_segment(self.shape.states())?;
        let (plan, fold) = self.shape.fold(self.shape.value_dim, self.segments.per_sequence, pass);
        plan.launch(summaries.device(), arguments![fold, summaries, first, &entering, last])?;
        Ok(entering)
    }

    fn for_each_segment(&self, [sequences, cols]: [usize; 2]) -> Result<Tensor> {
        Tensor::empty(self.mixing.device(), DType::F32, sequences * self.segments.per_sequence, cols)
    }
}
