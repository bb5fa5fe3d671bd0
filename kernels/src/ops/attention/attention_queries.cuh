// The mask and the softmax for a warp that owns queries of one head, between its MMAs.
#pragma once
#include "attention.cuh"

// The warp's queries, from `first` on.
struct Queries {
    int sequence, head, first;
    Mask mask;
    int all_see_from = mask.first(first + WARP_TOKENS - 1);

    // This head's part of `matrix`, whose heads have `dim` columns, from the warp's tile m on.
    template <class T> Matrix<T> part(Matrix<T> matrix, int dim, int m = 0) const {
        return matrix.from(i64(sequence) * mask.sizes.queries + first + m * TILE, head * dim);
    }
    // The number of queries from the warp's tile m to the end of the sequence.
    int valid(int m = 0) const { return mask.sizes.queries - first - m * TILE; }

    // Sets the masked scores of the step from `key` on to -∞. Only steps on the mask's edge have any.
    void apply_mask(Scores& scores, int key) const {
        if (key >= all_see_from && key + STEP - 1 <= mask.last(first)) return;
        for_each_score([&](int m, int n, int e, int i, int j) {
            if (j < mask.first(first + i) - key || j > mask.last(first + i) - key) scores[m][n][e] = -infinity();
        });
    }
};

// Narrow value heads leave the tensor cores idle, so the forward keeps their softmax weights in two bf16 parts.
constexpr bool SPLIT_WEIGHTS = VALUE_DIM <= 32;

// Replaces the weights by their second part: what rounding to bf16 drops.
void keep_remainders(Scores& weights) {
    UNROLL for (auto& row : weights) UNROLL for (Accumulator& tile : row) tile = widened(split(tile).low);
}

// The online softmax: weights, their sum and the output are relative to the greatest score so far.
struct OnlineSoftmax {
    PerRow row_max[OWN_TILES], sum[OWN_TILES];  // `sum` is this lane's share.
    PerRow rescale[OWN_TILES];                  // The last step's factor on the earlier weights.
    Accumulator out[OWN_TILES][VALUE_TILES] = {};

    // Starts from no keys, or with ACCUMULATE from the result in `o` and `lse`.
    OnlineSoftmax(const Queries& queries, Matrix<Result> o, Matrix<float> lse) {
        UNROLL for (int m = 0; m < OWN_TILES; m++) {
            for_each_row([&](int e, int row) {
                row_max[m][e] =
                    ACCUMULATE && row < queries.valid(m) ? queries.part(lse, 1, m)[row][0] * LOG2_E : -infinity();
                sum[m][e] = 1.0f / PerRow::LANES_PER_ROW;
            });
            UNROLL for (int c = 0; c < VALUE_TILES; c++) {
                if (ACCUMULATE) {
                    out[m][c] = load_rows(queries.part(o, VALUE_DIM, m).from(0, c * TILE), queries.valid(m));
                }
            }
        }
    }

    // Turns scores into weights. `rescale_output` must follow before they are used.
    void weigh(Scores& scores, float scale) {
        UNROLL for (int m = 0; m < OWN_TILES; m++) {
            PerRow top = PerRow::of(-infinity());
            PerRow base;
            UNROLL for (int n = 0; n < STEP_TILES; n++) top.combine(scores[m][n], Max{});
            top = top.across_lanes(Max{});
            for_each_row([&](int e, int) {
                const float now = fmaxf(row_max[m][e], top[e] * (scale * LOG2_E));
                base[e] = now == -infinity() ? 0 : now;
                rescale[m][e] = ex2_approx(row_max[m][e] - base[e]);
                row_max[m][e] = now;
                sum[m][e] *= rescale[m][e];
            });
            UNROLL for (int n = 0; n < STEP_TILES; n++) {
                for_each([&](int e, int, int) {
                    sum[m][e] += scores[m][n][e] = ex2_approx(scores[m][n][e] * (scale * LOG2_E) - base[e]);
                });
            }
        }
    }

    void rescale_output() {
        UNROLL for (int m = 0; m < OWN_TILES; m++) {
            UNROLL for (int c = 0; c < VALUE_TILES; c++) { out[m][c] = out[m][c] * rescale[m]; }
        }
    }

