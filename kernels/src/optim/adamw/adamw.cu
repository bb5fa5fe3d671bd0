// Clipping, AdamW and the rounded copy of the weights, in one pass. `Coefficients` in mod.rs explains the scalars.
// Contract: nothing changes if the norm is not finite.
// Tiling:   one vector per thread.
#include "weight_copy.cuh"

KERNEL(DEFAULT_THREADS) adamw(const float* grad, const float* norm_squared, float* master, float* first, float* second,
                              COPY_PARAMETERS, i64 len, float first_rate, float second_rate, float keep,
                              float step_size, float second_scale, float eps, float clip) {
    if (!isfinite(*norm_squared)) return;
    const bool inside = thread_index() * VECTOR < len;
    const i64 at = inside ? thread_index() * VECTOR : 0;
    const u32 scale = scale_in_use(used, at);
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
    if (inside) {
        store(master + at, p);
        store(first + at, m);
        store(second + at, v);
    }
    store_copy(copy, needed, at, inside, p, scale);
}
