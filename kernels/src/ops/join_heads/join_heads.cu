// Each head of y is its OWN channels, and then the SHARED ones.
// Tiling: one vector of the outputs per thread.
#include "common.cuh"

constexpr int JOINED = OWN + SHARED;

KERNEL(DEFAULT_THREADS) join_heads(Matrix<const bf16> own, Matrix<const bf16> shared, Matrix<bf16> y, i64 tokens) {
    const auto [token, col] = own_cell(HEADS * JOINED, VECTOR);
    if (token >= tokens) return;
    const int channel = col % JOINED;
    store(y[token] + col,
          load<VECTOR>(channel < OWN ? own[token] + col / JOINED * OWN + channel : shared[token] + channel - OWN));
}

KERNEL(DEFAULT_THREADS) join_heads_backward(Matrix<const bf16> dy, Matrix<bf16> down, Matrix<bf16> dshared,
                                            i64 tokens) {
    const auto [token, col] = own_cell(HEADS * OWN + SHARED, VECTOR);
    if (token >= tokens) return;
    const int shared_channel = col - HEADS * OWN;
    if (shared_channel < 0) return store(down[token] + col, load<VECTOR>(dy[token] + col / OWN * JOINED + col % OWN));
    Floats<VECTOR> sum = {};
    UNROLL_BY(8) for (int head = 0; head < HEADS; head++) {
        const Floats<VECTOR> term = load<VECTOR>(dy[token] + head * JOINED + OWN + shared_channel);
        UNROLL for (int i = 0; i < VECTOR; i++) sum[i] += term[i];
    }
    store(dshared[token] + shared_channel, sum);
}
