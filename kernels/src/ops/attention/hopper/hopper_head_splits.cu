// out = or += the sum of a head's partial gradients, which `hopper_attention_dkv.cu` has stored side by side.
// Layout: `partial` is [keys, heads, SPLITS, DIM], and `out` [keys, heads, DIM].
// Tiling: one vector per thread.
#include "common.cuh"

constexpr int VECTOR = 8;

KERNEL(DEFAULT_THREADS)
sum_head_splits(Matrix<const float> partial, Matrix<Either<ACCUMULATE, float, bf16>> out, i64 rows, i64 cols) {
    const auto [row, col] = own_cell(cols, VECTOR);
    if (row >= rows) return;
    Floats<VECTOR> sum = ACCUMULATE ? load<VECTOR>(out[row] + col) : Floats<VECTOR>{};
    UNROLL for (int split = 0; split < SPLITS; split++) {
        const Floats<VECTOR> term = load<VECTOR>(partial[row] + (col / DIM * SPLITS + split) * DIM + col % DIM);
        UNROLL for (int i = 0; i < VECTOR; i++) sum[i] += term[i];
    }
    store(out[row] + col, sum);
}
