// A pass of `delta_grads` for Mamba2, whose heads share B and C (k and q). C Bᵀ is computed once for a work tile. The
// heads' dP add up in registers, and their sum is multiplied by B and C once.
#pragma once
#include "delta_head_grads.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int PAIR_TILES = Triangle<Tile>::COUNT;
constexpr int OWN_PAIR_TILES = (PAIR_TILES + WARPS - 1) / WARPS;

// This warp's tiles of the triangle of pairs, through a work tile's passes.
struct Carried {
    Accumulator products[OWN_PAIR_TILES], grads[OWN_PAIR_TILES];

    // Calls `visit(n, block, other)` for each of the warp's tiles.
    template <class Visit> static void for_each_tile(const Own& own, Visit visit) {
        UNROLL for (int n = 0; n < OWN_PAIR_TILES; n++) {
            const int index = own.warp + n * WARPS;
            const int block = (index >= 1) + (index >= 3) + (index >= 6);
            if (index < PAIR_TILES) visit(n, block, index - block * (block + 1) / 2);
        }
    }

    void multiply_keys(const Own& own) {
        for_each_tile(own, [&](int n, int block, int other) {
            UNROLL_BY(2) for (int c = 0; c < KEY_TILES; c++) {
                mma(products[n], own.keys.q.get(block, c), own.keys.k.get(other, c));
            }
        });
    }

    // Adds the pass's dP. Stores the sums of its terms in dg by column and by row, and its diagonals.
    void add_pass(Shared& s, const Own& own) {
        for_each_tile(own, [&](int n, int block, int other) {
            const Gates& gates = own.keys.gates;
            Accumulator plain = {};
            UNROLL for (int v = 0; v < SLICE_TILES; v++) {
                mma(plain, own.values.d_o.get(block, v), own.values.u.get(other, v));
            }
            const Accumulator terms = generate([&](int e, int row, int col) {
                const int i = block * TILE + row;
                const int j = other * TILE + col;
                const float weighted = plain[e] * (gates.pair_weight(i, j) * gates.beta[j]);
                grads[n][e] += weighted;
                return may_be_diagonal(e) && i == j ? 0 : weighted * products[n][e];
            });
            PerRow by_row = {};
            by_row.combine(terms, Add{});
            store_column_sums(terms, s.by_block[0][block] + other * TILE);
            by_row.store_sums(s.by_block[1][other] + block * TILE);
            if (block != other) return;
            for_diagonal(plain, [&](int i, float value) { s.diagonals[0][block * TILE + i] = value; });
            for_diagonal(plain * products[n], [&](int i, float value) { s.diagonals[1][block * TILE + i] = value; });
        });
    }
};

// Stores dβ, and the chunk's share of the skip weight's gradient, by one warp. β multiplies all that its token writes,
// so β dβ is the sum of the terms that the token has in dg as the earlier of two.
void store_step_grads(const Shared& s, const Own& own, const Pass& pass, const GateGrads& out) {
    float skipped = 0;
    UNROLL for (int first = 0; first < CHUNK; first += WARP) {
        const int token = first + lane();
        const float written = s.token_total(1, token) + s.column_total(0, token);
        pass.add(out.dbeta, token, written / own.keys.gates.beta[token] + s.diagonals[1][token]);
        skipped += s.diagonals[0][token];
    }
    skipped = reduce<WARP>(skipped, Add{});
    if (lane() == 0) out.dskip[pass.chunk.index * SLICES + pass.slice][pass.head] = skipped;
}

// Runs one pass, as the `run_pass` of delta_gdn_grads.cuh does.
template <class Wait, class Release> void run_pass(Shared& s, const Own& own, const Pass& pass, float,
                                                   Accumulator (&dq)[OWN_TILES], Accumulator (&dk)[OWN_TILES],
                                                   Carried& pairs, const GateGrads& out, Wait wait_for_keys,
                                                   Release release_values) {
    const bool is_last = pass.step + 1 == SHARING * SLICES;
    add_state_grads(s, own, dq, dk, wait_for_keys);
    if (pass.step == 0) pairs.multiply_keys(own);
    pairs.add_pass(s, own);
    // The first warps have more pairs.
    constexpr int FREE_WARPS = WARPS - PAIR_TILES % WARPS;
    if (WARPS - 1 - own.warp < FREE_WARPS) find_state_share(s, own, WARPS - 1 - own.warp, FREE_WARPS);
    if (is_last) {
        pairs.for_each_tile(own,
                            [&](int n, int block, int other) { s.pairs[0](block, other) = rounded(pairs.grads[n]); });
    }
    __syncthreads();
    release_values();
    if (own.warp == 1) store_step_grads(s, own, pass, out);
    if (own.warp == 2) {
        store_gate_grads(s, pass, out.dg, [&](int token) {
            float sum = -s.column_total(0, token);
            UNROLL for (int other = 0; other < BLOCKS; other++) {
                if (other <= token / TILE) sum += s.by_block[1][other][token];
            }
            return sum;
        });
    }
    if (is_last) add_pair_grads(s, own, dq, dk, [] {});
}
