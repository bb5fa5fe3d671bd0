//! The forward of one chunk, whose tokens are the rows of Q, K and V. The state S enters it, and S⁺ leaves.
//!
//! ```text
//! P_ij = Σ q_i k_j E_ij  (j ≤ i)      N_ij = Σ k_i k_j E_ij  (j < i)
//! Z = V − (K∘Γ) S − N U               U = diag(β) Z
//! O = (Q∘Γ) S + P U                   S⁺ = diag(γ) S + (K∘Λ)ᵀ U
//! ```
//!
//! E is the decay from token j to token i, Γ from the chunk's start, Λ to its end, and γ over all of it. Each is a
//! running product of the tokens' decays, so it cannot overflow or cancel, however strong the gates are.
//! Mamba2 erases nothing, so there Z = V.

use std::ops::Range;

use super::{Head, Tile};
use crate::device::cpu::scalar::{NEGLIGIBLE, exp, flush};
use crate::device::cpu::{Lanes, Update, dot};
use crate::ops::Recurrence;

/// Tokens per chunk. The work on pairs of tokens grows with it, and the GEMMs with S gain little from more.
pub(super) const CHUNK: usize = 16;

/// The parts of a chunk that do not depend on the state. A short chunk is filled with tokens that neither write nor
/// decay.
pub(super) struct Chunk {
    /// Whether a write first takes away what its key reads.
    pub erases: bool,
    pub q: Normalized,
    pub k: Normalized,
    pub beta: [f32; CHUNK],
    /// Each token's decay, `exp g`.
    pub decay: Tile,
    /// The decay from the chunk's start, Γ, whose last row is γ.
    pub from_start: Tile,
    /// The decay to the chunk's end, Λ.
    pub to_end: Tile,
}

/// A chunk solved for a given state: what its tokens write, and how they read each other.
pub(super) struct Solution {
    pub p: Tile,
    pub n: Tile,
    pub z: Tile,
    pub u: Tile,
}

impl Chunk {
    #[inline(always)]
    pub fn load(head: &Head, tokens: Range<usize>) -> Self {
        let call = head.call;
        let key_dim = head.call.shape.key_dim;
        let mut beta = [0.0; CHUNK];
        for (beta, token) in beta.iter_mut().zip(tokens.clone()) {
            *beta = call.beta.row(token)[head.value_head];
        }
        let decay = decays(head, tokens.clone());
        let mut from_start = Tile::zeros(CHUNK, key_dim);
        let mut to_end = Tile::zeros(CHUNK, key_dim);
        for c in 0..decay.vectors() {
            let mut forwards = Lanes::ONE;
            let mut backwards = Lanes::ONE;
            for (i, j) in (0..CHUNK).zip((0..CHUNK).rev()) {
                forwards = fade(forwards, decay[i][c]);
                (from_start[i][c], to_end[j][c]) = (forwards, backwards);
                backwards = fade(backwards, decay[j][c]);
            }
        }
        let erases = call.shape.recurrence != Recurrence::Mamba2;
        let q = Normalized::new(
            Tile::gather(&call.q, tokens.clone(), head.key_head, key_dim),
            erases.then_some(call.shape.scale),
        );
        let k = Normalized::new(Tile::gather(&call.k, tokens, head.key_head, key_dim), erases.then_some(1.0));
        Self { erases, q, k, beta, decay, from_start, to_end }
    }

    #[inline(always)]
    pub fn solve(&self, state: &Tile, v: Tile) -> Solution {
        let [p, n] = self.pairs();
        let mut z = v;
        if self.erases {
            z.update(Update::Subtract, self.k.rows.times(&self.from_start).plain(), state.plain());
        }
        let mut u = z.clone();
        for i in 0..CHUNK {
            for c in 0..z.vectors() {
                let mut rest = z[i][c];
                for (j, &n) in n.scalars(i)[..i].iter().enumerate() {
                    rest -= u[j][c] * n;
                }
                (z[i][c], u[i][c]) = (rest, rest * self.beta[i]);
            }
        }
        Solution { p, n, z, u }
    }

