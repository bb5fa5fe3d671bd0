// Tokens to their rows, and back.
// Contract: `slots` is [tokens, TOP_K]. It names each row at most once, and is negative for a choice without a row.
//           `permute` only moves bits, so it takes integers too.
// Tiling:   one vector of a token per thread, so that a token is read or written once for all its choices.
#include "common.cuh"

using Element = Float<BYTES>;
using Vector = Stored<Element, VECTOR>;
// How many of a token's rows a thread loads before it adds them up.
constexpr int BATCH = TOP_K <= 12 ? TOP_K : 8;

KERNEL(DEFAULT_THREADS) permute(const int* slots, Matrix<const Element> x, Matrix<Element> rows, i64 tokens, i64 cols) {
    const Cell cell = own_cell(cols, VECTOR);
    if (cell.row >= tokens) return;
    const Vector values = fetch<VECTOR>(x[cell.row] + cell.col);
    int own[TOP_K];
    UNROLL for (int k = 0; k < TOP_K; k++) own[k] = slots[cell.row * TOP_K + k];
    UNROLL for (int k = 0; k < TOP_K; k++) {
        if (own[k] >= 0) assign(reinterpret_cast<Vector*>(rows[own[k]] + cell.col), values);
    }
}

// y = the sum of each token's rows, rounded, plus `addend` unless that is null.
KERNEL(DEFAULT_THREADS) unpermute(const int* slots, Matrix<const Element> rows, Matrix<const Element> addend,
                                  Matrix<Element> y, i64 tokens, i64 cols) {
    const Cell cell = own_cell(cols, VECTOR);
    if (cell.row >= tokens) return;
    Vector other = {};
    if (addend.data) other = fetch<VECTOR>(addend[cell.row] + cell.col);
    Floats<VECTOR> sum = {};
    UNROLL_BY(1) for (int first = 0; first < TOP_K; first += BATCH) {
        int own[BATCH];
        Vector terms[BATCH] = {};
        UNROLL for (int k = 0; k < BATCH; k++) own[k] = first + k < TOP_K ? slots[cell.row * TOP_K + first + k] : -1;
        UNROLL for (int k = 0; k < BATCH; k++) {
            if (own[k] >= 0) terms[k] = fetch<VECTOR>(rows[own[k]] + cell.col);
        }
        UNROLL for (int k = 0; k < BATCH; k++) { UNROLL for (int i = 0; i < VECTOR; i++) sum[i] += terms[k][i]; }
    }
    const Vector rounded = Vector::from(sum);
    UNROLL for (int i = 0; i < VECTOR; i++) sum[i] = rounded[i] + other[i];
    store(y[cell.row] + cell.col, sum);
}
