// The softmax and its backward for a warp that owns keys of one KV head, between its MMAs. Its scores are transposed.
#pragma once
#include "attention.cuh"

using StepStats = QueryStats[STEP_TILES];

// The warp's keys, from `first` on.
struct Keys {
    int sequence, head, first;
    Sizes sizes;

    // How many queries, from `query` on, come before the first key.
    int ahead_of(int query) const { return first - sizes.offset - query; }
    bool seen_by_step(int query, const StepStats& stats) const {
        return ahead_of(query) < STEP && first + WARP_TOKENS > stats[0].first[0];
    }

    // The first key that all of a step's queries see.
    static int first_common_key(const StepStats& stats) { return stats[STEP_TILES - 1].first[TILE - 1]; }

    // Sets the masked scores of the step from `query` on to -∞. Only steps on the mask's edge have any.
    void apply_mask(Scores& scores, int query, int common_key, const StepStats& stats) const {
        const int ahead = ahead_of(query);
        if (ahead + WARP_TOKENS <= 1 && first >= common_key) return;
        for_each_score([&](int m, int n, int e, int j, int i) {
            // `||` would branch around each load.
            if ((i < ahead + j) | (first + j < stats[n].first[i - n * TILE])) scores[m][n][e] = -infinity();
        });
    }

    // Turns scores into weights.
    static void weigh(Scores& scores, const StepStats& stats, float scale) {
        for_each_score([&](int m, int n, int e, int, int i) {
            scores[m][n][e] = ex2_approx(scores[m][n][e] * (scale * LOG2_E) - stats[n].lse[i - n * TILE]);
        });
    }

    // Turns the weights' gradients into the scores'.
    static void backward(Scores& gradients, const Scores& weights, const StepStats& stats) {
        for_each_score([&](int m, int n, int e, int, int i) {
            gradients[m][n][e] = weights[m][n][e] * (gradients[m][n][e] - stats[n].delta[i - n * TILE]);
        });
    }

    template <int TILES>
    void store(Matrix<Result> gradient, const Accumulator (&acc)[OWN_TILES][TILES], float factor) const {
        store_gradient(gradient.from(i64(sequence) * sizes.keys + first, head * TILES * TILE), acc, factor,
                       sizes.keys - first);
    }
};
