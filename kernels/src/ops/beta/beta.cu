// beta = most * sigmoid(b).
// Tiling: one element per thread, as there are only a few per token.
#include "common.cuh"

KERNEL(DEFAULT_THREADS) beta(Matrix<const bf16> b, Matrix<float> out, i64 tokens, i64 heads, float most) {
    const auto [token, head] = own_cell(heads, 1);
    if (token < tokens) out[token][head] = most * sigmoid(to_float(b[token][head])).value;
}

KERNEL(DEFAULT_THREADS) beta_backward(Matrix<const bf16> b, Matrix<const float> dbeta, Matrix<bf16> db, i64 tokens,
                                      i64 cols, i64 heads, float most) {
    const auto [token, head] = own_cell(cols, 1);
    if (token >= tokens) return;
    db[token][head] = to_bf16(head < heads ? dbeta[token][head] * most * sigmoid(to_float(b[token][head])).slope : 0);
}
