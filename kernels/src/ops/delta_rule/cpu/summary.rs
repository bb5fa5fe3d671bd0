//! A sequence's *summary* is the affine map that it applies to the state (`S ← M S + B`) or to its gradient. `[B | M]`
//! comes from the recurrence itself, run from `[0 | I]` with values `[V | 0]`.

use super::chunk::Chunk;
use super::{Call, Head, Tile, store_transposed};
use crate::device::cpu::{Input, Matrix, MatrixMut, Update, edit, fill_rows, matmul, read, vectorized};
use crate::ops::delta_rule::{DeltaInputs, Shape};
use crate::{DType, Result, Tensor};

pub(in crate::ops::delta_rule) fn summarize(
    shape: &Shape,
    inputs: &DeltaInputs,
    positions: &Tensor,
) -> Result<(Tensor, Vec<Tensor>)> {
    let call = Call::new(shape, inputs, positions)?;
    let summaries = call.each_head([], |head, []| {
        vectorized(
            #[inline(always)]
            || head.is_last().then(|| head.summarize()),
        )
    });
    Ok((gather(shape, inputs, summaries)?, Vec::new()))
}

pub(in crate::ops::delta_rule) fn summarize_backward(
    shape: &Shape,
    inputs: &DeltaInputs,
    positions: &Tensor,
    d_o: &Tensor,
) -> Result<Tensor> {
    let call = Call::new(shape, inputs, positions)?;
    let d_o = read(d_o)?;
    let summaries = call.each_head([], |head, []| {
        vectorized(
            #[inline(always)]
            || head.is_first().then(|| head.summarize_backward(&d_o)),
        )
    });
    gather(shape, inputs, summaries)
}

pub(in crate::ops::delta_rule) fn compose(shape: &Shape, summaries: &Tensor, whole: &Tensor) -> Result<()> {
    let runs = summaries.height();
    let summaries = read(summaries)?;
    fill_rows([whole], |_, [whole]| {
        whole.copy_from_slice(summaries.row(0));
        (1..runs).for_each(|run| fold(shape, summaries.row(run), whole));
    })
}

pub(in crate::ops::delta_rule) fn spread(
    shape: &Shape,
    summaries: &Tensor,
    first: &Tensor,
    entering: &Tensor,
) -> Result<()> {
    let mut states = first.to_f32()?;
    let summaries = read(summaries)?;
    edit([entering], |[mut entering]| {
        for run in 0..entering.shape()[0] {
            entering.row(run).copy_from_slice(&states);
            fold(shape, summaries.row(run), &mut states);
        }
    })
}

/// Applies each head's summary to its state, or to an earlier summary, whose `M` has nothing added.
fn fold(shape: &Shape, summaries: &[f32], states: &mut [f32]) {
    let key_dim = shape.key_dim;
    let written_len = shape.value_dim * key_dim;
    let heads = states.chunks_mut(states.len() / shape.value_heads);
    for (state, summary) in heads.zip(summaries.chunks(written_len + key_dim * key_dim)) {
        let before = state.to_vec();
        let (written, kept) = summary.split_at(written_len);
        state.fill(0.0);
        state[..written_len].copy_from_slice(written);
        let [before, kept] = [&before, kept].map(|values| Matrix::dense(values, key_dim).plain());
        matmul(MatrixMut::dense(state, key_dim), Update::Add, before, kept);
    }
}

fn gather(shape: &Shape, inputs: &DeltaInputs, heads: Vec<Option<Tile>>) -> Result<Tensor> {
    let [rows, cols] = shape.summaries();
    let summaries = Tensor::empty(inputs.q.device(), DType::F32, rows, cols)?;
    store_transposed(heads, &summaries)?;
    Ok(summaries)
}

impl Head<'_> {
    #[inline(always)]
    fn summarize(&self) -> Tile {
        let mut state = self.empty_summary(self.continues());
        for tokens in self.chunks() {
            let chunk = Chunk::load(self, tokens.clone());
            let solution = chunk.solve(&state, self.values(&self.call.v, tokens).widened(state.width()));
            state = chunk.next_state(&state, &solution);
            state.flush();
        }
        state
    }

    #[inline(always)]
    fn summarize_backward(&self, d_o: &Input) -> Tile {
        let mut dstate = self.empty_summary(self.continues() && self.is_last());
        for tokens in self.chunks().rev().filter(|_| self.continues()) {
            let d_o = self.values(d_o, tokens.clone()).widened(dstate.width());
            Chunk::load(self, tokens).backward_state(&d_o, &mut dstate);
            dstate.flush();
        }
        dstate
    }

    /// The summary of no tokens, `[0 | I]`, or zeros if no state passes through the whole sequence.
    fn empty_summary(&self, passes: bool) -> Tile {
        let Shape { key_dim, value_dim, .. } = *self.call.shape;
        let mut summary = Tile::zeros(key_dim, value_dim + key_dim);
        (0..key_dim).for_each(|channel| summary.scalars_mut(channel)[value_dim + channel] = passes.into());
        summary
    }
}
