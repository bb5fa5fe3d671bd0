// What attention's kernels share, in both tiers. A block owns BLOCK_TOKENS queries or keys, and each warp OWN_TILES
// tiles of them. The other side streams through shared memory, STEP tokens at a time. Scores are in units of log 2.
#pragma once
#include "tile.cuh"

constexpr int KEY_TILES = KEY_DIM / TILE;
constexpr int VALUE_TILES = VALUE_DIM / TILE;
constexpr int STEP_TILES = STEP / TILE;
constexpr int WARP_TOKENS = OWN_TILES * TILE;
constexpr int GQA_RATIO = HEADS / KV_HEADS;

// The numbers of queries and keys in a sequence, and the mask's `offset` and `reach`: see `Shape` in mod.rs.
struct Sizes {
    int queries, keys, offset, reach;
};

// Some tokens of a sequence. It is empty unless start < end.
struct Range {
    int start, end;

    int steps() const { return greater(end - start + STEP - 1, 0) / STEP; }
    Range from_whole_step() const { return {start / STEP * STEP, start < end ? end : 0}; }
};

// The causal, document and sliding-window mask. The keys that a query sees are a range, whose two ends never fall as
// the query moves on.
struct Mask {
    Sizes sizes;
    const int* positions;  // Of this sequence.

    Mask(const Sizes& sizes, const int* positions, int sequence)
        : sizes(sizes), positions(positions + i64(sequence) * sizes.queries) {}

    // The first and the last key that a query sees. Queries past the end count as the last.
    int first(int query) const {
        query = lesser(query, sizes.queries - 1);
        return sizes.offset + query - lesser(positions[query], sizes.reach);
    }
    int last(int query) const { return lesser(sizes.offset + query, sizes.keys - 1); }
    // The earliest query that may see this key.
    int first_query(int key) const { return greater(key - sizes.offset, 0); }

    // The keys that any of `count` queries see.
    Range keys_for(int query, int count) const {
        return {greater(first(query), 0), query < sizes.queries ? last(query + count - 1) + 1 : 0};
    }

    // The queries that see any of `count` keys.
    Range queries_for(int key, int count) const {
        int low = first_query(key);
        int high = sizes.queries;
        if (first(high - 1) < key + count) low = high;
        while (low < high) {
            const int middle = (low + high) / 2;
            if (first(middle) < key + count) low = middle + 1;
            else high = middle;
        }
        return {first_query(key), high};
    }
};

// The softmax statistics that the dQ kernel leaves for the dK and dV kernel, per tile of queries and head.
struct alignas(16) QueryStats {
    float lse[TILE];    // The log-sum-exp; +∞ for queries past the end, whose weights are then zero.
    float delta[TILE];  // rowsum(dO∘O).
    int first[TILE];
};

i64 stats_index(int sequence, int head, int tile, int tiles) { return (i64(sequence) * HEADS + head) * tiles + tile; }

using Scores = Accumulator[OWN_TILES][STEP_TILES];

// Calls `visit(m, n, element, own token, streamed token)` on this lane's scores, counting from the warp's and the
// step's first.
template <class Visit> void for_each_score(Visit visit) {
    UNROLL for (int m = 0; m < OWN_TILES; m++) {
        UNROLL for (int n = 0; n < STEP_TILES; n++)
            for_each([&](int e, int row, int col) { visit(m, n, e, m * TILE + row, n * TILE + col); });
    }
}

// With HEAD_SPLITS above 1, the dK and dV kernel stores partial sums, which `sum_head_splits` adds up.
using Result = Either<ACCUMULATE || (HEAD_SPLITS > 1), float, bf16>;
constexpr bool ADDS_TO_RESULT = ACCUMULATE && HEAD_SPLITS == 1;

// Writes `factor` times a warp's gradients to the first `valid` rows of `out`, or with ACCUMULATE adds them.
template <int TILES>
void store_gradient(Matrix<Result> out, const Accumulator (&acc)[OWN_TILES][TILES], float factor, int valid) {
    UNROLL for (int m = 0; m < OWN_TILES; m++) {
        UNROLL for (int c = 0; c < TILES; c++) {
            const Matrix<Result> tile = out.from(m * TILE, c * TILE);
            const Accumulator before = ADDS_TO_RESULT ? load_rows(tile, valid - m * TILE) : Accumulator{};
            store_rows(tile, generate([&](int e, int, int) { return before[e] + factor * acc[m][c][e]; }),
                       valid - m * TILE);
        }
    }
}
