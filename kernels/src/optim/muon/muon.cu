// The elementwise passes of Muon. mod.rs explains the scalars.
// Contract: lengths are multiples of 8; no state changes if the gradient norm is not finite; `direction` in the
//           momentum may be null.
// Tiling:   one vector per thread. In the normalization, `parts` blocks stride over each row, and every block adds up
//           the row's partial sums itself, in one order.
#include "weight_copy.cuh"

using Rounded = Float<BYTES>;

KERNEL(DEFAULT_THREADS) muon_momentum(const float* norm_squared, const float* grad, float* average, Rounded* direction,
                                      i64 len, float rate, float clip) {
    const i64 at = thread_index() * VECTOR;
    if (at >= len) return;
    Floats<VECTOR> nesterov = {};
    if (isfinite(*norm_squared)) {
        const float clipping = fminf(1, clip / (sqrtf(*norm_squared) + 1e-6f));
        const Floats<VECTOR> g = load<VECTOR>(grad + at);
        Floats<VECTOR> m = load<VECTOR>(average + at);
        UNROLL for (int i = 0; i < VECTOR; i++) {
            m[i] += rate * (clipping * g[i] - m[i]);
            nesterov[i] = m[i] + rate * (clipping * g[i] - m[i]);
        }
        store(average + at, m);
    }
    if (direction) store(direction + at, nesterov);
}

KERNEL(DEFAULT_THREADS) muon_apply(const float* norm_squared, const Rounded* direction, float* master, COPY_PARAMETERS,
                                   i64 len, float keep, float step_size) {
    if (!isfinite(*norm_squared)) return;
    const bool inside = thread_index() * VECTOR < len;
    const i64 at = inside ? thread_index() * VECTOR : 0;
    const u32 scale = scale_in_use(used, at);
    const Floats<VECTOR> d = load<VECTOR>(direction + at);
    Floats<VECTOR> p = load<VECTOR>(master + at);
    UNROLL for (int i = 0; i < VECTOR; i++) p[i] = keep * p[i] - step_size * d[i];
    if (inside) store(master + at, p);
    store_copy(copy, needed, at, inside, p, scale);
}

// This thread's first column, where each takes 8 at a time.
i64 first_column(int parts) { return i64(blockIdx.x % parts * THREADS + threadIdx.x) * 8; }

KERNEL(THREADS) row_sums_of_squares(Matrix<const Rounded> x, i64 len, int parts, float* partial) {
    const Rounded* row = x[blockIdx.x / parts];
    float sum = 0;
    UNROLL_BY(4) for (i64 at = first_column(parts); at < len; at += parts * THREADS * 8) {
        const auto values = fetch<8>(row + at);
        UNROLL for (int i = 0; i < 8; i++) sum += values[i] * values[i];
    }
    sum = reduce<THREADS>(sum, Add{});
    if (threadIdx.x == 0) partial[blockIdx.x] = sum;
}

KERNEL(THREADS) divide_by_norms(Matrix<Rounded> x, i64 len, int parts, const float* partial, float least_norm) {
    Rounded* row = x[blockIdx.x / parts];
    const float sum =
        reduce<THREADS>(threadIdx.x < parts ? partial[blockIdx.x / parts * parts + threadIdx.x] : 0, Add{});
    const float scale = 1 / fmaxf(sqrtf(sum), least_norm);
    UNROLL_BY(4) for (i64 at = first_column(parts); at < len; at += parts * THREADS * 8) {
        Floats<8> values = load<8>(row + at);
        UNROLL for (int i = 0; i < 8; i++) values[i] *= scale;
        store(row + at, values);
    }
}
