//! Blockwise attention on the CPU. The scores exist only for one block of queries and one block of keys at a time.

use std::ops::Range;

use rayon::prelude::*;

use super::{Attended, AttentionInputs, Shape};
use crate::device::cpu::scalar::exp;
use crate::device::cpu::{Input, Matrix, MatrixMut, Operand, Rows, Update};
use crate::device::cpu::{dot, edit, fill_rows, lanes, largest, matmul, read, sum_by, vectorized};
use crate::{Result, Tensor};

const QUERY_BLOCK: usize = 64;
const KEY_BLOCK: usize = 256;

/// The forward, with one task for each head and block of queries.
pub(super) fn forward(shape: &Shape, inputs: &AttentionInputs, positions: &Tensor, out: &Attended) -> Result<()> {
    let call = Call::new(shape, inputs, positions)?;
    let blocks: Vec<_> = (0..shape.sequences).flat_map(|sequence| call.query_blocks(sequence)).collect();
    edit([&out.o, &out.lse], |outputs| {
        let [o, lse] = outputs.map(|output| output.split_heads(&blocks, shape.heads));
        o.into_par_iter().zip(lse).enumerate().with_max_len(1).for_each(|(task, (o, lse))| {
            let block = call.block(blocks[task / shape.heads].clone(), task % shape.heads);
            vectorized(
                #[inline(always)]
                || block.forward(o, lse),
            );
        });
    })
}

/// The backward, with one task for each sequence and KV head, which sums that head's gradients in a fixed order.
pub(super) fn backward(
    shape: &Shape,
    inputs: &AttentionInputs,
    positions: &Tensor,
    out: &Attended,
    d_o: &Tensor,
    grads: &AttentionInputs,
) -> Result<()> {
    let Shape { queries, keys, kv_heads, accumulate, .. } = *shape;
    let call = Call::new(shape, inputs, positions)?;
    let outcome = Outcome { o: read(&out.o)?, lse: read(&out.lse)?, d_o: read(d_o)? };
    let sequences: Vec<_> = (0..shape.sequences).map(|sequence| sequence * queries..(sequence + 1) * queries).collect();
    let key_grads: Vec<[Vec<f32>; 2]> = edit([&grads.q], |[dq]| {
        let tasks = dq.split_heads(&sequences, kv_heads).into_par_iter().enumerate().with_max_len(1);
        tasks.map(|(task, dq)| call.backward(task / kv_heads, task % kv_heads, &outcome, dq)).collect()
    })?;
    for (index, (grad, width)) in [(&grads.k, shape.key_dim), (&grads.v, shape.value_dim)].into_iter().enumerate() {
        fill_rows([grad], |key, [row]| {
            for (part, found) in row.chunks_mut(width).zip(&key_grads[key / keys * kv_heads..]) {
                deliver(&found[index][key % keys * width..][..width], part, accumulate);
            }
        })?;
    }
    Ok(())
}

fn deliver(grad: &[f32], target: &mut [f32], accumulate: bool) {
    for (target, &grad) in target.iter_mut().zip(grad) {
        *target = if accumulate { *target + grad } else { grad };
    }
}

struct Call<'a> {
    shape: &'a Shape,
    q: Input<'a>,
    k: Input<'a>,
    v: Input<'a>,
    positions: Vec<i32>,
}

/// The forward's results and their gradient, from which the backward starts.
struct Outcome<'a> {
    o: Input<'a>,
    lse: Input<'a>,
    d_o: Input<'a>,
}

impl<'a> Call<'a> {
    fn new(shape: &'a Shape, inputs: &'a AttentionInputs, positions: &Tensor) -> Result<Self> {
        let q = read(&inputs.q)?;
        let k = read(&inputs.k)?;
        let v = read(&inputs.v)?;
        Ok(Self { shape, q, k, v, positions: positions.to_i32()? })
    }

    fn query_blocks(&self, sequence: usize) -> impl Iterator<Item = Range<usize>> {
        cut(sequence * self.shape.queries..(sequence + 1) * self.shape.queries, QUERY_BLOCK)
    }

    fn block(&self, tokens: Range<usize>, head: usize) -> Block<'_> {
        let Shape { queries, keys, offset, reach, key_dim, value_dim, .. } = *self.shape;
        let sequence = tokens.start / queries;
        let kv_head = head / (self.shape.heads / self.shape.kv_heads);
        let visible = tokens.clone().map(|token| {
            let own = offset + token % queries;
            own.saturating_sub(reach.min(self.positions[token] as usize)).min(keys)..keys.min(own + 1)
        });
        let [k, v] = [(&self.k, key_dim), (&self.v, value_dim)]
            .map(|(input, width)| input.matrix().rows(sequence * keys..(sequence + 1) * keys).head(kv_head, width));
        Block {
            shape: self.shape,
            q: self.q.matrix().rows(tokens).head(head, key_dim),
            k,
            v,
            visible: visible.collect(),
        }
    }

    /// Writes dq for the query heads that share `kv_head`, and returns its dk and dv.
    fn backward(&self, sequence: usize, kv_head: usize, outcome: &Outcome, mut dq: Rows) -> [Vec<f32>; 2] {
        let Shape { key_dim, value_dim, .. } = *self.shape;
        let group = self.shape.heads / self.shape.kv_heads;
        let mut key_grads = [key_dim, value_dim].map(|width| vec![0.0; self.shape.keys * width]);
        for (member, head) in (kv_head * group..).take(group).enumerate() {
            for (tokens, dq) in self.query_blocks(sequence).zip(dq.chunks_mut(QUERY_BLOCK)) {
                let results = [(&outcome.o, value_dim), (&outcome.d_o, value_dim), (&outcome.lse, 1)]
                    .map(|(input, width)| input.matrix().rows(tokens.clone()).head(head, width));
                let block = self.block(tokens, head);
                let found = vectorized(
                    #[inline(always)]
                    || block.backward(results, &mut key_grads),
                );
                for (row, found) in dq.iter_mut().zip(found.chunks(key_dim)) {
                    deliver(found, &mut row[member * key_dim..], self.shape.accumulate);
                }
            }
        }
        key_grads
    }
}

