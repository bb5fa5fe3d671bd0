// How `delta_grads` shares out its work.
#pragma once
#include "delta_gates.cuh"
#include "delta_loads.cuh"

constexpr int SLICES = VALUE_DIM / SLICE;
constexpr int SLICE_TILES = SLICE / TILE;
constexpr int OWN_TILES = (KEY_TILES + GROUPS - 1) / GROUPS;

// One slice of one value head.
struct Pass {
    int step, key_head, head, slice;
    Chunk chunk;

    // A work tile is a chunk of a key head.
    Pass(const Sizes& sizes, u32 work_tile, int step)
        : step(step),
          key_head(work_tile % sizes.key_heads),
          head(key_head * SHARING + step / SLICES),
          slice(step % SLICES),
          chunk(sizes, work_tile / sizes.key_heads) {}

    // The first slice overwrites dg and dβ, and the same thread adds the others.
    bool adds() const { return SLICES > 1 && slice > 0; }
    void add(Matrix<float> tensor, int token, float value) const {
        if (token >= chunk.valid) return;
        float& target = tensor[chunk.first_token + token][head];
        target = adds() ? target + value : value;
    }
};

#if KEYS_IN_PLACE
// A chunk of q or k, which is read through the cache where shared memory has no room for it.
struct alignas(16) KeyRows {
    Matrix<const bf16> rows;
    int valid;

    void fetch(const Chunk& chunk, RowSource source, int head, LoadBarrier&) {
        rows = chunk.of(source, head * KEY_DIM);
        valid = chunk.valid;
    }
    Tile get(int row, int col) const {
        return rounded(load_rows(rows.from(row * TILE, col * TILE), valid - row * TILE));
    }
    template <bool TRANSPOSE> Tile get_right(int row, int col) const {
        return TRANSPOSE ? transposed(get(row, col)) : get(row, col);
    }
};
#else
using KeyRows = TokenRows<KEY_DIM>;
#endif

// The inputs that a pass needs until its end.
struct Keys {
    KeyRows q, k;
    Scales scales;
    Gates gates;
};

// The inputs that a pass releases early.
struct Values {
#if DELTA
    TokenRows<SLICE> d_o, dv;
    Record<Tiles<SLICE_TILES, BLOCKS>> u;  // Transposed.

    Tile u_tile(int block, int v) const { return u.get_transposed(v, block); }
#else
    TokenRows<SLICE> d_o, u;

    Tile u_tile(int block, int v) const { return u.get(block, v); }
#endif
    Record<Tiles<SLICE_TILES, KEY_TILES>> state, dstate;
};

struct Operands {
    Values values[VALUE_SLOTS];
    Keys slots[KEY_SLOTS];
    Triangle<PackedTile> pairs[2];  // dP and dN, with the norms and `pair_weight` in them.
};

// This warp in one pass: its block of tokens, its group of channels, and the pass's inputs.
struct Own {
    Keys& keys;
    const Values& values;
    int warp = uniform_warp();
    int block = warp % BLOCKS;
    int group = GROUPS == 1 ? 0 : warp / BLOCKS;

    int tile(int n) const { return group * OWN_TILES + n; }
    bool has(int n) const { return n < OWN_TILES && (KEY_TILES % GROUPS == 0 || tile(n) < KEY_TILES); }
};

// The gradients with an element for each head. `dskip` is Mamba2's.
struct GateGrads {
    Matrix<float> dg, dbeta, dskip;
};

// dO Sᵀ, dV Sᵀ and U dSᵀ, for BATCH of a warp's tiles.
struct StateProducts {
    Accumulator q_reads[BATCH], k_reads[BATCH], k_writes[BATCH];
};
