// y = silu(gate) * up.
// Tiling: one vector per thread.
// Why:    bandwidth-bound, at 6 bytes per element forward and 10 backward.
#include "common.cuh"

KERNEL(DEFAULT_THREADS) swiglu(Matrix<const bf16> gate, Matrix<const bf16> up, Matrix<bf16> y, i64 rows, i64 cols) {
    const auto [row, col] = own_cell(cols, VECTOR);
    if (row >= rows) return;
    const Floats<VECTOR> g = load<VECTOR>(gate[row] + col);
    Floats<VECTOR> u = load<VECTOR>(up[row] + col);
    UNROLL for (int i = 0; i < VECTOR; i++) u[i] *= silu(g[i]).value;
    store(y[row] + col, u);
}

KERNEL(DEFAULT_THREADS) swiglu_backward(Matrix<const bf16> gate, Matrix<const bf16> up, Matrix<const bf16> dy,
                                        Matrix<bf16> dgate, Matrix<bf16> dup, i64 rows, i64 cols) {
    const auto [row, col] = own_cell(cols, VECTOR);
    if (row >= rows) return;
    const Floats<VECTOR> g = load<VECTOR>(gate[row] + col), u = load<VECTOR>(up[row] + col), d = load<VECTOR>(dy[row] + col);
    Floats<VECTOR> dg, du;
    UNROLL for (int i = 0; i < VECTOR; i++) {
        const Curve activation = silu(g[i]);
        dg[i] = d[i] * u[i] * activation.slope;
        du[i] = d[i] * activation.value;
    }
    store(dgate[row] + col, dg);
    store(dup[row] + col, du);
}