/// Some queries of one head, and all keys of their sequence.
struct Block<'a> {
    shape: &'a Shape,
    q: Matrix<'a>,
    k: Matrix<'a>,
    v: Matrix<'a>,
    /// The keys that each query sees. Neither end ever moves back.
    visible: Vec<Range<usize>>,
}

impl Block<'_> {
    #[inline(always)]
    fn forward(&self, o: Rows, lse: Rows) {
        let Shape { value_dim, scale, accumulate, .. } = *self.shape;
        // The online softmax: each query's largest score so far, and the sums of weights and weighted values.
        let mut tops = vec![f32::NEG_INFINITY; o.len()];
        let mut sums = vec![0.0; o.len()];
        let mut weighted = vec![0.0; o.len() * value_dim];
        if accumulate {
            (tops, sums, weighted) = (lse.concat(), vec![1.0; o.len()], o.concat());
        }
        for keys in self.key_blocks() {
            let mut weights = dot_products(self.q, self.k.rows(keys.clone()));
            for (i, (row, weighted)) in weights.chunks_mut(keys.len()).zip(weighted.chunks_mut(value_dim)).enumerate() {
                let seen = self.mask(i, &keys, row);
                if seen.is_empty() {
                    continue;
                }
                let top = tops[i].max(scale * largest(seen));
                for score in seen.iter_mut() {
                    *score = exp(scale * *score - top);
                }
                let fade = exp(tops[i] - top);
                (tops[i], sums[i]) = (top, fade * sums[i] + sum_by(seen, |weight| weight) as f32);
                weighted.iter_mut().for_each(|value| *value *= fade);
            }
            add_product(&mut weighted, Matrix::dense(&weights, keys.len()).plain(), self.v.rows(keys));
        }
        for (i, ((o, lse), weighted)) in o.into_iter().zip(lse).zip(weighted.chunks(value_dim)).enumerate() {
            let factor = if sums[i] == 0.0 { 0.0 } else { sums[i].recip() };
            o.iter_mut().zip(weighted).for_each(|(o, value)| *o = value * factor);
            lse[0] = tops[i] + sums[i].ln();
        }
    }

    /// Adds to dk and dv, and returns dq.
    #[inline(always)]
    fn backward(&self, [o, d_o, lse]: [Matrix; 3], [dk, dv]: &mut [Vec<f32>; 2]) -> Vec<f32> {
        let Shape { key_dim, value_dim, scale, .. } = *self.shape;
        let mut dq = vec![0.0; self.visible.len() * key_dim];
        for keys in self.key_blocks() {
            let k = self.k.rows(keys.clone());
            let v = self.v.rows(keys.clone());
            let mut weights = dot_products(self.q, k);
            let mut dscores = dot_products(d_o, v);
            for (i, (weights, dscores)) in
                weights.chunks_mut(keys.len()).zip(dscores.chunks_mut(keys.len())).enumerate()
            {
                let lse = lse.row(i)[0];
                let mean = dot(lanes(d_o.row(i)), lanes(o.row(i)));
                for (weight, dscore) in self.mask(i, &keys, weights).iter_mut().zip(self.mask(i, &keys, dscores)) {
                    *weight = exp(scale * *weight - lse);
                    *dscore = scale * *weight * (*dscore - mean);
                }
            }
            let weights = Matrix::dense(&weights, keys.len());
            let dscores = Matrix::dense(&dscores, keys.len());
            add_product(&mut dq, dscores.plain(), k);
            add_product(&mut dk[keys.start * key_dim..keys.end * key_dim], dscores.transposed(), self.q);
            add_product(&mut dv[keys.start * value_dim..keys.end * value_dim], weights.transposed(), d_o);
        }
        dq
    }

    fn key_blocks(&self) -> impl Iterator<Item = Range<usize>> {
        cut(self.visible[0].start..self.visible[self.visible.len() - 1].end, KEY_BLOCK)
    }

    /// Zeroes the entries of a query's `row` of scores for the `keys` that it does not see, and returns the rest.
    #[inline(always)]
    fn mask<'row>(&self, query: usize, keys: &Range<usize>, row: &'row mut [f32]) -> &'row mut [f32] {
        let Range { start, end } = self.visible[query];
        let [start, end] = [start, end].map(|key| key.clamp(keys.start, keys.end) - keys.start);
        row[..start].fill(0.0);
        row[end..].fill(0.0);
        &mut row[start..end]
    }
}

fn cut(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// Returns `a bᵀ`: the dot product of each pair of rows.
fn dot_products(a: Matrix, b: Matrix) -> Vec<f32> {
    let mut products = vec![0.0; a.shape()[0] * b.shape()[0]];
    matmul(MatrixMut::dense(&mut products, b.shape()[0]), Update::Set, a.plain(), b.transposed());
    products
}

fn add_product(sum: &mut [f32], a: Operand, b: Matrix) {
    matmul(MatrixMut::dense(sum, b.shape()[1]), Update::Add, a, b.plain());
}
