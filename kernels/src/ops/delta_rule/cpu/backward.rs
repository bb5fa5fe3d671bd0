//! The backward of one chunk, in the notation of its forward.

use super::Tile;
use super::chunk::{CHUNK, Chunk, Solution, fade};
use crate::device::cpu::{Lanes, Update, dot, lanes};

/// The gradients of a chunk's inputs, with dg for each key channel.
pub(super) struct ChunkGrads {
    pub dq: Tile,
    pub dk: Tile,
    pub dv: Tile,
    pub dg: Tile,
    pub dbeta: [f32; CHUNK],
}

/// The gradients of the normalized q and k by their roles, without each token's read of its own write.
struct Roles {
    /// The gradient of q as it reads earlier tokens.
    q_reads: Tile,
    /// The gradient of k as it reads earlier tokens, with the sign reversed.
    k_erases: Tile,
    /// The gradient of k as later tokens of the chunk read it.
    k_is_read: Tile,
    /// The gradient of k as it is read through S⁺.
    k_is_kept: Tile,
}

impl Chunk {
    /// Returns the gradients of the chunk's inputs, and turns `dstate` from the gradient of S⁺ into that of S.
    #[inline(always)]
    pub fn backward(&self, state: &Tile, solution: &Solution, d_o: &Tile, dstate: &mut Tile) -> ChunkGrads {
        let q = &self.q.rows;
        let k = &self.k.rows;
        let [du, dv] = self.solve_backward([&solution.p, &solution.n], d_o, dstate);
        let dbeta = std::array::from_fn(|j| dot(&du[j], &solution.z[j]));
        let dp = Tile::matmul(d_o.plain(), solution.u.transposed());
        let erased_from = |written: &Tile| {
            let written = written.transposed();
            if self.erases { Tile::matmul(dv.plain(), written) } else { Tile::zeros(CHUNK, written.shape()[1]) }
        };
        let minus_dn = erased_from(&solution.u);
        let mut roles = Roles {
            q_reads: Tile::matmul(d_o.plain(), state.transposed()).times(&self.from_start),
            k_erases: erased_from(state).times(&self.from_start),
            k_is_read: Tile::zeros(CHUNK, self.whole_decay().len()),
            k_is_kept: Tile::matmul(solution.u.plain(), dstate.transposed()).times(&self.to_end),
        };
        self.pairs_backward(&dp, &minus_dn, &mut roles);
        let dg = self.decay_backward(&roles, state, dstate);
        self.carry_back(d_o, &dv, dstate);

        let Roles { q_reads: mut dq, k_is_read: mut dk, k_erases, k_is_kept } = roles;
        for i in 0..CHUNK {
            let own = dp.scalars(i)[i];
            for c in 0..k.vectors() {
                dq[i][c] += k[i][c] * own;
                dk[i][c] += q[i][c] * own + k_is_kept[i][c] - k_erases[i][c];
            }
        }
        ChunkGrads { dq: self.q.backward(dq), dk: self.k.backward(dk), dv, dg, dbeta }
    }

    /// Updates `dstate` as `backward` does, and computes no other gradient.
    #[inline(always)]
    pub fn backward_state(&self, d_o: &Tile, dstate: &mut Tile) {
        let [_, dv] = self.solve_backward(self.pairs().each_ref(), d_o, dstate);
        self.carry_back(d_o, &dv, dstate);
    }

    /// Solves `dU = Pᵀ dO + (K∘Λ) dS⁺ − Nᵀ dV` and `dV = diag(β) dU`.
    #[inline(always)]
    fn solve_backward(&self, [p, n]: [&Tile; 2], d_o: &Tile, dstate: &Tile) -> [Tile; 2] {
        let mut du = Tile::matmul(self.k.rows.times(&self.to_end).plain(), dstate.plain());
        du.update(Update::Add, p.transposed(), d_o.plain());
        let mut dv = du.clone();
        for j in (0..CHUNK).rev() {
            for c in 0..dv.vectors() {
                let mut rest = du[j][c];
                for i in j + 1..CHUNK {
                    rest -= dv[i][c] * n.scalars(i)[j];
                }
                (du[j][c], dv[j][c]) = (rest, rest * self.beta[j]);
            }
        }
        [du, dv]
    }

    #[inline(always)]
    fn carry_back(&self, d_o: &Tile, dv: &Tile, dstate: &mut Tile) {
        dstate.scale_rows(self.whole_decay());
        dstate.update(Update::Add, self.q.rows.times(&self.from_start).transposed(), d_o.plain());
        if self.erases {
            dstate.update(Update::Subtract, self.k.rows.times(&self.from_start).transposed(), dv.plain());
        }
    }

    /// Adds the gradients that pass through P and N below their diagonals.
    #[inline(always)]
    fn pairs_backward(&self, dp: &Tile, minus_dn: &Tile, roles: &mut Roles) {
        let q = &self.q.rows;
        let k = &self.k.rows;
        for c in 0..k.vectors() {
            for j in 0..CHUNK {
                let mut decay = Lanes::ONE;
                let mut is_read = Lanes::ZERO;
                for i in j + 1..CHUNK {
                    decay = fade(decay, self.decay[i][c]);
                    let by_q = decay * dp.scalars(i)[j];
                    let by_k = decay * minus_dn.scalars(i)[j];
                    roles.q_reads[i][c] += k[j][c] * by_q;
                    roles.k_erases[i][c] += k[j][c] * by_k;
                    is_read += q[i][c] * by_q - k[i][c] * by_k;
                }
                roles.k_is_read[j][c] = is_read;
            }
        }
    }

    /// Returns dg. A token's dg sums every read, at or after it, of a write before it.
    #[inline(always)]
    fn decay_backward(&self, roles: &Roles, state: &Tile, dstate: &Tile) -> Tile {
        let q = &self.q.rows;
        let k = &self.k.rows;
        let mut through_chunk = self.whole_decay().to_vec();
        for (channel, through) in through_chunk.iter_mut().enumerate() {
            *through *= dot(&state[channel], &dstate[channel]);
        }
        let mut dg = Tile::zeros(CHUNK, through_chunk.len());
        for (c, &through) in lanes(&through_chunk).iter().enumerate() {
            let mut read_in_chunk = Lanes::ZERO;
            let mut read_later = through;
            for i in (0..CHUNK).rev() {
                read_in_chunk +=
                    q[i][c] * roles.q_reads[i][c] - k[i][c] * (roles.k_erases[i][c] + roles.k_is_read[i][c]);
                dg[i][c] = read_in_chunk;
            }
            for i in 0..CHUNK {
                dg[i][c] += read_later;
                read_later += k[i][c] * roles.k_is_kept[i][c];
            }
        }
        dg
    }
}
