// y = o + w[head] x.
// Tiling: one vector per thread; in the backward, that vector of RUN tokens.
#include "common.cuh"

using Vector = Floats<VECTOR>;

KERNEL(DEFAULT_THREADS) skip(Matrix<const bf16> o, Matrix<const bf16> x, const float* w, Matrix<bf16> y, i64 tokens) {
    const auto [token, col] = own_cell(HEADS * STORED, VECTOR);
    if (token >= tokens) return;
    const Vector xs = load<VECTOR>(x[token] + col);
    Vector ys = load<VECTOR>(o[token] + col);
    UNROLL for (int i = 0; i < VECTOR; i++) ys[i] += w[col / STORED] * xs[i];
    store(y[token] + col, ys);
}

// Adds to dx, and writes partial sums of w's gradient to `partial`, which is [runs, a head's vectors, HEADS].
KERNEL(DEFAULT_THREADS) skip_backward(Matrix<const bf16> x, const float* w, Matrix<const bf16> dy, Matrix<bf16> dx,
                                      Matrix<float> partial, i64 tokens) {
    const auto [run, col] = own_cell(HEADS * STORED, VECTOR);
    if (run * RUN >= tokens) return;
    const float weight = w[col / STORED];
    float dweight = 0;
    for (i64 token = run * RUN; token < lesser((run + 1) * RUN, tokens); token++) {
        const Vector xs = load<VECTOR>(x[token] + col);
        const Vector dys = load<VECTOR>(dy[token] + col);
        Vector dxs = load<VECTOR>(dx[token] + col);
        UNROLL for (int i = 0; i < VECTOR; i++) {
            dxs[i] += weight * dys[i];
            dweight += xs[i] * dys[i];
        }
        store(dx[token] + col, dxs);
    }
    partial[(run * STORED + col % STORED) / VECTOR][col / STORED] = dweight;
}
