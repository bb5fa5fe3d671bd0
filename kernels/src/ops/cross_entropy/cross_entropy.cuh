// A token's objective, weight × cross-entropy + z_loss × lse², from its log-sum-exp and its target's logit.
#pragma once
#include "common.cuh"

constexpr float NEGLIGIBLE = -1e30f;  // Finite, so that differences of two are too.

// The base-2 log-sum-exp of a row over all shards of the vocabulary, from each shard's natural one.
float lse_of_parts(Matrix<const float> part_lse, int parts, int row) {
    float most = NEGLIGIBLE;
    float sum = 0;
    for (int part = 0; part < parts; part++) most = fmaxf(most, part_lse[part][row]);
    for (int part = 0; part < parts; part++) sum += exponential(part_lse[part][row] - most);
    return most * LOG2_E + log2f(sum);
}

struct TokenLoss {
    float scale, weight, z_loss;
    float lse;  // In base 2.
    float target_logit;
    bool held;  // Whether this shard has the target. Only that shard counts the token's losses.

    float natural_lse() const { return lse * (1 / LOG2_E); }
    float slope() const { return weight + 2 * z_loss * natural_lse(); }
    // The gradient is this times the softmax, except at the target.
    float factor() const { return scale * slope(); }
    float at_target() const { return held ? scale * (slope() * ex2_approx(target_logit * LOG2_E - lse) - weight) : 0; }

    // Writes the cross-entropy, and the z-loss if there is one.
    void write(float* losses) const {
        losses[0] = held ? lse * (1 / LOG2_E) - target_logit : 0;
        if (z_loss != 0) losses[1] = held ? z_loss * natural_lse() * natural_lse() : 0;
    }
};
