// y = x, with each row times its factor.
// Tiling: one vector per thread, and in the backward a warp per row.
#include "common.cuh"

KERNEL(DEFAULT_THREADS) scale_rows(Matrix<const bf16> x, const float* factors, Matrix<bf16> y, i64 rows, i64 cols) {
    const Cell cell = own_cell(cols, VECTOR);
    if (cell.row >= rows) return;
    Floats<VECTOR> values = load<VECTOR>(x[cell.row] + cell.col);
    UNROLL for (int i = 0; i < VECTOR; i++) values[i] *= factors[cell.row];
    store(y[cell.row] + cell.col, values);
}

KERNEL(DEFAULT_THREADS) scale_rows_backward(Matrix<const bf16> x, const float* factors, Matrix<const bf16> dy,
                                            Matrix<bf16> dx, float* dfactors, i64 rows, i64 cols) {
    const i64 row = thread_index() / WARP;
    if (row >= rows) return;
    const float factor = factors[row];
    float sum = 0;
    for (i64 col = lane() * VECTOR; col < cols; col += WARP * VECTOR) {
        const Floats<VECTOR> values = load<VECTOR>(x[row] + col);
        Floats<VECTOR> grads = load<VECTOR>(dy[row] + col);
        UNROLL for (int i = 0; i < VECTOR; i++) {
            sum += grads[i] * values[i];
            grads[i] *= factor;
        }
        store(dx[row] + col, grads);
    }
    sum = reduce<WARP>(sum, Add{});
    if (lane() == 0) dfactors[row] = sum;
}
