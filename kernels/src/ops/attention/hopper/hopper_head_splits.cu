// dk and dv = or += the sum of a head's partial gradients, which `hopper_attention_dkv.cu` has stored side by side.
// Layout: a gradient is [keys, heads, DIM], and its partial sums are [keys, heads, SPLITS, DIM].
// Tiling: one vector per thread.
#include "common.cuh"

constexpr int VECTOR = 8;

using Gradient = Matrix<Either<ACCUMULATE, float, bf16>>;

template <int DIM> void sum_splits(Matrix<const float> partial, Gradient out, i64 row, int col) {
    Floats<VECTOR> sum = ACCUMULATE ? load<VECTOR>(out[row] + col) : Floats<VECTOR>{};
    UNROLL for (int split = 0; split < SPLITS; split++) {
        const Floats<VECTOR> term = load<VECTOR>(partial[row] + (col / DIM * SPLITS + split) * DIM + col % DIM);
        UNROLL for (int i = 0; i < VECTOR; i++) sum[i] += term[i];
    }
    store(out[row] + col, sum);
}

KERNEL(DEFAULT_THREADS)
sum_head_splits(Matrix<const float> partial_dk, Matrix<const float> partial_dv, Gradient dk, Gradient dv, i64 keys) {
    const auto [row, col] = own_cell(KV_HEADS * (KEY_DIM + VALUE_DIM), VECTOR);
    if (row >= keys) return;
    if (col < KV_HEADS * KEY_DIM) sum_splits<KEY_DIM>(partial_dk, dk, row, col);
    else sum_splits<VALUE_DIM>(partial_dv, dv, row, col - KV_HEADS * KEY_DIM);
}
