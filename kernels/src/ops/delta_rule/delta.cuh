// What the delta rule's kernels share. Symbols are those of docs/kernels.md.
//
// A chunk is four blocks of 16 tokens. Tensor cores see q and k as they are stored: the L2 norms, the document masks
// and GDN's decays are per-token factors, applied in f32 to the results.
#pragma once
#include "tile.cuh"

constexpr int CHUNK = 64, BLOCKS = CHUNK / TILE, KEY_TILES = KEY_DIM / TILE, VALUE_TILES = VALUE_DIM / TILE;
constexpr int GATES = PER_CHANNEL ? KEY_DIM : 1;

// A stronger decay differs from this one by under 1e-13, and would cost the running sums their precision.
constexpr float LEAST_LOG_DECAY = -30;
// The backward divides by the square of beta.
constexpr float LEAST_BETA = 0x1p-30f;

struct Sizes { int length, chunks, key_heads, value_heads; };

// One chunk of one sequence. `index` counts the chunks of all sequences.
struct Chunk {
    i64 index, first_token;
    int valid;  // Tokens; the rest are read as zeros.

    Chunk(const Sizes& sizes, int sequence, int chunk)
        : index(i64(sequence) * sizes.chunks + chunk),
          first_token(i64(sequence) * sizes.length + chunk * CHUNK),
          valid(lesser(CHUNK, sizes.length - chunk * CHUNK)) {}
    Chunk(const Sizes& sizes, int index) : Chunk(sizes, index / sizes.chunks, index % sizes.chunks) {}

    // Where a value head's records of this chunk are.
    i64 record(const Sizes& sizes, int head) const { return index * sizes.value_heads + head; }
    // The part of a tensor that starts at this chunk's `token`, and at `col`.
    template <class T> Matrix<T> of(Matrix<T> tensor, int col, int token = 0) const { return {tensor[first_token + token] + col, tensor.stride}; }

    float beta(Matrix<const float> betas, int head, int token) const {
        const float value = token < valid ? betas[first_token + token][head] : 0;
        return value < LEAST_BETA ? LEAST_BETA : value;
    }
};

template <int COLS> struct ChunkRows : Rows<CHUNK, COLS> {
    void fetch(const Chunk& chunk, Matrix<const bf16> tensor, int col) { copy_rows<THREADS, COLS>(this->values, chunk.of(tensor, col), chunk.valid); }
};

// The blocks on and below the diagonal of a chunk's 64 x 64 matrix.
template <class Block> struct Triangle {
    static constexpr int COUNT = BLOCKS * (BLOCKS + 1) / 2;
    Block blocks[COUNT];

    Block& operator()(int row, int col) { return blocks[row * (row + 1) / 2 + col]; }
    const Block& operator()(int row, int col) const { return blocks[row * (row + 1) / 2 + col]; }
};

// ---- What `delta_prepare` leaves for the others, per chunk and value head

// With KDA, the decays in these go into `Decayed` instead.
struct alignas(16) Scales {
    float q_norm[CHUNK], k_norm[CHUNK];  // The reciprocal lengths.
    float q_in[CHUNK], k_in[CHUNK];      // Those times Γ, and for q the scale: reading the incoming state.
    float k_out[CHUNK];                  // Times Λ: writing to the outgoing state.
    float carry[PER_CHANNEL ? KEY_DIM : 8];  // γ, for KDA too.
};

struct Mixing {
    Triangle<PackedTile> a_transposed[1 + SPLIT];  // Each block of A transposed, and with SPLIT, what rounding lost.
    Triangle<PackedTile> p;
    Scales scales;
};
static_assert(sizeof(Mixing) == MIXING_BYTES);

// KDA's Q∘Γ, K∘Γ and K∘Λ, so that the scans need no exponentials.
struct Decayed { Tiles<BLOCKS, KEY_TILES> q_in, k_in, k_out; };

// ---- What the scans leave, transposed so that a slice of value columns is contiguous

using Writes = Tiles<VALUE_TILES, BLOCKS>;   // Uᵀ
using State = Tiles<VALUE_TILES, KEY_TILES>;  // Sᵀ or dSᵀ

// ---- Decays and documents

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

    void accumulate() {
        const auto step = [](float g) { return (g < LEAST_LOG_DECAY ? LEAST_LOG_DECAY : g) * LOG2_E; };
        if constexpr (PER_CHANNEL) {
            for (int channel = threadIdx.x; channel < KEY_DIM; channel += THREADS) {
                float sum = 0;
                UNROLL_BY(16) for (int token = 0; token < CHUNK; token++) total[token][channel] = sum += step(total[token][channel]);
            }
        } else if (warp() == 0) {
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

template <class Shared> Shared& shared_memory() {
    static_assert(sizeof(Shared) == SHARED_BYTES);
    return *reinterpret_cast<Shared*>(dynamic_shared());
}
