// Decays and documents within a chunk.
#pragma once
#include "delta.cuh"

// A stronger decay differs from this one by under 1e-13, and would cost the running sums their precision.
constexpr float LEAST_LOG_DECAY = -30;

// KDA's decay between two tokens differs per channel, so it must go into the operands. At level h, tokens whose
// indices first differ in bit h decay to and from the boundary between their halves: both factors are at most 1,
// whatever the gates. GDN has one level, with every pair in it and no factors.
constexpr int LEVELS = PER_CHANNEL ? 6 : 1, LEVELS_IN_BLOCK = 4;

bool level_has_blocks(int level, int a, int b) {
    return !PER_CHANNEL || (level < LEVELS_IN_BLOCK ? a == b : (a ^ b) >> (level - LEVELS_IN_BLOCK) == 1);
}

// Given that it has their blocks.
bool level_has_tokens(int level, int row, int col) { return !PER_CHANNEL || level >= LEVELS_IN_BLOCK || (row ^ col) >> level == 1; }

// The sum of `value` over this lane and those before it, or with BACKWARD, after it.
template <bool BACKWARD = false> float warp_running_sum(float value) {
    UNROLL for (int step = 1; step < WARP; step *= 2) {
        const int from = BACKWARD ? lane() + step : lane() - step;
        const float other = shuffle(value, from & (WARP - 1));
        if (from >= 0 && from < WARP) value += other;
    }
    return value;
}

// One head's gates over a chunk, in shared memory. Call `fetch` and `accumulate`, each followed by a barrier.
struct alignas(16) Gates {
    float total[CHUNK][PER_CHANNEL ? KEY_DIM + 8 : 1];  // G, in units of log 2.
    int first[CHUNK];                                   // Where each token's document starts; negative if before the chunk.

    void fetch(const Chunk& chunk, Matrix<const float> g, const int* positions, int head) {
        if constexpr (PER_CHANNEL) copy_rows<THREADS, KEY_DIM>(total, chunk.of(g, head * KEY_DIM), chunk.valid);
        const int token = threadIdx.x, real = lesser(token, chunk.valid - 1);
        if (token >= CHUNK) return;
        first[token] = real - positions[chunk.first_token + real];
        if (!PER_CHANNEL) total[token][0] = token == real ? g[chunk.first_token + token][head] : 0;
    }

    void accumulate(int warp) {
        const auto step = [](float g) { return (g < LEAST_LOG_DECAY ? LEAST_LOG_DECAY : g) * LOG2_E; };
        if constexpr (PER_CHANNEL) {
            for (int channel = threadIdx.x; channel < KEY_DIM; channel += THREADS) {
                float sum = 0;
                UNROLL_BY(16) for (int token = 0; token < CHUNK; token++) total[token][channel] = sum += step(total[token][channel]);
            }
        } else if (warp == 0) {
            const float early = warp_running_sum(step(total[lane()][0])), late = warp_running_sum(step(total[WARP + lane()][0]));
            total[lane()][0] = early, total[WARP + lane()][0] = late + shuffle(early, WARP - 1);
        }
    }

    // The decay between two tokens, given in either order, and from the chunk's start to one.
    float between(int a, int b, int channel = 0) const { return power_of_two(-fabsf(total[a][channel] - total[b][channel])); }
    float from_start(int token, int channel = 0) const { return power_of_two(total[token][channel]); }

    // What is left of E for the product of token i with token j, once the operands have their factors.
    float pair_weight(int i, int j) const { return j > i || j < first[i] ? 0 : PER_CHANNEL ? 1 : between(i, j); }

    // KDA's factors for one tile of q or k: at a level, Γ, and Λ.
    Sums at_level(int level, int block, int tile) const {
        return factors(block, tile, [&](int token, int channel) { return between(token, (token >> level | 1) * (1 << level) - 1, channel); });
    }
    Sums incoming(int block, int tile) const {
        return factors(block, tile, [&](int token, int channel) { return from_start(token, channel); });
    }
    Sums outgoing(int block, int tile) const {
        return factors(block, tile, [&](int token, int channel) { return between(token, CHUNK - 1, channel); });
    }

    template <class Factor> static Sums factors(int block, int tile, Factor factor) {
        return generate([&](int, int row, int col) { return PER_CHANNEL ? factor(block * TILE + row, tile * TILE + col) : 1.0f; });
    }
};

// A tile of q or k with its factors, as an operand.
Tile with_factors(const Tile& tile, const Sums& factors) { return PER_CHANNEL ? rounded(widened(tile) * factors) : tile; }
