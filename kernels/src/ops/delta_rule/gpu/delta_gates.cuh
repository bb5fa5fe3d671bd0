// Decays and documents within a chunk.
#pragma once
#include "delta.cuh"

// A stronger decay differs from this one by under 1e-13, and would cost the running sums their precision.
constexpr float MIN_LOG_DECAY = -30;

// KDA's decay between two tokens differs per channel, so it must go into the operands. At level h, tokens whose
// indices first differ in bit h decay to and from the boundary between their halves: both factors are at most 1,
// whatever the gates. The level WHOLE has every pair. GDN needs no factors there, and KDA's go through the middle of
// the chunk's decay, if that is gentle: they then lie within 2^±48.
constexpr int LEVELS = 6;
constexpr int LEVELS_IN_BLOCK = 4;
constexpr int WHOLE = -1;
constexpr float GENTLE_DECAY = 96;

bool level_has_blocks(int level, int a, int b) {
    return level < LEVELS_IN_BLOCK ? a == b : (a ^ b) >> (level - LEVELS_IN_BLOCK) == 1;
}

// Whether a level has a pair of tokens, given that it has their blocks.
bool level_has_tokens(int level, int row, int col) { return level >= LEVELS_IN_BLOCK || (row ^ col) >> level == 1; }

// Some steps give each lane two of a chunk's tokens. The second half of a wider warp repeats the first's work.
constexpr int HALF_CHUNK = CHUNK / 2;

// A prefix sum over 32 lanes: the sum of `value` over this lane and the earlier ones, or with BACKWARD the later ones.
template <bool BACKWARD = false> float warp_running_sum(float value) {
    UNROLL for (int step = 1; step < HALF_CHUNK; step *= 2) {
        const int from = BACKWARD ? lane() % HALF_CHUNK + step : lane() % HALF_CHUNK - step;
        const float other = shuffle(value, from & (HALF_CHUNK - 1));
        if (from >= 0 && from < HALF_CHUNK) value += other;
    }
    return value;
}

// One head's gates over a chunk, in shared memory. KDA must `accumulate` once they have landed.
struct alignas(16) Gates {
    float total[CHUNK][PER_CHANNEL ? KEY_DIM + 8 : 1];  // G, in units of log 2.
    int first[CHUNK];  // Where each token's document starts; negative if before the chunk.
    float beta[CHUNK];

    SavedGates& saved() { return reinterpret_cast<SavedGates*>(this + 1)[-1]; }

    void fetch_channels(const Chunk& chunk, Matrix<const float> g, int head) {
        if constexpr (PER_CHANNEL) copy_rows<THREADS, KEY_DIM>(total, chunk.of(g, head * KEY_DIM), chunk.valid);
    }

    // A whole warp loads one of three parts, two tokens a lane.
    void fetch(const Chunk& chunk, Matrix<const float> g, Matrix<const float> betas, const int* positions, int head,
               int part) {
        fetch_channels(chunk, g, head);
        const int early = lane() % HALF_CHUNK;
        const int late = HALF_CHUNK + lane() % HALF_CHUNK;
        const auto own = [&](Matrix<const float> tensor, int token) {
            return token < chunk.valid ? tensor[chunk.first_token + token][head] : 0;
        };
        const auto start = [&](int token) { return token - positions[chunk.first_token + token]; };
        const auto raised = [](float value) { return value < MIN_BETA ? MIN_BETA : value; };
        if (part == 0) {
            const int a = start(lesser(early, chunk.valid - 1));
            const int b = start(lesser(late, chunk.valid - 1));
            first[early] = a;
            first[late] = b;
        } else if (part == 1) {
            const float a = own(betas, early);
            const float b = own(betas, late);
            beta[early] = raised(a);
            beta[late] = raised(b);
        } else if (part == 2 && !PER_CHANNEL) {
            const float a = own(g, early);
            const float b = own(g, late);
            const float sum = warp_running_sum(step(a));
            total[early][0] = sum;
            total[late][0] = warp_running_sum(step(b)) + shuffle(sum, HALF_CHUNK - 1);
        }
    }