    #[inline(always)]
    pub fn output(&self, state: &Tile, solution: &Solution) -> Tile {
        let mut o = Tile::matmul(self.q.rows.times(&self.from_start).plain(), state.plain());
        o.update(Update::Add, solution.p.plain(), solution.u.plain());
        o
    }

    #[inline(always)]
    pub fn next_state(&self, state: &Tile, solution: &Solution) -> Tile {
        let mut next = state.clone();
        next.scale_rows(self.whole_decay());
        next.update(Update::Add, self.k.rows.times(&self.to_end).transposed(), solution.u.plain());
        next
    }

    /// The decay over the whole chunk, γ.
    #[inline(always)]
    pub fn whole_decay(&self) -> &[f32] {
        self.from_start.scalars(CHUNK - 1)
    }

    /// The matrices P and N of pairs of tokens.
    #[inline(always)]
    pub fn pairs(&self) -> [Tile; 2] {
        let q = &self.q.rows;
        let k = &self.k.rows;
        let mut p = Tile::zeros(CHUNK, CHUNK);
        let mut n = Tile::zeros(CHUNK, CHUNK);
        // Row j is `k_j E_ij`.
        let mut faded = k.clone();
        for i in 0..CHUNK {
            for j in 0..i {
                let mut with_q = Lanes::ZERO;
                let mut with_k = Lanes::ZERO;
                for (((key, &decay), &q), &k) in faded[j].iter_mut().zip(&self.decay[i]).zip(&q[i]).zip(&k[i]) {
                    *key = fade(*key, decay);
                    with_q += q * *key;
                    with_k += k * *key;
                }
                (p.scalars_mut(i)[j], n.scalars_mut(i)[j]) = (with_q.sum(), with_k.sum());
            }
            p.scalars_mut(i)[i] = dot(&q[i], &k[i]);
        }
        [p, if self.erases { n } else { Tile::zeros(CHUNK, CHUNK) }]
    }
}

#[inline(always)]
pub(super) fn fade(value: Lanes, decay: Lanes) -> Lanes {
    (value * decay).map(|value| flush(value, NEGLIGIBLE))
}

#[inline(always)]
fn decays(head: &Head, tokens: Range<usize>) -> Tile {
    let g = &head.call.g;
    let shape = head.call.shape;
    if shape.per_channel {
        let mut decay = Tile::gather(g, tokens, head.value_head, shape.key_dim);
        for i in 0..CHUNK {
            for value in &mut decay[i] {
                *value = value.map(exp);
            }
        }
        return decay;
    }
    let mut decay = Tile::zeros(CHUNK, shape.key_dim);
    for (i, token) in (tokens.start..).take(CHUNK).enumerate() {
        decay[i].fill(if token < tokens.end { exp(g.row(token)[head.value_head]).into() } else { Lanes::ONE });
    }
    decay
}

/// Rows scaled to one L2 norm, if a `length` is given.
pub(super) struct Normalized {
    pub rows: Tile,
    length: Option<f32>,
    /// The factor by which each row was multiplied.
    factors: [f32; CHUNK],
}

impl Normalized {
    #[inline(always)]
    fn new(mut rows: Tile, length: Option<f32>) -> Self {
        let mut factors = [1.0; CHUNK];
        if let Some(length) = length {
            for (i, factor) in factors.iter_mut().enumerate() {
                *factor = length / (dot(&rows[i], &rows[i]) + 1e-6).sqrt();
            }
            rows.scale_rows(&factors);
        }
        Self { rows, length, factors }
    }

    /// Turns the gradient of the normalized rows into that of the original ones.
    #[inline(always)]
    pub fn backward(&self, mut grad: Tile) -> Tile {
        let Some(length) = self.length else { return grad };
        for (i, &factor) in self.factors.iter().enumerate() {
            let along_row = dot(&grad[i], &self.rows[i]) / (length * length);
            for (grad, &row) in grad[i].iter_mut().zip(&self.rows[i]) {
                *grad = (*grad - row * along_row) * factor;
            }
        }
        grad
    }
}
