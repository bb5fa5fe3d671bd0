// 16 x 16 tiles held by one warp, and their products on tensor cores.
//
// Operands and sums spread over the lanes in the same way, so a product's result is the next one's operand
// without leaving its registers. Kernels reach elements through `for_each`, and know nothing else of that layout.
#pragma once
#include "common.cuh"

constexpr int TILE = 16;

// bf16: one register for each 8 x 8 quarter, the left two first.
struct Tile { u32 quarters[4]; };
// f32: elements 2 i and 2 i + 1 correspond to quarter i.
using Sums = Floats<8>;

// Calls `visit(element, row, col)` for this lane's eight elements.
template <class Visit> void for_each(Visit visit) {
    UNROLL for (int e = 0; e < 8; e++) visit(e, lane() / 4 + e / 2 % 2 * 8, lane() % 4 * 2 + e % 2 + e / 4 * 8);
}

// The tile whose elements are `value(element, row, col)`.
template <class Value> Sums generate(Value value) {
    Sums sums;
    for_each([&](int e, int row, int col) { sums[e] = value(e, row, col); });
    return sums;
}

Tile rounded(const Sums& sums) {
    Tile tile;
    UNROLL for (int i = 0; i < 4; i++) tile.quarters[i] = pack_bf16(sums[2 * i], sums[2 * i + 1]);
    return tile;
}

Sums widened(const Tile& tile) {
    return generate([&](int e, int, int) { return unpack_bf16(tile.quarters[e / 2], e % 2); });
}

Sums operator*(const Sums& a, const Sums& b) { return generate([&](int e, int, int) { return a[e] * b[e]; }); }
Sums times_rows(const Sums& a, const float* factors) { return generate([&](int e, int row, int) { return a[e] * factors[row]; }); }
Sums times_columns(const Sums& a, const float* factors) { return generate([&](int e, int, int col) { return a[e] * factors[col]; }); }

Tile transposed(const Tile& tile) {
    const u32(&q)[4] = tile.quarters;
    return {{transpose_matrix(q[0]), transpose_matrix(q[2]), transpose_matrix(q[1]), transpose_matrix(q[3])}};
}

// The tile with zeros wherever `keep(row, col)` is false.
template <class Keep> Tile masked(Tile tile, Keep keep) {
    for_each([&](int e, int row, int col) { tile.quarters[e / 2] &= keep(row, col) ? ~0u : e % 2 ? 0xffffu : 0xffff0000u; });
    return tile;
}

// sums += a bᵀ.
void multiply(Sums& sums, const Tile& a, const Tile& b) {
    multiply_16x8x16(sums.values, a.quarters, b.quarters[0], b.quarters[2]);
    multiply_16x8x16(sums.values + 4, a.quarters, b.quarters[1], b.quarters[3]);
}

// A value as the sum of two bf16 parts, which keeps 16 significant bits.
struct SplitTile { Tile high, low; };

SplitTile split(const Sums& sums) {
    const Tile high = rounded(sums);
    const Sums kept = widened(high);
    return {high, rounded(generate([&](int e, int, int) { return sums[e] - kept[e]; }))};
}

void multiply(Sums& sums, const SplitTile& a, const SplitTile& b) {
    multiply(sums, a.low, b.high), multiply(sums, a.high, b.low), multiply(sums, a.high, b.high);
}

// ---- Sums along a tile

// Calls `use(index, value)` once for each element of the diagonal.
template <class Use> void for_diagonal(const Sums& sums, Use use) {
    for_each([&](int e, int row, int col) { if (e / 2 % 2 == e / 4 && row == col) use(row, sums[e]); });
}

// Calls `visit(element, row)` for one element in each of this lane's rows.
template <class Visit> void for_each_row(Visit visit) { visit(0, lane() / 4), visit(2, lane() / 4 + 8); }

// A value for each row of a tile, indexed by any of the row's elements. Until `across_lanes`, it covers this lane's alone.
struct PerRow {
    static constexpr int LANES_PER_ROW = 4;
    float halves[2];

    float& operator[](int element) { return halves[element / 2 % 2]; }
    float operator[](int element) const { return halves[element / 2 % 2]; }
    // Whether this lane is the one that writes its rows' values.
    static bool leads() { return lane() % LANES_PER_ROW == 0; }

