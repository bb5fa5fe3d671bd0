//! The delta rule on the CPU, with one task for each document and key head, so no chunk spans two documents.
//!
//! GDN and Mamba2 run as KDA with one decay in all channels. Only the entering states are saved: the backward computes
//! the others again.

mod backward;
mod chunk;
mod skip;
mod summary;
mod tile;

use std::ops::Range;

use rayon::prelude::*;

use self::backward::ChunkGrads;
use self::chunk::{CHUNK, Chunk};
pub(super) use self::summary::{compose, spread, summarize, summarize_backward};
use self::tile::Tile;
use super::{DeltaInputs, Shape};
use crate::device::cpu::{Input, MatrixMut, Rows, edit, fill_rows, lanes_mut, read, sum_by, vectorized};
use crate::{Result, Tensor, ops};

pub(super) fn forward(
    shape: &Shape,
    inputs: &DeltaInputs,
    positions: &Tensor,
    state: Option<&Tensor>,
) -> Result<(Tensor, Vec<Tensor>)> {
    let (o, leaving) = scan(shape, inputs, positions, state)?;
    state.map(|state| store_transposed(leaving, state)).transpose()?;
    Ok((skip::forward(inputs, o)?, Vec::new()))
}

pub(super) fn forward_from(
    shape: &Shape,
    inputs: &DeltaInputs,
    positions: &Tensor,
    states: &Tensor,
) -> Result<(Tensor, Vec<Tensor>)> {
    let entering = states.empty_like()?;
    ops::copy(states, &entering)?;
    Ok((skip::forward(inputs, scan(shape, inputs, positions, Some(states))?.0)?, vec![entering]))
}

pub(super) fn backward(
    shape: &Shape,
    inputs: &DeltaInputs,
    positions: &Tensor,
    saved: &[Tensor],
    d_o: &Tensor,
    d_states: Option<&Tensor>,
    grads: &DeltaInputs,
) -> Result<()> {
    scan_backward(shape, inputs, positions, saved, d_o, d_states, grads)?;
    skip::backward(inputs, d_o, grads)
}

fn scan_backward(
    shape: &Shape,
    inputs: &DeltaInputs,
    positions: &Tensor,
    saved: &[Tensor],
    d_o: &Tensor,
    d_states: Option<&Tensor>,
    grads: &DeltaInputs,
) -> Result<()> {
    let call = Call::new(shape, inputs, positions)?;
    let d_o = read(d_o)?;
    let states = saved.first().map(read).transpose()?;
    let d_states = d_states.map(read).transpose()?;
    edit([&grads.q, &grads.k, &grads.v, &grads.g, &grads.beta], |grads| {
        call.each_head(grads, |head, grads| {
            let state = head.own_state(states.as_ref().filter(|_| head.continues()));
            let dstate = head.own_state(d_states.as_ref().filter(|_| head.is_last()));
            vectorized(
                #[inline(always)]
                || head.backward(state, dstate, &d_o, grads),
            )
        });
    })
}

/// Returns o, and if the sequences have initial states, their final states.
fn scan(
    shape: &Shape,
    inputs: &DeltaInputs,
    positions: &Tensor,
    states: Option<&Tensor>,
) -> Result<(Tensor, Vec<Option<Tile>>)> {
    let o = inputs.v.empty_like()?;
    let call = Call::new(shape, inputs, positions)?;
    let states = states.map(read).transpose()?;
    let leaving = edit([&o], |o| {
        call.each_head(o, |head, [o]| {
            let last = vectorized(
                #[inline(always)]
                || head.forward(head.own_state(states.as_ref().filter(|_| head.continues())), o),
            );
            (states.is_some() && head.is_last()).then_some(last)
        })
    })?;
    Ok((o, leaving))
}

/// Fills `target` with the transposes of those `heads` that are present, one after another.
fn store_transposed(heads: Vec<Option<Tile>>, target: &Tensor) -> Result<()> {
    let heads: Vec<Tile> = heads.into_iter().flatten().collect();
    let width = heads[0].width();
    let rows = heads.len() * heads[0].width();
    fill_rows([&target.reshape(rows, target.len() / rows)?], |row, [values]| {
        let head = &heads[row / width];
        let column = row % width;
        values.iter_mut().enumerate().for_each(|(channel, value)| *value = head.scalars(channel)[column]);
    })
}

struct Call<'a> {
    shape: &'a Shape,
    q: Input<'a>,
    k: Input<'a>,
    v: Input<'a>,
    g: Input<'a>,
    beta: Input<'a>,
    positions: Vec<i32>,
    documents: Vec<Range<usize>>,
}

impl<'a> Call<'a> {
    fn new(shape: &'a Shape, inputs: &'a DeltaInputs, positions: &Tensor) -> Result<Self> {
        let positions = positions.to_i32()?;
        let mut documents = Vec::new();
        let mut start = 0;
        for document in positions.chunks(shape.length).flat_map(|sequence| sequence.chunk_by(|_, &next| next != 0)) {
            documents.push(start..start + document.len());
            start += document.len();
        }
        let DeltaInputs { q, k, v, g, beta, .. } = inputs;
        Ok(Self { shape, q: read(q)?, k: read(k)?, v: read(v)?, g: read(g)?, beta: read(beta)?, positions, documents })
    }

