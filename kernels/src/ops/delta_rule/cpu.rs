//! One task for each document and key head, so no chunk spans two documents.
//!
//! GDN and Mamba2 run as KDA with one decay in all channels. Nothing is saved: the backward computes the states again.

mod backward;
mod chunk;
mod tile;

use std::ops::Range;

use rayon::prelude::*;

use self::backward::ChunkGrads;
use self::chunk::{CHUNK, Chunk};
use self::tile::Tile;
use super::{DeltaInputs, Shape};
use crate::cpu::{Input, MatrixMut, Rows, edit, fill_rows, lanes_mut, read, sum_by, vectorised};
use crate::{Result, Tensor};

pub(super) fn forward(
    shape: &Shape,
    inputs: &DeltaInputs,
    positions: &Tensor,
    state: Option<&Tensor>,
) -> Result<(Tensor, Vec<Tensor>)> {
    let (o, call) = (inputs.v.empty_like()?, Call::new(shape, inputs, positions)?);
    let before = state.map(read).transpose()?;
    let after = edit([&o], |o| {
        call.each_head(o, |head, [o]| {
            let last = vectorised(
                #[inline(always)]
                || head.forward(head.first_state(before.as_ref()), o),
            );
            (state.is_some() && head.tokens.end.is_multiple_of(shape.length)).then_some(last)
        })
    })?;
    drop(before);
    if let Some(state) = state {
        let after: Vec<Tile> = after.into_iter().flatten().collect();
        fill_rows([state], |row, [values]| {
            let (last, column) = (&after[row / shape.value_dim], row % shape.value_dim);
            values.iter_mut().enumerate().for_each(|(channel, value)| *value = last.scalars(channel)[column]);
        })?;
    }
    Ok((o, Vec::new()))
}

pub(super) fn backward(
    shape: &Shape,
    inputs: &DeltaInputs,
    positions: &Tensor,
    _saved: &[Tensor],
    d_o: &Tensor,
    grads: &DeltaInputs,
) -> Result<()> {
    let (call, d_o) = (Call::new(shape, inputs, positions)?, read(d_o)?);
    edit([&grads.q, &grads.k, &grads.v, &grads.g, &grads.beta], |grads| {
        call.each_head(grads, |head, grads| {
            vectorised(
                #[inline(always)]
                || head.backward(&d_o, grads),
            )
        });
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
        let (positions, mut documents, mut start) = (positions.to_i32()?, Vec::new(), 0);
        for document in positions.chunks(shape.length).flat_map(|sequence| sequence.chunk_by(|_, &next| next != 0)) {
            documents.push(start..start + document.len());
            start += document.len();
        }
        let DeltaInputs { q, k, v, g, beta } = inputs;
        Ok(Self { shape, q: read(q)?, k: read(k)?, v: read(v)?, g: read(g)?, beta: read(beta)?, positions, documents })
    }

    /// The results of `work` for each document and value head. Those that share a key head run one after another,
    /// and get the same columns of the outputs.
    fn each_head<const N: usize, T: Send>(
        &self,
        outputs: [MatrixMut; N],
        work: impl Fn(&Head, &mut [Rows; N]) -> T + Sync,
    ) -> Vec<T> {
        let (key_heads, group) = (self.shape.key_heads, self.shape.value_heads / self.shape.key_heads);
        let mut parts = outputs.map(|output| output.split_heads(&self.documents, key_heads));
        let take = |task: usize| parts.each_mut().map(|parts| std::mem::take(&mut parts[task]));
        let tasks: Vec<_> = (0..self.documents.len() * key_heads).map(take).collect();
        let run = |(task, mut rows): (usize, [Rows; N])| {
            let (tokens, key_head) = (&self.documents[task / key_heads], task % key_heads);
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
    /// Its place among the value heads of its key head.
    member: usize,
}

impl Head<'_> {
    /// Zeros, unless the document began in an earlier call, which left `states`.
    fn first_state(&self, states: Option<&Input>) -> Tile {
        let Shape { length, value_heads, key_dim, value_dim, .. } = *self.call.shape;
        let mut state = Tile::zeros(key_dim, value_dim);
        if let Some(states) = states.filter(|_| self.call.positions[self.tokens.start] > 0) {
            let first_row = (self.tokens.start / length * value_heads + self.value_head) * value_dim;
            for column in 0..value_dim {
                for (channel, &value) in states.row(first_row + column).iter().enumerate() {
                    state.scalars_mut(channel)[column] = value;
                }
            }
        }
        state
    }

    /// Returns the last state.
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
    fn backward(&self, d_o: &Input, grads: &mut [Rows; 5]) {
        let Shape { key_dim, value_dim, .. } = *self.call.shape;
        let (mut state, mut history) = (Tile::zeros(key_dim, value_dim), Vec::new());
        for tokens in self.chunks() {
            let chunk = Chunk::load(self, tokens.clone());
            let solution = chunk.solve(&state, self.values(&self.call.v, tokens.clone()));
            let next = chunk.next_state(&state, &solution);
            history.push((tokens, std::mem::replace(&mut state, next), solution));
        }
        let mut dstate = Tile::zeros(key_dim, value_dim);
        for (tokens, state, solution) in history.into_iter().rev() {
            let rows = tokens.start - self.tokens.start..tokens.end - self.tokens.start;
            let chunk = Chunk::load(self, tokens.clone());
            let found = chunk.backward(&state, &solution, &self.values(d_o, tokens), &mut dstate);
            self.store_grads(&found, grads.each_mut().map(|grad| &mut grad[rows.clone()]));
        }
    }

    fn chunks(&self) -> impl Iterator<Item = Range<usize>> {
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
