// y = activation(z), times `factor` with FACTOR, and times each row's weight unless `weights` is null.
// Tiling: one vector per thread, and for the weights' gradient a warp per row.
// Why:    bandwidth-bound: SwiGLU moves 6 bytes per element forward, and 10 backward.
#include "common.cuh"

using Vector = Floats<VECTOR>;

KERNEL(DEFAULT_THREADS) activate(Matrix<const bf16> z, Matrix<const bf16> factor, const float* weights, Matrix<bf16> y,
                                 i64 rows, i64 cols) {
    const auto [row, col] = own_cell(cols, VECTOR);
    if (row >= rows) return;
    Vector values = load<VECTOR>(z[row] + col);
    const Vector factors = FACTOR ? load<VECTOR>(factor[row] + col) : Vector{};
    const float weight = weights ? weights[row] : 1.0f;
    UNROLL for (int i = 0; i < VECTOR; i++) {
        values[i] = activation<ACTIVATION>(values[i]).value * (FACTOR ? factors[i] : 1) * weight;
    }
    store(y[row] + col, values);
}

KERNEL(DEFAULT_THREADS) activate_backward(Matrix<const bf16> z, Matrix<const bf16> factor, const float* weights,
                                          Matrix<const bf16> dy, Matrix<bf16> dz, Matrix<bf16> dfactor, i64 rows,
                                          i64 cols) {
    const auto [row, col] = own_cell(cols, VECTOR);
    if (row >= rows) return;
    const Vector zs = load<VECTOR>(z[row] + col);
    const Vector dys = load<VECTOR>(dy[row] + col);
    const Vector factors = FACTOR ? load<VECTOR>(factor[row] + col) : Vector{};
    const float weight = weights ? weights[row] : 1.0f;
    Vector dzs, dfactors;
    UNROLL for (int i = 0; i < VECTOR; i++) {
        const ActivationGrads grads = activation_grads<ACTIVATION>(zs[i], FACTOR ? factors[i] : 1, weight, dys[i]);
        dzs[i] = grads.dz, dfactors[i] = grads.dfactor;
    }
    store(dz[row] + col, dzs);
    if (FACTOR) store(dfactor[row] + col, dfactors);
}

KERNEL(DEFAULT_THREADS) activate_weights_grad(Matrix<const bf16> z, Matrix<const bf16> factor, Matrix<const bf16> dy,
                                              float* dweights, i64 rows, i64 cols) {
    const i64 row = thread_index() / WARP;
    if (row >= rows) return;
    float sum = 0;
    for (i64 col = lane() * VECTOR; col < cols; col += WARP * VECTOR) {
        const Vector zs = load<VECTOR>(z[row] + col);
        const Vector dys = load<VECTOR>(dy[row] + col);
        const Vector factors = FACTOR ? load<VECTOR>(factor[row] + col) : Vector{};
        UNROLL for (int i = 0; i < VECTOR; i++) {
            sum += dys[i] * activation<ACTIVATION>(zs[i]).value * (FACTOR ? factors[i] : 1);
        }
    }
    sum = reduce<WARP>(sum, Add{});
    if (lane() == 0) dweights[row] = sum;
}
