// The token lookup, times a factor, and its gradient.
// Contract: ids are rows of the table, or negative for a row of zeros.
// Tiling:   one vector per thread.
#include "common.cuh"

KERNEL(DEFAULT_THREADS) embed(Matrix<const bf16> table, const int* ids, Matrix<bf16> y, i64 rows, i64 cols,
                              float factor) {
    const Cell cell = own_cell(cols, VECTOR);
    if (cell.row >= rows) return;
    const int id = ids[cell.row];
    Floats<VECTOR> values = id < 0 ? Floats<VECTOR>{} : load<VECTOR>(table[id] + cell.col);
    UNROLL for (int i = 0; i < VECTOR; i++) values[i] *= factor;
    store(y[cell.row] + cell.col, values);
}

struct Run {
    int id, length;
};

// `tokens` is sorted by id. The first entry of each id adds up all of that id's rows, so no atomics are needed.
KERNEL(DEFAULT_THREADS) embed_backward(Matrix<const bf16> dy, const int* tokens, const Run* runs, float* dtable,
                                       i64 rows, i64 cols, float factor) {
    const Cell cell = own_cell(cols, VECTOR);
    if (cell.row >= rows) return;
    const Run run = runs[cell.row];
    if (run.length == 0) return;

    float* target = dtable + run.id * cols + cell.col;
    Floats<VECTOR> sum = load<VECTOR>(target);
    UNROLL_BY(8) for (int n = 0; n < run.length; n++) {
        const Floats<VECTOR> term = load<VECTOR>(dy[tokens[cell.row + n]] + cell.col);
        UNROLL for (int i = 0; i < VECTOR; i++) sum[i] += factor * term[i];
    }
    store(target, sum);
}