    template <class Combine> void combine(const Sums& sums, Combine with) {
        for_each([&](int e, int, int) { (*this)[e] = with((*this)[e], sums[e]); });
    }
    template <class Combine> PerRow across_lanes(Combine with) const {
        return {{reduce<LANES_PER_ROW>(halves[0], with), reduce<LANES_PER_ROW>(halves[1], with)}};
    }
    void store_sums(float* totals) const {
        const PerRow whole = across_lanes(Add{});
        for_each_row([&](int e, int row) { if (leads()) totals[row] = whole[e]; });
    }
};

Sums operator*(const Sums& a, const PerRow& b) { return generate([&](int e, int, int) { return a[e] * b[e]; }); }

// Running sums in each column: over the rows from this one down, or with ABOVE, over those strictly above it.
// Writes each column's whole sum to `totals`. Nothing is subtracted, so a large element cannot blur the small ones.
template <bool ABOVE> Sums running_sums(Sums sums, float* totals) {
    const int row = lane() / 4, toward = ABOVE ? -4 : 4, last_lane = lane() % 4 + (ABOVE ? 28 : 0);
    const auto neighbour = [&](float value, int rows) {
        const float other = shuffle(value, (lane() + rows * toward) & (WARP - 1));
        return (ABOVE ? row >= rows : row + rows < 8) ? other : 0.0f;
    };
    UNROLL for (int column = 0; column < 4; column++) {
        const int top = column % 2 + column / 2 * 4;
        float &near = sums[ABOVE ? top : top + 2], &far = sums[ABOVE ? top + 2 : top];
        UNROLL for (int rows = 1; rows < 8; rows *= 2) near += neighbour(near, rows), far += neighbour(far, rows);
        const float near_total = shuffle(near, last_lane);
        if (lane() == last_lane) totals[lane() % 4 * 2 + column % 2 + column / 2 * 8] = near_total + far;
        if (ABOVE) near = neighbour(near, 1), far = neighbour(far, 1);
        far += near_total;
    }
    return sums;
}

// ---- Tiles in memory

// A tile in the order of its registers: stored with no shuffle, and read from shared memory either way round.
struct alignas(16) PackedTile {
    u32 quarters[4][WARP];

    void operator=(const Tile& tile) {
        UNROLL for (int i = 0; i < 4; i++) quarters[i][lane()] = tile.quarters[i];
    }
    Tile get() const {
        Tile tile;
        load_matrices<false>(tile.quarters, quarters[lane() / 8] + lane() % 8 * 4);
        return tile;
    }
    Tile get_transposed() const {
        Tile tile;
        load_matrices<true>(tile.quarters, quarters[lane() / 8 % 2 * 2 + lane() / 16] + lane() % 8 * 4);
        return tile;
    }
};

// A matrix of packed tiles. Indices count tiles.
template <int ROWS, int COLS> struct Tiles {
    PackedTile tiles[ROWS][COLS];

    Tile get(int row, int col) const { return tiles[row][col].get(); }
    Tile get_transposed(int row, int col) const { return tiles[row][col].get_transposed(); }
};

// A row-major matrix in shared memory. Its rows are an odd number of 16 bytes apart, so loads meet no bank conflicts.
template <int ROWS, int COLS> struct alignas(16) Rows {
    bf16 values[ROWS][COLS + 8];

    Tile get(int row, int col) const {
        Tile tile;
        load_matrices<false>(tile.quarters, &values[row * TILE + lane() % 16][col * TILE + lane() / 16 * 8]);
        return tile;
    }
    Tile get_transposed(int row, int col) const {
        Tile tile;
        load_matrices<true>(tile.quarters, &values[row * TILE + lane() % 8 + lane() / 16 * 8][col * TILE + lane() / 8 % 2 * 8]);
        return tile;
    }
    // The same tiles, for the right of `multiply`: the quarters that it pairs land in neighbouring registers, so none is moved.
    template <bool TRANSPOSE> Tile get_right(int row, int col) const {
        const int low = lane() / 8 % 2 * 8, high = lane() / 16 * 8;
        u32 q[4];
        load_matrices<TRANSPOSE>(q, &values[row * TILE + lane() % 8 + (TRANSPOSE ? low : high)][col * TILE + (TRANSPOSE ? high : low)]);
        return {{q[0], q[2], q[1], q[3]}};
    }
};

