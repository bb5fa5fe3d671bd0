// Clipping, AdamW and the rounded copy of the weights, in one pass. `Coefficients` in mod.rs explains the scalars.
// Contract: nothing changes if the norm is not finite; `weights` may be null.
// Tiling:   one vector per thread.
#include "common.cuh"

KERNEL(DEFAULT_THREADS) adamw(const float* grad, const float* norm_squared, float* master, float* first, float* second,
                              Float<WEIGHT_BYTES>* weights, i64 len, float first_rate, float second_rate, float keep,
                              float step_size, float second_scale, float eps, float clip) {
    const i64 at = thread_index() * VECTOR;
    if (at >= len || !isfinite(*norm_squared)) return;
    const float clipping = fminf(1, clip / (sqrtf(*norm_squared) + 1e-6f));
    const Floats<VECTOR> g = load<VECTOR>(grad + at);
    Floats<VECTOR> p = load<VECTOR>(master + at);
    Floats<VECTOR> m = load<VECTOR>(first + at);
    Floats<VECTOR> v = load<VECTOR>(second + at);
    UNROLL for (int i = 0; i < VECTOR; i++) {
        const float clipped = g[i] * clipping;
        m[i] += first_rate * (clipped - m[i]);
        v[i] += second_rate * (clipped * clipped - v[i]);
        // With eps = 0, padding would be 0 / 0.
        p[i] = keep * p[i] - (m[i] == 0 ? 0 : step_size * m[i] / (sqrtf(v[i]) * second_scale + eps));
    }
    store(master + at, p);
    store(first + at, m);
    store(second + at, v);
    if (weights) store(weights + at, p);
}
