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

// Consecutive terms of one sum. `target` is a row of the table, or if negative `~target` is a row of the partial sums.
struct Run {
    int target, length;
};

// The thread of a run's first term adds up the whole run, so no atomics are needed. `term(n)` is the nth term's row.
template <class Term>
void add_run(Term term, Run run, Cell cell, float* dtable, float* partial, i64 cols, float factor) {
    constexpr int IN_FLIGHT = 8;
    if (run.length == 0) return;
    float* target = (run.target < 0 ? partial + ~run.target * cols : dtable + run.target * cols) + cell.col;
    Floats<VECTOR> sum = run.target < 0 ? Floats<VECTOR>{} : load<VECTOR>(target);
    for (int first = 0; first < run.length; first += IN_FLIGHT) {
        decltype(fetch<VECTOR>(term(0))) terms[IN_FLIGHT];
        UNROLL for (int n = 0; n < IN_FLIGHT; n++) terms[n] =
            fetch<VECTOR>(term(cell.row + lesser(first + n, run.length - 1)) + cell.col);
        UNROLL for (int n = 0; n < IN_FLIGHT; n++) {
            UNROLL for (int i = 0; i < VECTOR; i++) sum[i] += first + n < run.length ? factor * terms[n][i] : 0;
        }
    }
    store(target, sum);
}

// `tokens` is sorted by id, and has a `Run` for each entry.
KERNEL(DEFAULT_THREADS) embed_backward(Matrix<const bf16> dy, const int* tokens, const Run* runs, float* dtable,
                                       float* partial, i64 rows, i64 cols, float factor) {
    const Cell cell = own_cell(cols, VECTOR);
    if (cell.row < rows)
        add_run([&](i64 n) { return dy[tokens[n]]; }, runs[cell.row], cell, dtable, partial, cols, factor);
}

// Adds the partial sums of frequent ids. Each of their rows has a `Run`.
KERNEL(DEFAULT_THREADS) embed_backward_partial(float* partial, const Run* runs, float* dtable, i64 rows, i64 cols) {
    const Cell cell = own_cell(cols, VECTOR);
    if (cell.row < rows)
        add_run([&](i64 n) { return partial + n * cols; }, runs[cell.row], cell, dtable, partial, cols, 1);
}