    // Writes the record's scales and gates. Every thread calls it, the first CHUNK of them with their tokens' norms.
    void store(Prepared& record, float q_norm, float k_norm, float scale) {
        Scales& scales = record.scales;
        const int token = threadIdx.x;
        const int last = CHUNK - 1;
        if (token < CHUNK) {
            const float in = first[token] >= 0 ? 0 : PER_CHANNEL ? 1 : from_start(token);
            scales.q_norm[token] = q_norm;
            scales.q_in[token] = q_norm * in * scale;
            scales.k_norm[token] = k_norm;
            scales.k_in[token] = k_norm * in;
            scales.k_out[token] = k_norm * pair_weight(last, token);
        }
        for (int channel = threadIdx.x; channel < sizeof(scales.carry) / sizeof(float); channel += THREADS) {
            scales.carry[channel] = first[last] >= 0 ? 0 : from_start(last, channel % GATES);
        }
        if (threadIdx.x < sizeof(SavedGates) / 16) {
            assign(reinterpret_cast<uint4*>(&record.gates) + threadIdx.x,
                   reinterpret_cast<uint4*>(&saved())[threadIdx.x]);
        }
    }

    // KDA's running sums. The whole block must call it.
    void accumulate() {
        for (int channel = threadIdx.x; channel < KEY_DIM; channel += THREADS) {
            float sum = 0;
            UNROLL for (int base = 0; base < CHUNK; base += TILE) {
                float steps[TILE];
                UNROLL for (int n = 0; n < TILE; n++) steps[n] = step(total[base + n][channel]);
                UNROLL for (int n = 0; n < TILE; n++) total[base + n][channel] = sum += steps[n];
            }
        }
        __syncthreads();
    }

    static float step(float g) { return (g < MIN_LOG_DECAY ? MIN_LOG_DECAY : g) * LOG2_E; }

    // Whether the chunk's decay is weak enough for the level WHOLE to replace all the others. The whole warp must call
    // it.
    bool gentle() const {
        float most = 0;
        if (PER_CHANNEL) {
            for (int channel = lane(); channel < KEY_DIM; channel += WARP) {
                most = fmaxf(most, -total[CHUNK - 1][channel]);
            }
        }
        return !PER_CHANNEL || __uint_as_float(uniform(__float_as_uint(reduce<WARP>(most, Max{})))) <= GENTLE_DECAY;
    }

    // The decay between two tokens, given in either order, and from the chunk's start to one.
    float between(int a, int b, int channel = 0) const {
        return ex2_approx(-fabsf(total[a][channel] - total[b][channel]));
    }
    float from_start(int token, int channel = 0) const { return ex2_approx(total[token][channel]); }

    // The masked decay E from token j to token i. KDA's operands carry the decay already, so there it is 1 or 0.
    float pair_weight(int i, int j) const {
        const float decay = PER_CHANNEL ? 1 : between(i, j);
        return (j > i) | (j < first[i]) ? 0 : decay;
    }

    // KDA's factors for one tile of q or k: at a level, as the `later` token of its pairs or the earlier; Γ; and Λ.
    Accumulator at_level(int level, int block, int tile, bool later) const {
        return factors(block, tile, [&](int token, int channel) {
            if (level != WHOLE) return between(token, (token >> level | 1) * (1 << level) - 1, channel);
            const float from_middle = total[token][channel] - total[CHUNK - 1][channel] / 2;
            return ex2_approx(later ? from_middle : -from_middle);
        });
    }
    Accumulator incoming(int block, int tile) const {
        return factors(block, tile, [&](int token, int channel) { return from_start(token, channel); });
    }
    Accumulator outgoing(int block, int tile) const {
        return factors(block, tile, [&](int token, int channel) { return between(token, CHUNK - 1, channel); });
    }

    template <class Factor> static Accumulator factors(int block, int tile, Factor factor) {
        return generate(
            [&](int, int row, int col) { return PER_CHANNEL ? factor(block * TILE + row, tile * TILE + col) : 1.0f; });
    }
};

// A tile of q or k with its factors, as an operand.
Tile with_factors(const Tile& tile, const Accumulator& factors) {
    return PER_CHANNEL ? rounded(widened(tile) * factors) : tile;
}
