// y = x, with each row times its factor.
// Tiling: one vector per thread.
#include "common.cuh"

KERNEL(DEFAULT_THREADS) scale_rows(Matrix<const bf16> x, const float* factors, Matrix<bf16> y, i64 rows, i64 cols) {
    const Cell cell = own_cell(cols, VECTOR);
    if (cell.row >= rows) return;
    Floats<VECTOR> values = load<VECTOR>(x[cell.row] + cell.col);
    UNROLL for (int i = 0; i < VECTOR; i++) values[i] *= factors[cell.row];
    store(y[cell.row] + cell.col, values);
}
