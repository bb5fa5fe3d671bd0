// What attention's kernels share. In each, a warp owns OWN_TILES tiles of queries or of keys, and the other side
// streams through shared memory, STEP tokens at a time. Scores are in units of log 2.
#pragma once
#include "tile.cuh"

constexpr int KEY_TILES = KEY_DIM / TILE, VALUE_TILES = VALUE_DIM / TILE, STEP_TILES = STEP / TILE;
constexpr int WARP_TOKENS = OWN_TILES * TILE, BLOCK_TOKENS = THREADS / WARP * WARP_TOKENS, SHARING = HEADS / KV_HEADS;

// Per sequence.
struct Sizes { int queries, keys, offset, reach; };

// The keys that a query sees are a range, whose two ends never fall as the query moves on.
struct Mask {
    Sizes sizes;
    const int* positions;  // Of this sequence.

    // Queries past the end count as the last.
    int first(int query) const {
        query = lesser(query, sizes.queries - 1);
        return sizes.offset + query - lesser(positions[query], sizes.reach);
    }
    int last(int query) const { return lesser(sizes.offset + query, sizes.keys - 1); }
};

// What the queries' backward leaves for the keys', per tile of queries and head.
struct alignas(16) QueryStats {
    float log_sum[TILE];  // +∞ for queries past the end, whose weights are then zero.
    float delta[TILE];    // rowsum(dO∘O).
    int first[TILE];
};

i64 stats_index(int sequence, int head, int tile, int tiles) { return (i64(sequence) * HEADS + head) * tiles + tile; }

// TOKENS rows of q and dO, or of k and v.
template <int TOKENS> struct Pair {
    Rows<TOKENS, KEY_DIM> keyed;
    Rows<TOKENS, VALUE_DIM> valued;

    void fetch(Matrix<const bf16> keyed_from, Matrix<const bf16> valued_from, i64 token, int head, int valid) {
        copy_rows<THREADS, KEY_DIM>(keyed.values, keyed_from.from(token, head * KEY_DIM), valid);
        copy_rows<THREADS, VALUE_DIM>(valued.values, valued_from.from(token, head * VALUE_DIM), valid);
    }
};

using Scores = Sums[OWN_TILES][STEP_TILES];

// scores = (this warp's rows of `own`) streamedᵀ.
template <int DIM> void score(Scores& scores, const Rows<BLOCK_TOKENS, DIM>& own, int warp, const Rows<STEP, DIM>& streamed) {
    UNROLL for (int m = 0; m < OWN_TILES; m++) UNROLL for (int n = 0; n < STEP_TILES; n++) scores[m][n] = {};
    UNROLL for (int c = 0; c < DIM / TILE; c++) {
        Tile left[OWN_TILES];
        UNROLL for (int m = 0; m < OWN_TILES; m++) left[m] = own.get(warp * OWN_TILES + m, c);
        UNROLL for (int n = 0; n < STEP_TILES; n++) {
            const Tile right = streamed.get(n, c);
            UNROLL for (int m = 0; m < OWN_TILES; m++) multiply(scores[m][n], left[m], right);
        }
    }
}

// sums += weights streamed.
template <int DIM> void add_weighted(Sums (&sums)[OWN_TILES][DIM / TILE], const Scores& weights, const Rows<STEP, DIM>& streamed) {
    UNROLL for (int n = 0; n < STEP_TILES; n++) {
        Tile left[OWN_TILES];
        UNROLL for (int m = 0; m < OWN_TILES; m++) left[m] = rounded(weights[m][n]);
        UNROLL for (int c = 0; c < DIM / TILE; c++) {
            const Tile right = streamed.get_transposed(n, c);
            UNROLL for (int m = 0; m < OWN_TILES; m++) multiply(sums[m][c], left[m], right);
        }
    }
}

// Calls `visit(m, n, element, own token, streamed token)` on this lane's scores, counting from the warp's and the step's first.
template <class Visit> void for_each_score(Visit visit) {
    UNROLL for (int m = 0; m < OWN_TILES; m++) {
        UNROLL for (int n = 0; n < STEP_TILES; n++) for_each([&](int e, int row, int col) { visit(m, n, e, m * TILE + row, n * TILE + col); });
    }
}

using Result = Either<ACCUMULATE, float, bf16>;

// Writes `factor` times a warp's gradients to the first `valid` rows of `out`, or with ACCUMULATE adds them.
template <int TILES> void store_gradient(Matrix<Result> out, const Sums (&sums)[OWN_TILES][TILES], float factor, int valid) {
    UNROLL for (int m = 0; m < OWN_TILES; m++) {
        UNROLL for (int c = 0; c < TILES; c++) {
            const Matrix<Result> tile = out.from(m * TILE, c * TILE);
            const Sums before = ACCUMULATE ? load_rows(tile, valid - m * TILE) : Sums{};
            store_rows(tile, generate([&](int e, int, int) { return before[e] + factor * sums[m][c][e]; }), valid - m * TILE);
        }
    }
}
