// 16 x 16 MMA tiles held by one warp: `Tile` is an operand's fragment in bf16, and `Accumulator` a result's in f32.
//
// Both spread over the lanes in the same way, so an MMA's result is the next one's operand without leaving its
// registers. Kernels reach elements through `for_each`, and know nothing else of that layout.
#pragma once
#include "common.cuh"
#if WIDE_WAVES
#include "amd_tile.cuh"
#else
#include "nvidia_tile.cuh"
#endif

// The tile whose elements are `value(element, row, col)`.
template <class Value> Accumulator generate(Value value) {
    Accumulator acc;
    for_each([&](int e, int row, int col) { acc[e] = value(e, row, col); });
    return acc;
}

Tile rounded(const Accumulator& acc) {
    Tile tile;
    UNROLL for (int i = 0; i < TILE_SHARE / 2; i++) tile.quarters[i] = pack_bf16(acc[2 * i], acc[2 * i + 1]);
    return tile;
}

Accumulator widened(const Tile& tile) {
    return generate([&](int e, int, int) { return unpack_bf16(tile.quarters[e / 2], e % 2); });
}

Accumulator operator*(const Accumulator& a, const Accumulator& b) {
    return generate([&](int e, int, int) { return a[e] * b[e]; });
}
Accumulator times_rows(const Accumulator& a, const float* factors) {
    return generate([&](int e, int row, int) { return a[e] * factors[row]; });
}
Accumulator times_columns(const Accumulator& a, const float* factors) {
    return generate([&](int e, int, int col) { return a[e] * factors[col]; });
}

// The tile with zeros wherever `keep(row, col)` is false.
template <class Keep> Tile masked(Tile tile, Keep keep) {
    for_each([&](int e, int row, int col) {
        tile.quarters[e / 2] &= keep(row, col) ? ~0u : e % 2 ? 0xffffu : 0xffff0000u;
    });
    return tile;
}

// A value as the sum of two bf16 parts, which keeps 16 significant bits.
struct SplitTile {
    Tile high, low;
};

SplitTile split(const Accumulator& acc) {
    const Tile high = rounded(acc);
    const Accumulator kept = widened(high);
    return {high, rounded(generate([&](int e, int, int) { return acc[e] - kept[e]; }))};
}

void mma(Accumulator& acc, const SplitTile& a, const SplitTile& b) {
    mma(acc, a.low, b.high);
    mma(acc, a.high, b.low);
    mma(acc, a.high, b.high);
}

// ---- Sums along a tile

// Calls `use(index, value)` once for each element of the diagonal.
template <class Use> void for_diagonal(const Accumulator& acc, Use use) {
    for_each([&](int e, int row, int col) {
        if (may_be_diagonal(e) && row == col) use(row, acc[e]);
    });
}

// A value for each row of a tile, such as its sum, indexed by any of the row's elements. Until `across_lanes` has
// reduced it, the value covers only this lane's elements.
struct PerRow {
    static constexpr int LANES_PER_ROW = 4;
    float values[OWN_ROWS];

    static PerRow of(float value) {
        PerRow rows;
        UNROLL for (float& own : rows.values) own = value;
        return rows;
    }
    float& operator[](int element) { return values[which_row(element)]; }
    float operator[](int element) const { return values[which_row(element)]; }
    // Whether this lane is the one that writes its rows' values.
    static bool leads() { return place_in_row(lane()) == 0; }

    template <class Combine> void combine(const Accumulator& acc, Combine with) {
        for_each([&](int e, int, int) { (*this)[e] = with((*this)[e], acc[e]); });
    }
    template <class Combine> PerRow across_lanes(Combine with) const {
        PerRow whole;
        for_each_row([&](int e, int) { whole[e] = reduce_row((*this)[e], with); });
        return whole;
    }
    void store_sums(float* totals) const {
        const PerRow whole = across_lanes(Add{});
        for_each_row([&](int e, int row) {
            if (leads()) totals[row] = whole[e];
        });
    }
};

Accumulator operator*(const Accumulator& a, const PerRow& b) {
    return generate([&](int e, int, int) { return a[e] * b[e]; });
}

