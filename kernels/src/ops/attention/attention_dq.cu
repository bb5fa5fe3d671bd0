// dQ = scale · (W∘(dO Vᵀ - Δ)) K, with W the softmax. Also fills `stats`, which has `tiles` entries per sequence and head.
// Contract: outputs alias no input. With ACCUMULATE, dq is f32, and is added to.
// Tiling:   see attention.cuh; a block owns queries.
// Why:      a kernel of its own repeats two products, but no sum then needs atomics.
#include "attention_queries.cuh"

struct Shared {
    Pair<BLOCK_TOKENS> own;
    Pair<STEP> stages[2];
};

KERNEL(THREADS, RESIDENT) attention_dq(Sizes sizes, Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const bf16> v, const int* positions,
                                       Matrix<const bf16> o, Matrix<const float> log_sums, Matrix<const bf16> d_o, Matrix<Result> dq,
                                       QueryStats* stats, int tiles, float scale) {
    Shared& s = shared_memory<Shared, SHARED_BYTES>();
    const Queries queries(sizes, positions);
    s.own.fetch(q, d_o, queries.token(queries.block_first), queries.head, queries.left_from(queries.block_first));

    PerRow log_sum[OWN_TILES], delta[OWN_TILES] = {};
    UNROLL for (int m = 0; m < OWN_TILES; m++) {
        const int first = queries.first + m * TILE, valid = queries.left_from(first);
        UNROLL for (int c = 0; c < VALUE_TILES; c++) {
            const int col = queries.head * VALUE_DIM + c * TILE;
            delta[m].combine(load_rows(o.from(queries.token(first), col), valid) * load_rows(d_o.from(queries.token(first), col), valid), Add{});
        }
        delta[m] = delta[m].across_lanes(Add{});
        for_each_row([&](int e, int row) {
            const float given = row < valid ? log_sums[queries.token(first + row)][queries.head] : infinity();
            log_sum[m][e] = given == -infinity() ? infinity() : given * LOG2_E;
            if (!PerRow::leads() || first / TILE >= tiles) return;
            QueryStats& tile = stats[stats_index(queries.sequence, queries.head, first / TILE, tiles)];
            tile.log_sum[row] = log_sum[m][e], tile.delta[row] = delta[m][e], tile.first[row] = queries.mask.first(first + row);
        });
    }

    Sums sums[OWN_TILES][KEY_TILES] = {};
    for_each_step(s.stages, queries, s.own.keyed, k, v, [&](Scores& scores, const Pair<STEP>& stage) {
        Scores dweights;
        score(dweights, s.own.valued, queries.warp, stage.valued);
        for_each_score([&](int m, int n, int e, int, int) {
            scores[m][n][e] = power_of_two(scores[m][n][e] * (scale * LOG2_E) - log_sum[m][e]) * (dweights[m][n][e] - delta[m][e]);
        });
        add_weighted(sums, scores, stage.keyed);
    });
    store_gradient(dq.from(queries.token(queries.first), queries.head * KEY_DIM), sums, scale, queries.left_from(queries.first));
}
