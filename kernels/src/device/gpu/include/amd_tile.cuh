// MFMA's fragment layout, and all that depends on it. Of a wave's 64 lanes, lane l holds four neighbouring columns of
// row l % 16. It has the same names as `nvidia_tile.cuh`, which gives their contracts.
#pragma once
#include "common.cuh"

constexpr int TILE = 16;
constexpr int TILE_SHARE = 4;
constexpr int OWN_ROWS = 1;

// An operand's fragment: one register for each pair of elements. The field keeps its name from `nvidia_tile.cuh`.
struct alignas(8) Tile {
    u32 quarters[2];
};
using Accumulator = Floats<TILE_SHARE>;

int own_row() { return lane() % TILE; }
constexpr int place_in_row(int lane) { return lane / TILE; }
int own_column(int element) { return place_in_row(lane()) * TILE_SHARE + element; }
constexpr int which_row(int) { return 0; }
constexpr bool may_be_diagonal(int) { return true; }

template <class Visit> void for_each(Visit visit) {
    UNROLL for (int e = 0; e < TILE_SHARE; e++) visit(e, own_row(), own_column(e));
}
template <class Visit> void for_each_row(Visit visit) { visit(0, own_row()); }

// MFMA's result has the transposed layout of its A operand. So this computes b aᵀ, which is a bᵀ in A's layout.
void mma(Accumulator& acc, const Tile& a, const Tile& b) { mfma_16x16x16(acc.values, b.quarters, a.quarters); }

// Transposes by an MMA with the identity. That is exact, but an element that is not finite spoils its column of the
// result.
Tile transposed(const Tile& tile) {
    constexpr u32 ONE = 0x3f80;
    Tile identity = {};
    Tile result;
    for_each([&](int e, int row, int col) { identity.quarters[e / 2] |= row == col ? ONE << e % 2 * 16 : 0; });
    Accumulator acc = {};
    mma(acc, identity, tile);
    UNROLL for (int i = 0; i < 2; i++) {
        result.quarters[i] = __float_as_uint(acc[2 * i]) >> 16 | (__float_as_uint(acc[2 * i + 1]) & 0xffff0000u);
    }
    return result;
}

// ---- Sums along a tile

template <class Combine> float reduce_row(float value, Combine with) {
    UNROLL for (int mask = TILE; mask < WARP; mask *= 2) value = with(value, shuffle_xor(value, mask));
    return value;
}

void store_column_sums(const Accumulator& acc, float* totals) {
    for_each([&](int e, int row, int col) {
        const float total = reduce<TILE>(acc[e], Add{});
        if (row == 0) totals[col] = total;
    });
}

template <bool ABOVE> Accumulator running_sums(Accumulator acc, float* totals) {
    for_each([&](int e, int row, int col) {
        const auto neighbour = [&](int rows) {
            const float other = shuffle(acc[e], (lane() + (ABOVE ? -rows : rows)) & (WARP - 1));
            return (ABOVE ? row >= rows : row + rows < TILE) ? other : 0.0f;
        };
        UNROLL for (int rows = 1; rows < TILE; rows *= 2) acc[e] += neighbour(rows);
        if (row == (ABOVE ? TILE - 1 : 0)) totals[col] = acc[e];
        if (ABOVE) acc[e] = neighbour(1);
    });
    return acc;
}

// ---- Tiles in memory. Plain loads read them, so they may also lie in global memory.

struct alignas(16) PackedTile {
    Tile shares[WARP];

    void operator=(const Tile& tile) { shares[lane()] = tile; }
    Tile get() const { return shares[lane()]; }
    Tile get_transposed() const { return transposed(get()); }
    template <bool TRANSPOSE> Tile get_right() const { return TRANSPOSE ? get_transposed() : get(); }
};

// This lane's fragment of tile `col`, given a pointer to the lane's row.
Tile share_of(const bf16* row, int col) { return *reinterpret_cast<const Tile*>(row + col * TILE + own_column(0)); }

template <int ROWS, int COLS> struct alignas(16) Rows {
    bf16 values[ROWS][COLS + 8];

    Tile get(int row, int col) const { return share_of(values[row * TILE + own_row()], col); }
    Tile get_transposed(int row, int col) const {
        Tile tile = {};
        for_each([&](int e, int i, int j) {
            tile.quarters[e / 2] |= u32(values[row * TILE + j][col * TILE + i].bits) << e % 2 * 16;
        });
        return tile;
    }
    template <bool TRANSPOSE> Tile get_right(int row, int col) const {
        return TRANSPOSE ? get_transposed(row, col) : get(row, col);
    }
};

void store_rows(Matrix<bf16> global, const Tile& tile, int valid) {
    if (own_row() < valid) *reinterpret_cast<Tile*>(global[own_row()] + own_column(0)) = tile;
}

// ---- Operands that stay in global memory, where shared memory has no room for a copy

// A matrix in global memory that is read as `Rows` is, with zeros from row `valid` on. It must have at least one row.
// The alignment is for the tests: given `c ? a : b`, NVRTC 13.0 loads either as if it had the better aligned one's
// address.
struct alignas(16) RowsInPlace {
    Matrix<const bf16> rows;
    int valid;

    Tile get(int row, int col) const {
        const int own = row * TILE + own_row();
        const Tile tile = share_of(in_global(rows.data) + lesser(own, valid - 1) * rows.stride, col);
        return {{own < valid ? tile.quarters[0] : 0, own < valid ? tile.quarters[1] : 0}};
    }
    Tile get_transposed(int row, int col) const { return transposed(get(row, col)); }
    template <bool TRANSPOSE> Tile get_right(int row, int col) const {
        return TRANSPOSE ? get_transposed(row, col) : get(row, col);
    }
};

// A T in global memory that is read as one in shared memory is. T is `Tiles` or an array of them.
template <class T> struct InPlace {
    const T* object;

    const auto& operator[](int i) const { return (*in_global(object))[i]; }
    Tile get_transposed(int row, int col) const { return in_global(object)->get_transposed(row, col); }
    template <bool TRANSPOSE> Tile get_right(int row, int col) const {
        return in_global(object)->template get_right<TRANSPOSE>(row, col);
    }
};