// ---- Tiles in memory

// A matrix of packed tiles. Indices count tiles.
template <int ROWS, int COLS> struct Tiles {
    PackedTile tiles[ROWS][COLS];

    Tile get(int row, int col) const { return tiles[row][col].get(); }
    Tile get_transposed(int row, int col) const { return tiles[row][col].get_transposed(); }
    template <bool TRANSPOSE> Tile get_right(int row, int col) const {
        return tiles[row][col].template get_right<TRANSPOSE>();
    }
};

// Starts copying a whole object from global to shared memory, with all BLOCK threads.
template <int BLOCK, class T> void copy_object(T& shared, const void* global) {
    constexpr int PIECES = sizeof(T) / 16;
    uint4* to = reinterpret_cast<uint4*>(&shared) + threadIdx.x;
    const uint4* from = static_cast<const uint4*>(global) + threadIdx.x;
    UNROLL for (int base = 0; base < PIECES; base += BLOCK) {
        if (base + BLOCK <= PIECES || threadIdx.x < PIECES - base) cp_async(to + base, from + base);
    }
}

// Starts copying COLS columns of the first `valid` rows of `global` with all BLOCK threads, and zeros into the other
// rows and from `valid_cols` on.
template <int BLOCK, int COLS, class T, int ROWS, int STRIDE>
void copy_rows(T (&shared)[ROWS][STRIDE], Matrix<const T> global, int valid, int valid_cols = COLS) {
    constexpr int VECTOR = 16 / sizeof(T);
    constexpr int PER_ROW = COLS / VECTOR;
    constexpr int AT_ONCE = BLOCK / PER_ROW;
    static_assert(AT_ONCE > 0, "a block must have a thread for each piece of a row");
    const int first = threadIdx.x / PER_ROW;
    const int col = threadIdx.x % PER_ROW * VECTOR;
    if (BLOCK % PER_ROW != 0 && first == AT_ONCE) return;
    if (valid_cols < COLS && col >= valid_cols) valid = 0;
    const T* from = global[first] + col;
    UNROLL for (int base = 0; base < ROWS; base += AT_ONCE, from += AT_ONCE * global.stride) {
        if (base + AT_ONCE <= ROWS || base + first < ROWS) {
            cp_async(&shared[base + first][col], from, base + first < valid);
        }
    }
}

void store_rows(Matrix<bf16> global, const Accumulator& acc, int valid) { store_rows(global, rounded(acc), valid); }

void store_rows(Matrix<float> global, const Accumulator& acc, int valid) {
    for_each([&](int e, int row, int col) {
        if (row < valid) global[row][col] = acc[e];
    });
}

// Reads a tile's first `valid` rows straight from global memory, and zeros for the rest.
template <class T> Accumulator load_rows(Matrix<T> global, int valid) {
    return generate(
        [&](int e, int row, int col) { return row < valid ? fetch<2>(global[row] + col - e % 2)[e % 2] : 0.0f; });
}

// ---- Blocks

// The block's dynamic shared memory, for which the host has allowed ALLOWED bytes.
template <class Shared, int ALLOWED> Shared& shared_memory() {
    static_assert(sizeof(Shared) == ALLOWED);
    return *reinterpret_cast<Shared*>(dynamic_shared());
}

// A software-pipelined main loop. Calls `compute(step)` for each step, once the copies that `fetch(step)` started, and
// any earlier ones, have landed. With two BUFFERS, a step's copies overlap the step before.
template <int BUFFERS, class Fetch, class Compute> void pipeline(int steps, Fetch fetch, Compute compute) {
    if (steps > 0) fetch(0);
    cp_async_wait_all();
    UNROLL_BY(1) for (int step = 0; step < steps; step++) {
        __syncthreads();
        if (BUFFERS == 2 && step + 1 < steps) fetch(step + 1);
        compute(step);
        if (BUFFERS == 1 && step + 1 < steps) {
            __syncthreads();
            fetch(step + 1);
        }
        cp_async_wait_all();
    }
}
