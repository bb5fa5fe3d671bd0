// A pass of `delta_grads` with a gate per key channel: KDA.
#pragma once
#include "delta_grads.cuh"

struct GateTerms {
    Accumulator later, earlier;
};

// Adds the gradient that reaches tile c of q and k through the states, and from each token's product with itself.
GateTerms add_state_grads(const Shared& s, const Own& own, int c, const StateProducts& products, int n, Accumulator& dq,
                          Accumulator& dk) {
    const int block = own.block;
    const int first = block * TILE;
    const Accumulator in = own.keys.gates.incoming(block, c);
    const Accumulator q = widened(own.keys.q.get(block, c));
    const Accumulator k = widened(own.keys.k.get(block, c));
    const Accumulator q_reads = times_rows(products.q_reads[n], own.keys.scales.q_in + first) * in;
    const Accumulator k_reads = times_rows(products.k_reads[n], own.keys.scales.k_in + first) * in;
    const Accumulator k_writes =
        times_rows(products.k_writes[n], own.keys.scales.k_out + first) * own.keys.gates.outgoing(block, c);
    for_each([&](int e, int row, int) {
        dq[e] += q_reads[e] + s.diagonals[0][first + row] * k[e];
        dk[e] += k_writes[e] - k_reads[e] + s.diagonals[0][first + row] * q[e];
    });
    return {generate([&](int e, int, int) { return q[e] * q_reads[e] - k[e] * k_reads[e]; }), k * k_writes};
}

// Adds the gradient that reaches tile c of q and k through one level's pairs of tokens. Their blocks' indices differ by
// FIRST to LAST, in xor.
template <int FIRST, int LAST> void add_level_grads(const Shared& s, const Own& own, int level, int c, Accumulator& dq,
                                                    Accumulator& dk, Accumulator& later) {
    const int block = own.block;
    const Accumulator as_later = own.keys.gates.at_level(level, block, c, true);
    const Accumulator as_earlier = own.keys.gates.at_level(level, block, c, false);
    const Tile own_k = own.keys.k.get(block, c);
    const Tile later_q = with_factors(own.keys.q.get(block, c), as_later);
    const Tile later_k = with_factors(own_k, as_later);
    const Tile earlier_k = with_factors(own_k, as_earlier);
    const auto of_level = [&](const Tile& pairs) {
        return masked(pairs, [&](int row, int col) { return LAST > 0 || level_has_tokens(level, row, col); });
    };

    Accumulator q_reads = {};
    Accumulator k_reads = {};
    Accumulator k_is_read = {};
    UNROLL for (int n = FIRST; n <= LAST; n++) {
        const int other = block ^ n;
        const auto operand = [&](const KeyRows& rows, const Tile& mine, const Accumulator& factors) {
            return transposed(n == 0 ? mine : with_factors(rows.get(other, c), factors));
        };
        if (other <= block) {
            const Tile k = operand(own.keys.k, earlier_k, own.keys.gates.at_level(level, other, c, false));
            mma(q_reads, of_level(s.pairs[0](block, other).get()), k);
            mma(k_reads, of_level(s.pairs[1](block, other).get()), k);
        }
        if (n == 0 || other > block) {
            const Accumulator theirs = own.keys.gates.at_level(level, other, c, true);
            mma(k_is_read, of_level(s.pairs[0](other, block).get_transposed()), operand(own.keys.q, later_q, theirs));
            mma(k_is_read, of_level(s.pairs[1](other, block).get_transposed()), operand(own.keys.k, later_k, theirs));
        }
    }
    // A pair enters `later` at both its tokens, with opposite signs. Using the rounded operands makes those cancel
    // exactly.
    const Accumulator q = widened(later_q);
    const Accumulator reader = widened(later_k);
    const Accumulator read = widened(earlier_k);
    for_each([&](int e, int, int) {
        dq[e] += as_later[e] * q_reads[e];
        dk[e] += as_later[e] * k_reads[e] + as_earlier[e] * k_is_read[e];
        later[e] += q[e] * q_reads[e] + reader[e] * k_reads[e] - read[e] * k_is_read[e];
    });
}

