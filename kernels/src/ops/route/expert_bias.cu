// Moves each expert's bias by `rate` toward an even load. The mean is in f64, where a sum of counts is exact.
#include "common.cuh"

KERNEL(DEFAULT_THREADS) update_expert_bias(float* bias, const float* totals, i64 experts, float rate) {
    const i64 own = thread_index();
    if (own >= experts) return;
    double sum = 0;
    for (i64 expert = 0; expert < experts; expert++) sum += totals[expert];
    const double mean = sum / experts;
    bias[own] += totals[own] < mean ? rate : totals[own] > mean ? -rate : 0.0f;
}