// Starts copying a whole object from global to shared memory, with all BLOCK threads.
template <int BLOCK, class T> void copy_object(T& shared, const void* global) {
    constexpr int PIECES = sizeof(T) / 16;
    uint4* to = reinterpret_cast<uint4*>(&shared) + threadIdx.x;
    const uint4* from = static_cast<const uint4*>(global) + threadIdx.x;
    UNROLL for (int base = 0; base < PIECES; base += BLOCK) {
        if (base + BLOCK <= PIECES || threadIdx.x < PIECES - base) copy_async(to + base, from + base);
    }
}

// Starts copying COLS columns of the first `valid` rows of `global` in the same way, and zeros into the other rows
// and from `valid_cols` on.
template <int BLOCK, int COLS, class T, int ROWS, int STRIDE>
void copy_rows(T (&shared)[ROWS][STRIDE], Matrix<const T> global, int valid, int valid_cols = COLS) {
    constexpr int VECTOR = 16 / sizeof(T), PER_ROW = COLS / VECTOR, AT_ONCE = BLOCK / PER_ROW;
    static_assert(AT_ONCE > 0, "a block must have a thread for each piece of a row");
    const int first = threadIdx.x / PER_ROW, col = threadIdx.x % PER_ROW * VECTOR;
    if (BLOCK % PER_ROW != 0 && first == AT_ONCE) return;
    if (valid_cols < COLS && col >= valid_cols) valid = 0;
    const T* from = global[first] + col;
    UNROLL for (int base = 0; base < ROWS; base += AT_ONCE, from += AT_ONCE * global.stride) {
        if (base + AT_ONCE <= ROWS || base + first < ROWS) copy_async(&shared[base + first][col], from, base + first < valid);
    }
}

// Writes a tile's first `valid` rows to global memory. Neighbouring lanes trade halves, so each store fills whole sectors.
void store_rows(Matrix<bf16> global, const Tile& tile, int valid) {
    const bool right = lane() % 2;
    UNROLL for (int half = 0; half < 2; half++) {
        const u32 left_pair = tile.quarters[half], right_pair = tile.quarters[half + 2];
        const u32 traded = __float_as_uint(shuffle_xor(__uint_as_float(right ? left_pair : right_pair), 1));
        const int row = lane() / 4 + 8 * half, col = lane() % 4 / 2 * 4 + right * 8;
        const Stored<bf16, 4> four = {{right ? traded : left_pair, right ? right_pair : traded}};
        if (row < valid) assign(reinterpret_cast<Stored<bf16, 4>*>(global[row] + col), four);
    }
}

void store_rows(Matrix<bf16> global, const Sums& sums, int valid) { store_rows(global, rounded(sums), valid); }

void store_rows(Matrix<float> global, const Sums& sums, int valid) {
    for_each([&](int e, int row, int col) { if (row < valid) global[row][col] = sums[e]; });
}

// Reads a tile's first `valid` rows straight from global memory, and zeros for the rest.
template <class T> Sums load_rows(Matrix<T> global, int valid) {
    return generate([&](int e, int row, int col) { return row < valid ? fetch<2>(global[row] + col - e % 2)[e % 2] : 0.0f; });
}

// ---- Blocks

// The block's dynamic shared memory, for which the host has allowed ALLOWED bytes.
template <class Shared, int ALLOWED> Shared& shared_memory() {
    static_assert(sizeof(Shared) == ALLOWED);
    return *reinterpret_cast<Shared*>(dynamic_shared());
}

// Calls `compute(step)` for each step, once the copies that `fetch(step)` started, and any earlier ones, have landed.
// With two BUFFERS, a step's copies overlap the step before.
template <int BUFFERS, class Fetch, class Compute> void pipeline(int steps, Fetch fetch, Compute compute) {
    if (steps > 0) fetch(0);
    await_copies();
    UNROLL_BY(1) for (int step = 0; step < steps; step++) {
        __syncthreads();
        if (BUFFERS == 2 && step + 1 < steps) fetch(step + 1);
        compute(step);
        if (BUFFERS == 1 && step + 1 < steps) __syncthreads(), fetch(step + 1);
        await_copies();
    }
}