void add_all_levels(const Shared& s, const Own& own, bool gentle, int c, Accumulator& dq, Accumulator& dk,
                    Accumulator& later) {
    if (gentle) return add_level_grads<0, 3>(s, own, WHOLE, c, dq, dk, later);
    UNROLL_BY(1) for (int level = 0; level < LEVELS_IN_BLOCK; level++) {
        add_level_grads<0, 0>(s, own, level, c, dq, dk, later);
    }
    add_level_grads<1, 1>(s, own, LEVELS_IN_BLOCK, c, dq, dk, later);
    add_level_grads<2, 3>(s, own, LEVELS_IN_BLOCK + 1, c, dq, dk, later);
}

// Stores dg of this warp's tile n, which may lie past the last. The whole block must call it.
void store_gate_grads(Shared& s, const Own& own, const Pass& pass, int n, const GateTerms& terms, Matrix<float> dg) {
    const int block = own.block;
    const int c = own.tile(n);
    Accumulator later, earlier;
    if (own.has(n)) {
        later = running_sums<false>(terms.later, s.by_block[0][block] + c * TILE);
        earlier = running_sums<true>(terms.earlier, s.by_block[1][block] + c * TILE);
    }
    __syncthreads();
    if (!own.has(n)) return;
    const Accumulator rest = generate([&](int, int, int col) {
        float sum = s.state_share[c * TILE + col];
        UNROLL for (int step = 1; step < BLOCKS; step++) {
            sum += s.by_block[(block ^ step) < block][block ^ step][c * TILE + col];
        }
        return sum;
    });
    const Matrix<float> target = pass.chunk.of(dg, pass.head * KEY_DIM + c * TILE, block * TILE);
    const int valid = pass.chunk.valid - block * TILE;
    const Accumulator before = load_rows(target, pass.adds() ? valid : 0);
    const Accumulator acc =
        generate([&](int e, int, int) { return later[e] + earlier[e] + rest[e] + (SLICES > 1 ? before[e] : 0); });
    for_each([&](int e, int row, int col) {
        if (e % 2 == 0 && row < valid)
            st_global(reinterpret_cast<uint2*>(target[row] + col),
                      uint2{__float_as_uint(acc[e]), __float_as_uint(acc[e + 1])});
    });
}

struct Carried {};

// Runs one pass, with the contract of `run_pass` in delta_gdn_grads.cuh.
template <class Wait, class Release> void run_pass(Shared& s, const Own& own, const Pass& pass, float scale,
                                                   Accumulator (&dq)[OWN_TILES], Accumulator (&dk)[OWN_TILES], Carried&,
                                                   const GateGrads& out, Wait wait_for_keys, Release release_values) {
    UNROLL for (int first = 0; first < OWN_TILES; first += BATCH) {
        const StateProducts products = multiply_states(own, first);
        if (first == 0) {
            wait_for_keys();
            find_pairs_and_state_share(s, own, scale);
            own.keys.gates.accumulate();
        }
        if (first + BATCH >= OWN_TILES) {
            if (first > 0) __syncthreads();
            release_values();
            store_beta_grads(s, own, pass, out.dbeta);
        }
        const bool gentle = own.keys.gates.gentle();
        UNROLL for (int n = first; n < lesser(first + BATCH, OWN_TILES); n++) {
            GateTerms terms = {};
            if (own.has(n)) {
                terms = add_state_grads(s, own, own.tile(n), products, n - first, dq[n], dk[n]);
                add_all_levels(s, own, gentle, own.tile(n), dq[n], dk[n], terms.later);
            }
            store_gate_grads(s, own, pass, n, terms, out.dg);
        }
    }
}
