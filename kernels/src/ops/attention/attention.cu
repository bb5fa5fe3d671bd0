// o = softmax(scale q kᵀ) v, and each query's log-sum-exp.
// Contract: outputs alias no input. With ACCUMULATE, o is f32, and both hold a result that is extended to these keys.
// Tiling:   see attention.cuh; a block owns queries.
// Why:      the scores never leave the registers, so memory is linear in the length.
#include "attention_queries.cuh"

struct Shared {
    Rows<BLOCK_TOKENS, KEY_DIM> own;
    Pair<STEP> stages[2];
};

// The online softmax of a tile of queries: its weights are relative to the greatest score so far.
struct Softmax {
    PerRow most, sum;  // `sum` is this lane's share.

    // Turns scores into weights, and returns the factor by which the earlier ones shrink.
    PerRow update(Sums (&scores)[STEP_TILES], float scale) {
        PerRow top = {{-infinity(), -infinity()}}, base, shrink;
        UNROLL for (int n = 0; n < STEP_TILES; n++) top.combine(scores[n], Max{});
        top = top.across_lanes(Max{});
        for_each_row([&](int e, int) {
            const float now = fmaxf(most[e], top[e] * scale);
            base[e] = now == -infinity() ? 0 : now;
            shrink[e] = power_of_two(most[e] - base[e]);
            most[e] = now, sum[e] *= shrink[e];
        });
        UNROLL for (int n = 0; n < STEP_TILES; n++) {
            for_each([&](int e, int, int) { sum[e] += scores[n][e] = power_of_two(scores[n][e] * scale - base[e]); });
        }
        return shrink;
    }
};

KERNEL(THREADS, RESIDENT) attention(Sizes sizes, Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const bf16> v, const int* positions,
                                    Matrix<Result> o, Matrix<float> log_sum, float scale) {
    Shared& s = shared_memory<Shared, SHARED_BYTES>();
    const Queries queries(sizes, positions);
    copy_rows<THREADS, KEY_DIM>(s.own.values, q.from(queries.token(queries.block_first), queries.head * KEY_DIM), queries.left_from(queries.block_first));
    o = o.from(queries.token(queries.first), queries.head * VALUE_DIM), log_sum = log_sum.from(queries.token(queries.first), queries.head);

    Softmax softmax[OWN_TILES];
    Sums out[OWN_TILES][VALUE_TILES] = {};
    UNROLL for (int m = 0; m < OWN_TILES; m++) {
        const int valid = queries.left_from(queries.first + m * TILE);
        for_each_row([&](int e, int row) {
            softmax[m].most[e] = ACCUMULATE && row < valid ? log_sum[m * TILE + row][0] * LOG2_E : -infinity();
            softmax[m].sum[e] = 1.0f / PerRow::LANES_PER_ROW;
        });
        UNROLL for (int c = 0; c < VALUE_TILES; c++) if (ACCUMULATE) out[m][c] = load_rows(o.from(m * TILE, c * TILE), valid);
    }

    for_each_step(s.stages, queries, s.own, k, v, [&](Scores& scores, const Pair<STEP>& stage) {
        UNROLL for (int m = 0; m < OWN_TILES; m++) {
            const PerRow shrink = softmax[m].update(scores[m], scale * LOG2_E);
            UNROLL for (int c = 0; c < VALUE_TILES; c++) out[m][c] = out[m][c] * shrink;
        }
        add_weighted(out, scores, stage.valued);
    });

    UNROLL for (int m = 0; m < OWN_TILES; m++) {
        const int valid = queries.left_from(queries.first + m * TILE);
        PerRow sum = softmax[m].sum.across_lanes(Add{}), inverse;
        for_each_row([&](int e, int row) {
            inverse[e] = sum[e] == 0 ? 0 : 1 / sum[e];
            if (PerRow::leads() && row < valid) log_sum[m * TILE + row][0] = (softmax[m].most[e] + log2f(sum[e])) * (1 / LOG2_E);
        });
        UNROLL for (int c = 0; c < VALUE_TILES; c++) store_rows(o.from(m * TILE, c * TILE), out[m][c] * inverse, valid);
    }
}
