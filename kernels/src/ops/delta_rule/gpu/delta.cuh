// What the delta rule's kernels share. Symbols are those of docs/kernels.md.
//
// A chunk is four blocks of 16 tokens. Tensor cores see q and k as they are stored: the L2 norms, the document masks
// and GDN's decays are per-token factors, applied in f32 to the results. Without DELTA the layer is Mamba2. It has no
// norms, N or A: β stands for the keys' norm, and so U is V.
#pragma once
#include "tile.cuh"

// Tiles loaded as the B operand of `mma`.
Tile right(const PackedTile& tile) { return tile.get_right<false>(); }
Tile right_transposed(const PackedTile& tile) { return tile.get_right<true>(); }
template <class T> Tile right(const T& matrix, int row, int col) { return matrix.template get_right<false>(row, col); }
template <class T> Tile right_transposed(const T& matrix, int row, int col) {
    return matrix.template get_right<true>(row, col);
}

// acc += factor × tile.
void add_multiple(Accumulator& acc, float factor, const Tile& tile) {
    const Accumulator values = widened(tile);
    for_each([&](int e, int, int) { acc[e] += factor * values[e]; });
}

// ---- Chunks

constexpr int CHUNK = 64;
constexpr int BLOCKS = CHUNK / TILE;
constexpr int KEY_TILES = KEY_DIM / TILE;
constexpr int VALUE_TILES = VALUE_DIM / TILE;
constexpr int GATES = PER_CHANNEL ? KEY_DIM : 1;

// The backward divides by the square of beta.
constexpr float MIN_BETA = 0x1p-30f;

struct Sizes {
    int length, chunks, key_heads, value_heads;
};

// One chunk of one sequence. `index` counts the chunks of all sequences.
struct Chunk {
    i64 index, first_token;
    int sequence, start;  // `start` is its first token within that sequence.
    int valid;            // Its number of tokens; the rest are read as zeros.

    Chunk(const Sizes& sizes, int sequence, int chunk)
        : index(i64(sequence) * sizes.chunks + chunk),
          first_token(i64(sequence) * sizes.length + chunk * CHUNK),
          sequence(sequence),
          start(chunk * CHUNK),
          valid(lesser(CHUNK, sizes.length - chunk * CHUNK)) {}
    Chunk(const Sizes& sizes, int index) : Chunk(sizes, index / sizes.chunks, index % sizes.chunks) {}

    // The index of a value head's records of this chunk.
    i64 record(const Sizes& sizes, int head) const { return index * sizes.value_heads + head; }
    // The part of a tensor that starts at this chunk's `token`, and at `col`.
    template <class T> Matrix<T> of(Matrix<T> tensor, int col, int token = 0) const {
        return tensor.from(first_token + token, col);
    }
};

// 64 KiB of shared memory cannot hold a chunk's operands. AMD's kernels keep only their addresses there, and read
// through the cache.
#if WIDE_WAVES
template <int COLS> struct ChunkRows : RowsInPlace {
    void fetch(const Chunk& chunk, Matrix<const bf16> tensor, int col) {
        rows = chunk.of(tensor, col);
        valid = chunk.valid;
    }
};
template <class T> using Record = InPlace<T>;
#else
template <int COLS> struct ChunkRows : Rows<CHUNK, COLS> {
    void fetch(const Chunk& chunk, Matrix<const bf16> tensor, int col) {
        copy_rows<THREADS, COLS>(this->values, chunk.of(tensor, col), chunk.valid);
    }
};
template <class T> using Record = T;
#endif

// The blocks on and below the diagonal of a chunk's 64 x 64 matrix.
template <class Block> struct Triangle {
    static constexpr int COUNT = BLOCKS * (BLOCKS + 1) / 2;
    Block blocks[COUNT];

    Block& operator()(int row, int col) { return blocks[row * (row + 1) / 2 + col]; }
    const Block& operator()(int row, int col) const { return blocks[row * (row + 1) / 2 + col]; }
};

template <int N> struct Count {
    static constexpr int VALUE = N;
};

// Calls `work(Count<block + 1>)`, which has the number of blocks in that row of the triangle as a constant. Loops over
// those blocks then have no branches.
template <int N = 1, class Work> void for_row(int block, Work work) {
    if constexpr (N == BLOCKS) work(Count<N>{});
    else if (block + 1 == N) work(Count<N>{});
    else for_row<N + 1>(block, work);
}

// ---- What `delta_prepare` leaves for the others, per chunk and value head

// Per-token factors. With KDA, their decays go into `Decayed` instead. Its alignment keeps every tile of a record on
// whole cache lines.
struct alignas(128) Scales {
    float q_norm[CHUNK], k_norm[CHUNK];      // The reciprocal lengths.
    float q_in[CHUNK], k_in[CHUNK];          // The norms times Γ, and for q the scale: reading the incoming state.
    float k_out[CHUNK];                      // The norm times Λ: writing to the outgoing state.
    float carry[PER_CHANNEL ? KEY_DIM : 8];  // γ, for KDA too.
};

// The part of a chunk's record that the state's update reads.
struct Writing {
#if DELTA
    Triangle<PackedTile> a_transposed[1 + SPLIT];  // Each block of A transposed, and with SPLIT, what rounding lost.
#endif
    Scales scales;
};

struct Mixing : Writing {
    Triangle<PackedTile> p;
};

// The part of `Gates` that the backward cannot load from g.
struct alignas(16) SavedGates {
    float words[PER_CHANNEL ? 2 : 3][CHUNK];
};

struct Prepared : Mixing {
    SavedGates gates;
};
static_assert(sizeof(Prepared) == PREPARED_BYTES);

#if WIDE_WAVES
struct KeyTiles : Tiles<BLOCKS, KEY_TILES> {
    void set(int row, int col, const Tile& tile) { tiles[row][col] = tile; }
};
#else
// A chunk of keys as 8 x 8 matrices in the order of registers, evenly spaced both ways.
struct alignas(16) KeyTiles {
    static constexpr int DOWN = WARP * sizeof(u32);
    static constexpr int ACROSS = 2 * BLOCKS * DOWN;
    u32 quarters[2 * KEY_TILES][2 * BLOCKS][WARP];

    void set(int row, int col, const Tile& tile) {
        UNROLL for (int i = 0; i < 4; i++) quarters[2 * col + i / 2][2 * row + i % 2][lane()] = tile.quarters[i];
    }
    template <bool TRANSPOSE> Tile get_right(int row, int col) const {
        return load_right<TRANSPOSE>(
            [&](int lower, int further) { return quarters[2 * col + further][2 * row + lower] + lane() % 8 * 4; });
    }
};
#endif

// KDA's K∘Γ, K∘Λ and Q∘Γ, so that the scans need no exponentials.
struct Decayed {
    KeyTiles k_in, k_out, q_in;
};

// ---- What the scans leave, transposed so that a slice of value columns is contiguous

using Writes = Tiles<VALUE_TILES, BLOCKS>;    // Uᵀ
using State = Tiles<VALUE_TILES, KEY_TILES>;  // Sᵀ or dSᵀ

// ---- States and summaries between segments: transposed too, but plain f32 matrices

constexpr int SUMMARY_TILES = VALUE_TILES + KEY_TILES;

// A view of one record of `states` from tile `first` on, where each record has `tiles` tiles of columns.
template <class T> Matrix<T> transposed_state(T* states, i64 record, int tiles, int first) {
    return {states + (record * tiles + first) * TILE * KEY_DIM, KEY_DIM};
}

Accumulator identity_tile(bool on_diagonal) {
    return generate([&](int, int row, int col) { return float(on_diagonal && row == col); });
}
