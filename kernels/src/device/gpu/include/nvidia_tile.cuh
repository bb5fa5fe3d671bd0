// The fragment layout of `mma.sync`: how a tile spreads over 32 lanes, and all that depends on it.
#pragma once
#include "common.cuh"

// A lane holds TILE_SHARE elements of a tile, from OWN_ROWS rows. Elements 2 i and 2 i + 1 are adjacent in a row.
constexpr int TILE = 16;
constexpr int TILE_SHARE = 8;
constexpr int OWN_ROWS = 2;

// An operand in bf16: one register for each 8 x 8 quarter, the left two first.
struct Tile {
    u32 quarters[4];
};
// An accumulator in f32: elements 2 i and 2 i + 1 correspond to quarter i.
using Accumulator = Floats<TILE_SHARE>;

// Which of the lane's rows has this element.
constexpr int which_row(int element) { return element / 2 % 2; }
// A lane's place among the four that hold a row.
constexpr int place_in_row(int lane) { return lane % 4; }
constexpr bool may_be_diagonal(int element) { return element / 2 % 2 == element / 4; }

// Calls `visit(element, row, col)` for this lane's elements.
template <class Visit> void for_each(Visit visit) {
    UNROLL for (int e = 0; e < 8; e++) visit(e, lane() / 4 + e / 2 % 2 * 8, lane() % 4 * 2 + e % 2 + e / 4 * 8);
}

// Calls `visit(element, row)` for one element in each of this lane's rows.
template <class Visit> void for_each_row(Visit visit) {
    visit(0, lane() / 4);
    visit(2, lane() / 4 + 8);
}

// acc += a bᵀ.
void mma(Accumulator& acc, const Tile& a, const Tile& b) {
    mma_m16n8k16(acc.values, a.quarters, b.quarters[0], b.quarters[2]);
    mma_m16n8k16(acc.values + 4, a.quarters, b.quarters[1], b.quarters[3]);
}

Tile transposed(const Tile& tile) {
    const u32(&q)[4] = tile.quarters;
    return {{movmatrix(q[0]), movmatrix(q[2]), movmatrix(q[1]), movmatrix(q[3])}};
}

// ---- Sums along a tile

// Combines the values of the lanes that hold a row, and gives all of them the result.
template <class Combine> float reduce_row(float value, Combine with) { return reduce<4>(value, with); }

// Writes each column's sum to `totals`. At each shuffle, a lane keeps half of its columns and passes on the others.
void store_column_sums(const Accumulator& acc, float* totals) {
    const bool odd = lane() & 4;
    const bool further = lane() & 8;
    const auto trade = [](float first, float second, bool keep_second, int mask) {
        return (keep_second ? second : first) + shuffle_xor(keep_second ? first : second, mask);
    };
    const float left = trade(acc[0] + acc[2], acc[1] + acc[3], odd, 4);
    const float right = trade(acc[4] + acc[6], acc[5] + acc[7], odd, 4);
    float total = trade(left, right, further, 8);
    total += shuffle_xor(total, 16);
    if (lane() < TILE) totals[lane() % 4 * 2 + odd + further * 8] = total;
}

// Prefix sums in each column: over the rows from this one down, or with ABOVE, over those strictly above it. Writes
// each column's whole sum to `totals`. Nothing is subtracted, so no cancellation loses the small elements.
template <bool ABOVE> Accumulator running_sums(Accumulator acc, float* totals) {
    const int row = lane() / 4;
    const int toward = ABOVE ? -4 : 4;
    const int last_lane = lane() % 4 + (ABOVE ? 28 : 0);
    const auto neighbour = [&](float value, int rows) {
        const float other = shuffle(value, (lane() + rows * toward) & (WARP - 1));
        return (ABOVE ? row >= rows : row + rows < 8) ? other : 0.0f;
    };
    UNROLL for (int column = 0; column < 4; column++) {
        const int top = column % 2 + column / 2 * 4;
        float& near = acc[ABOVE ? top : top + 2];
        float& far = acc[ABOVE ? top + 2 : top];
        UNROLL for (int rows = 1; rows < 8; rows *= 2) {
            near += neighbour(near, rows);
            far += neighbour(far, rows);
        }
        const float near_total = shuffle(near, last_lane);
        if (lane() == last_lane) totals[lane() % 4 * 2 + column % 2 + column / 2 * 8] = near_total + far;
        if (ABOVE) {
            near = neighbour(near, 1);
            far = neighbour(far, 1);
        }
        far += near_total;
    }
    return acc;
}

