// Tokens to their experts' rows, and back.
// Contract: `slots` is [tokens, TOP_K], and names each row once.
// Tiling:   one vector of a token per thread, so that a token is read or written once for all its choices.
#include "common.cuh"

KERNEL(DEFAULT_THREADS) permute(const int* slots, Matrix<const bf16> x, Matrix<bf16> rows, i64 tokens, i64 cols) {
    const Cell cell = own_cell(cols, VECTOR);
    if (cell.row >= tokens) return;
    const Floats<VECTOR> values = load<VECTOR>(x[cell.row] + cell.col);
    UNROLL for (int k = 0; k < TOP_K; k++) store(rows[slots[cell.row * TOP_K + k]] + cell.col, values);
}

// y = the weighted sum of each token's rows. If `weights` is null, every weight is 1.
KERNEL(DEFAULT_THREADS) combine(const int* slots, Matrix<const bf16> rows, const float* weights, Matrix<bf16> y,
                                i64 tokens, i64 cols) {
    const Cell cell = own_cell(cols, VECTOR);
    if (cell.row >= tokens) return;
    Floats<VECTOR> sum = {};
    UNROLL_BY(8) for (int k = 0; k < TOP_K; k++) {
        const i64 choice = cell.row * TOP_K + k;
        const Floats<VECTOR> term = load<VECTOR>(rows[slots[choice]] + cell.col);
        const float weight = weights ? weights[choice] : 1.0f;
        UNROLL for (int i = 0; i < VECTOR; i++) sum[i] += weight * term[i];
    }
    store(y[cell.row] + cell.col, sum);
}

// The backward of `combine`, with a warp for each choice. Adjacent warps have the same token, and share its dy in the
// cache.
KERNEL(DEFAULT_THREADS) combine_backward(const int* slots, Matrix<const bf16> rows, const float* weights,
                                         Matrix<const bf16> dy, Matrix<bf16> drows, float* dweights, i64 choices,
                                         i64 cols) {
    const i64 choice = thread_index() / WARP;
    if (choice >= choices) return;
    const int slot = slots[choice];
    const float weight = weights[choice];
    float sum = 0;
    for (i64 col = lane() * VECTOR; col < cols; col += WARP * VECTOR) {
        const Floats<VECTOR> values = load<VECTOR>(rows[slot] + col);
        Floats<VECTOR> grads = load<VECTOR>(dy[choice / TOP_K] + col);
        UNROLL for (int i = 0; i < VECTOR; i++) {
            sum += grads[i] * values[i];
            grads[i] *= weight;
        }
        store(drows[slot] + col, grads);
    }
    sum = reduce<WARP>(sum, Add{});
    if (lane() == 0) dweights[choice] = sum;
}