    void store(const Queries& queries, Matrix<Result> o, Matrix<float> lse) const {
        UNROLL for (int m = 0; m < OWN_TILES; m++) {
            PerRow total = sum[m].across_lanes(Add{});
            PerRow inverse;
            for_each_row([&](int e, int row) {
                inverse[e] = total[e] == 0 ? 0 : rcp_approx(total[e]);
                if (PerRow::leads() && row < queries.valid(m)) {
                    queries.part(lse, 1, m)[row][0] = (row_max[m][e] + log2f(total[e])) * (1 / LOG2_E);
                }
            });
            UNROLL for (int c = 0; c < VALUE_TILES; c++) {
                store_rows(queries.part(o, VALUE_DIM, m).from(0, c * TILE), out[m][c] * inverse, queries.valid(m));
            }
        }
    }
};

// The lanes that hold a row share its dot product, in the widest vectors that divide it.
float share_of_dot(const bf16* a, const bf16* b) {
    constexpr int LANES = PerRow::LANES_PER_ROW;
    constexpr int VECTOR = VALUE_DIM % (8 * LANES) == 0 ? 8 : 4;
    float sum = 0;
    UNROLL for (int base = 0; base < VALUE_DIM; base += VECTOR * LANES) {
        const int col = base + place_in_row(lane()) * VECTOR;
        const Floats<VECTOR> of_a = load<VECTOR>(a + col);
        const Floats<VECTOR> of_b = load<VECTOR>(b + col);
        UNROLL for (int i = 0; i < VECTOR; i++) sum += of_a[i] * of_b[i];
    }
    return sum;
}

// The softmax recomputed from the forward's log-sum-exp, and its backward.
struct BackwardSoftmax {
    PerRow lse[OWN_TILES], delta[OWN_TILES];
    int first_keys[OWN_TILES][OWN_ROWS];  // Only stored, but loaded with the rest so that the latencies overlap.

    BackwardSoftmax(const Queries& queries, Matrix<const bf16> o, Matrix<const float> all_lse, Matrix<const bf16> d_o) {
        UNROLL for (int m = 0; m < OWN_TILES; m++) {
            for_each_row([&](int e, int row) {
                first_keys[m][which_row(e)] = queries.mask.first(queries.first + m * TILE + row);
                const float given = row < queries.valid(m) ? queries.part(all_lse, 1, m)[row][0] : infinity();
                lse[m][e] = given == -infinity() ? infinity() : given * LOG2_E;
                const int near_row = lesser(row, queries.valid(m) - 1);  // Queries past the end count as the last.
                delta[m][e] =
                    share_of_dot(queries.part(o, VALUE_DIM, m)[near_row], queries.part(d_o, VALUE_DIM, m)[near_row]);
            });
            delta[m] = delta[m].across_lanes(Add{});
        }
    }

    // Writes the warp's statistics to `stats`, which has `tiles` entries per sequence and head.
    void store(const Queries& queries, QueryStats* stats, int tiles) const {
        UNROLL for (int m = 0; m < OWN_TILES; m++) {
            const int first = queries.first + m * TILE;
            if (!PerRow::leads() || first / TILE >= tiles) return;
            QueryStats& tile = stats[stats_index(queries.sequence, queries.head, first / TILE, tiles)];
            for_each_row([&](int e, int row) {
                tile.lse[row] = lse[m][e];
                tile.delta[row] = delta[m][e];
                tile.first[row] = first_keys[m][which_row(e)];
            });
        }
    }

    // Turns scores into weights.
    void weigh(Scores& scores, float scale) const {
        for_each_score([&](int m, int n, int e, int, int) {
            scores[m][n][e] = ex2_approx(scores[m][n][e] * (scale * LOG2_E) - lse[m][e]);
        });
    }

    // Turns the weights' gradients into the scores'.
    void backward(Scores& gradients, const Scores& weights) const {
        for_each_score([&](int m, int n, int e, int, int) {
            gradients[m][n][e] = weights[m][n][e] * (gradients[m][n][e] - delta[m][e]);
        });
    }
};