// ---- Tiles in memory

// `get_right` gives the same tiles as `get` and `get_transposed`, as the B operand of `mma`. B takes the quarters in
// another order, and loading them in that order saves moves between registers.
template <bool TRANSPOSE, class Row> Tile load_right(Row row) {
    u32 r[4];
    ldmatrix<TRANSPOSE>(r, TRANSPOSE ? row(lane() / 8 % 2, lane() / 16) : row(lane() / 16, lane() / 8 % 2));
    return {{r[0], r[2], r[1], r[3]}};
}

// A tile in fragment order: stored with no shuffle, and read from shared memory as it is or transposed.
struct alignas(16) PackedTile {
    u32 quarters[4][WARP];

    void operator=(const Tile& tile) { UNROLL for (int i = 0; i < 4; i++) quarters[i][lane()] = tile.quarters[i]; }
    Tile get() const {
        Tile tile;
        ldmatrix<false>(tile.quarters, quarters[lane() / 8] + lane() % 8 * 4);
        return tile;
    }
    Tile get_transposed() const {
        Tile tile;
        ldmatrix<true>(tile.quarters, quarters[lane() / 8 % 2 * 2 + lane() / 16] + lane() % 8 * 4);
        return tile;
    }
    template <bool TRANSPOSE> Tile get_right() const {
        return load_right<TRANSPOSE>(
            [&](int lower, int further) { return quarters[lower + 2 * further] + lane() % 8 * 4; });
    }
};

// A row-major matrix in shared memory. Its rows are an odd number of 16 bytes apart, so loads meet no bank conflicts.
template <int ROWS, int COLS> struct alignas(16) Rows {
    bf16 values[ROWS][COLS + 8];

    Tile get(int row, int col) const {
        Tile tile;
        ldmatrix<false>(tile.quarters, &values[row * TILE + lane() % 16][col * TILE + lane() / 16 * 8]);
        return tile;
    }
    Tile get_transposed(int row, int col) const {
        Tile tile;
        ldmatrix<true>(tile.quarters,
                       &values[row * TILE + lane() % 8 + lane() / 16 * 8][col * TILE + lane() / 8 % 2 * 8]);
        return tile;
    }
    template <bool TRANSPOSE> Tile get_right(int row, int col) const {
        return load_right<TRANSPOSE>([&](int lower, int further) {
            return &values[row * TILE + lower * 8 + lane() % 8][col * TILE + further * 8];
        });
    }
};

// Writes a tile's first `valid` rows to global memory. Adjacent lanes swap halves, so each store fills whole sectors.
void store_rows(Matrix<bf16> global, const Tile& tile, int valid) {
    const bool right = lane() % 2;
    UNROLL for (int half = 0; half < 2; half++) {
        const u32 left_pair = tile.quarters[half];
        const u32 right_pair = tile.quarters[half + 2];
        const u32 traded = __float_as_uint(shuffle_xor(__uint_as_float(right ? left_pair : right_pair), 1));
        const int row = lane() / 4 + 8 * half;
        const int col = lane() % 4 / 2 * 4 + right * 8;
        const uint2 four = {right ? traded : left_pair, right ? right_pair : traded};
        st_global(reinterpret_cast<uint2*>(global[row] + col), four, row < valid);
    }
}