    /// The results of `work` for each document and value head. Value heads that share a key head run one after another,
    /// and get the same columns of the outputs.
    fn each_head<const N: usize, T: Send>(
        &self,
        outputs: [MatrixMut; N],
        work: impl Fn(&Head, &mut [Rows; N]) -> T + Sync,
    ) -> Vec<T> {
        let key_heads = self.shape.key_heads;
        let group = self.shape.value_heads / self.shape.key_heads;
        let mut parts = outputs.map(|output| output.split_heads(&self.documents, key_heads));
        let take = |task: usize| parts.each_mut().map(|parts| std::mem::take(&mut parts[task]));
        let tasks: Vec<_> = (0..self.documents.len() * key_heads).map(take).collect();
        let run = |(task, mut rows): (usize, [Rows; N])| {
            let tokens = &self.documents[task / key_heads];
            let key_head = task % key_heads;
            let head = |member| Head {
                call: self,
                tokens: tokens.clone(),
                key_head,
                value_head: key_head * group + member,
                member,
            };
            (0..group).map(|member| work(&head(member), &mut rows)).collect::<Vec<T>>()
        };
        tasks.into_par_iter().enumerate().with_max_len(1).flat_map_iter(run).collect()
    }
}

/// One value head of one document.
struct Head<'a> {
    call: &'a Call<'a>,
    tokens: Range<usize>,
    key_head: usize,
    value_head: usize,
    /// The head's index among the value heads of its key head.
    member: usize,
}

impl Head<'_> {
    /// Whether the document began before its sequence.
    fn continues(&self) -> bool {
        self.call.positions[self.tokens.start] > 0
    }

    fn is_first(&self) -> bool {
        self.tokens.start.is_multiple_of(self.call.shape.length)
    }

    fn is_last(&self) -> bool {
        self.tokens.end.is_multiple_of(self.call.shape.length)
    }

    /// This head's part of its sequence's row of `states`, or zeros.
    fn own_state(&self, states: Option<&Input>) -> Tile {
        let Shape { length, key_dim, value_dim, .. } = *self.call.shape;
        let mut state = Tile::zeros(key_dim, value_dim);
        if let Some(states) = states {
            let columns = states.row(self.tokens.start / length).chunks(key_dim).skip(self.value_head * value_dim);
            for (column, values) in columns.take(value_dim).enumerate() {
                values.iter().enumerate().for_each(|(channel, &value)| state.scalars_mut(channel)[column] = value);
            }
        }
        state
    }

    /// Writes the head's output to `o`, and returns the final state.
    #[inline(always)]
    fn forward(&self, mut state: Tile, o: &mut Rows) -> Tile {
        for (tokens, o) in self.chunks().zip(o.chunks_mut(CHUNK)) {
            let chunk = Chunk::load(self, tokens.clone());
            let solution = chunk.solve(&state, self.values(&self.call.v, tokens));
            self.store(&chunk.output(&state, &solution), o);
            state = chunk.next_state(&state, &solution);
        }
        state
    }

    #[inline(always)]
    fn backward(&self, mut state: Tile, mut dstate: Tile, d_o: &Input, grads: &mut [Rows; 5]) {
        let mut history = Vec::new();
        for tokens in self.chunks() {
            let chunk = Chunk::load(self, tokens.clone());
            let solution = chunk.solve(&state, self.values(&self.call.v, tokens.clone()));
            let next = chunk.next_state(&state, &solution);
            history.push((tokens, std::mem::replace(&mut state, next), solution));
        }
        for (tokens, state, solution) in history.into_iter().rev() {
            let rows = tokens.start - self.tokens.start..tokens.end - self.tokens.start;
            let chunk = Chunk::load(self, tokens.clone());
            let found = chunk.backward(&state, &solution, &self.values(d_o, tokens), &mut dstate);
            self.store_grads(&found, grads.each_mut().map(|grad| &mut grad[rows.clone()]));
        }
    }

    fn chunks(&self) -> impl DoubleEndedIterator<Item = Range<usize>> {
        self.tokens.clone().step_by(CHUNK).map(|start| start..self.tokens.end.min(start + CHUNK))
    }

    /// This head's part of a chunk of v, or of the output's gradient.
    #[inline(always)]
    fn values(&self, input: &Input, tokens: Range<usize>) -> Tile {
        Tile::gather(input, tokens, self.value_head, self.call.shape.value_dim)
    }

    #[inline(always)]
    fn store(&self, tile: &Tile, rows: &mut [&mut [f32]]) {
        for (i, row) in rows.iter_mut().enumerate() {
            lanes_mut(row)[self.member * tile[i].len()..][..tile[i].len()].copy_from_slice(&tile[i]);
        }
    }

    #[inline(always)]
    fn store_grads(&self, found: &ChunkGrads, [dq, dk, dv, dg, dbeta]: [&mut [&mut [f32]]; 5]) {
        for (tile, rows) in [(&found.dq, dq), (&found.dk, dk)] {
            for (i, row) in rows.iter_mut().enumerate() {
                for (sum, &term) in lanes_mut(row).iter_mut().zip(&tile[i]) {
                    *sum = if self.member == 0 { term } else { *sum + term };
                }
            }
        }
        self.store(&found.dv, dv);
        if self.call.shape.per_channel {
            self.store(&found.dg, dg);
        } else {
            for (i, row) in dg.iter_mut().enumerate() {
                row[self.member] = sum_by(bytemuck::cast_slice(&found.dg[i]), |dg| dg) as f32;
            }
        }
        dbeta.iter_mut().zip(found.dbeta).for_each(|(row, dbeta)| row[self.member] = dbeta);
    }
}
