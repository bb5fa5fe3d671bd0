// What `delta_grads` does in the same way for every kind of gate.
#pragma once
#if HOPPER
#include "hopper_delta_grads.cuh"
#else
#include "portable_delta_grads.cuh"
#endif

// dg at token t is the sum of `later` over the tokens from t on, `earlier` over those before t, and the state's share.
struct Shared : Operands {
    LoadBarrier load_barriers[2];  // For the values, and for keys that come later.
    int later_work_tile;           // The one after the next.
    // dP's, which KDA keeps apart since its two shares of dg cancel; and β² dβ. Mamba2: that of dO Uᵀ, and it times C
    // Bᵀ.
    float diagonals[2][CHUNK];
    float state_share[KEY_DIM];        // γ∘rowsum(S∘dS).
    float by_token[4][GROUPS][CHUNK];  // Sets of sums over a group's channels.
    // KDA: `later` and `earlier`, summed over each block's tokens. GDN: `later` from the pairs of dP and of dN, summed
    // over each block's rows, and last over all columns. Mamba2: that from dP, summed over each block's rows, and over
    // each block's columns.
    Either<PER_CHANNEL, float[2][BLOCKS][KEY_DIM], float[2][BLOCKS + 1][CHUNK]> by_block;

    float token_total(int set, int token) const {
        float total = 0;
        UNROLL for (int group = 0; group < GROUPS; group++) total += by_token[set][group][token];
        return total;
    }

    // With one gate per head: the sum of a token's column in a set of `by_block`.
    float column_total(int set, int token) const {
        float total = 0;
        UNROLL for (int block = 0; block < BLOCKS; block++) {
            if (block >= token / TILE) total += by_block[set][block][token];
        }
        return total;
    }
};

// Fills `state_share` for every `step`th tile of channels, from `first` on.
void find_state_share(Shared& s, const Own& own, int first, int step) {
    for (int c = first; c < KEY_TILES; c += step) {
        Accumulator products = {};
        UNROLL for (int v = 0; v < SLICE_TILES; v++) {
            mma(products, own.values.state.get_transposed(v, c), right_transposed(own.values.dstate, v, c));
        }
        for_diagonal(products, [&](int i, float value) {
            s.state_share[c * TILE + i] = value * own.keys.scales.carry[(c * TILE + i) % GATES];
        });
    }
}

#if DELTA
// This warp's block row of dP = dO Uᵀ, or with `erasing` of dN = -dV Uᵀ.
//
// GDN: a pair of tokens adds to `later` at the second, and takes from it at the first. With a repeated key the sum
// over pairs cancels almost wholly, so it is taken here, before the rounding.
void find_pair_grads(Shared& s, const Own& own, bool erasing, float scale) {
    const int block = own.block;
    const int first = block * TILE;
    Accumulator grads[BLOCKS], products[BLOCKS];
    multiply_pairs(own, erasing, grads, products);
    const float* norms = erasing ? own.keys.scales.k_norm : own.keys.scales.q_norm;
    const Accumulator by_row = generate([&](int, int row, int) { return norms[first + row] * (erasing ? -1 : scale); });
    PerRow later = {};
    Accumulator diagonal = {};
    UNROLL for (int other = 0; other < BLOCKS; other++) if (other <= block) {
        const Accumulator weighted = generate([&](int e, int row, int col) {
            const int j = other * TILE + col;
            return grads[other][e] * by_row[e] *
                   (own.keys.gates.pair_weight(first + row, j) * own.keys.scales.k_norm[j]);
        });
        const Accumulator apart = generate([&](int e, int row, int col) {
            return may_be_diagonal(e) && first + row == other * TILE + col ? 0 : weighted[e];
        });
        diagonal = grads[other];  // The last block's stays.
        s.pairs[erasing](block, other) =
            rounded(generate([&](int e, int, int) { return PER_CHANNEL || erasing ? apart[e] : weighted[e]; }));
        if (PER_CHANNEL) continue;
        const Accumulator terms = apart * products[other];
        later.combine(terms, Add{});
        store_column_sums(terms, s.by_block[erasing][block] + other * TILE);
    }
    for_diagonal(diagonal, [&](int row, float value) {
        const int i = first + row;
        s.diagonals[erasing][i] =
            erasing ? value : value * own.keys.scales.q_norm[i] * scale * own.keys.scales.k_norm[i];
    });
    if (!PER_CHANNEL) later.store_sums(s.by_block[erasing][BLOCKS * !PER_CHANNEL] + first);
}

// The work on pairs of tokens, and on pairs of states. A barrier must follow.
void find_pairs_and_state_share(Shared& s, const Own& own, float scale) {
    UNROLL_BY(1) for (int erasing = own.group; erasing < 2; erasing += GROUPS) find_pair_grads(s, own, erasing, scale);
    if (own.block >= 2) return;  // They have the most pairs.
    find_state_share(s, own, own.group * 2 + own.block, 2 * GROUPS);
}

// Stores dβ, after a barrier.
void store_beta_grads(const Shared& s, const Own& own, const Pass& pass, Matrix<float> dbeta) {
    const int token = threadIdx.x;
    if (token >= CHUNK) return;
    pass.add(dbeta, token, s.diagonals[1][token] / (own.keys.gates.beta[token] * own.keys.gates.beta[token]));
}
#endif

// The L2 norm's backward removes the part of the gradient along x. A barrier must come between its two steps.
struct Normed {
    const KeyRows& x;
    const float* norms;
    const Accumulator (&dx)[OWN_TILES];
    int set;

    void measure(Shared& s, const Own& own) const {
        PerRow dots = {};
        UNROLL for (int n = 0; n < OWN_TILES; n++) {
            if (DELTA && own.has(n)) {
                dots.combine(widened(x.get(own.block, own.tile(n))) * dx[n], Add{});
            }
        }
        dots.store_sums(s.by_token[set][own.group] + own.block * TILE);
    }

    void store(const Shared& s, const Own& own, const Pass& pass, Matrix<bf16> out) const {
        const int first = own.block * TILE;
        const Accumulator along = generate([&](int, int row, int) {
            return s.token_total(set, first + row) * norms[first + row] * norms[first + row];
        });
        out = pass.chunk.of(out, pass.key_head * KEY_DIM + own.tile(0) * TILE, first);
        UNROLL for (int n = 0; n < OWN_TILES; n++) if (own.has(n)) {
            const Accumulator values = widened(x.get(own.block, own.tile(n)));
            store_rows(out.from(0, n * TILE),
                       generate([&](int e, int, int) { return dx[n][e] - values[e] * along[e]; }),
                       pass.chunk.valid - first);
        }
    }
};
