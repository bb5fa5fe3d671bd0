// target = source, or with ADD target = source + addend, between f32 and bf16.
// Contract: source and target do not overlap, and the addend may be the target; with VECTOR = 8, rows are whole,
// aligned vectors. Tiling:   one vector per thread.
#include "common.cuh"

KERNEL(DEFAULT_THREADS) copy(Matrix<const Float<SOURCE_BYTES>> source, Matrix<const Float<TARGET_BYTES>> addend,
                             Matrix<Float<TARGET_BYTES>> target, i64 rows, i64 cols) {
    const Cell cell = own_cell(cols, VECTOR);
    if (cell.row >= rows) return;
    Floats<VECTOR> values = load<VECTOR>(source[ONE_ROW ? 0 : cell.row] + cell.col);
    if (ADD) {
        const Floats<VECTOR> old = load<VECTOR>(addend[cell.row] + cell.col);
        UNROLL for (int i = 0; i < VECTOR; i++) values[i] += old[i];
    }
    store(target[cell.row] + cell.col, values);
}
