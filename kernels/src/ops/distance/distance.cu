// Each row's Euclidean distance from `wanted`, and dy = scale * (y - wanted) / distance.
// Contract: a row with a negative target has a distance and a gradient of zero.
// Tiling:   a warp per row. Its second pass finds the row in the cache.
#include "common.cuh"

constexpr int VECTOR = 8;

KERNEL(DEFAULT_THREADS) distance(Matrix<const bf16> y, Matrix<const bf16> wanted, const int* targets, float scale,
                                 float* distances, Matrix<bf16> dy, i64 rows, i64 cols) {
    const i64 row = thread_index() / WARP;
    if (row >= rows) return;
    const auto error_at = [&](i64 col) {
        Floats<VECTOR> error = {};
        if (targets[row] < 0) return error;
        const auto own = fetch<VECTOR>(y[row] + col), other = fetch<VECTOR>(wanted[row] + col);
        UNROLL for (int i = 0; i < VECTOR; i++) error[i] = own[i] - other[i];
        return error;
    };
    float squares = 0;
    for (i64 col = lane() * VECTOR; col < cols; col += WARP * VECTOR) {
        const Floats<VECTOR> error = error_at(col);
        UNROLL for (int i = 0; i < VECTOR; i++) squares += error[i] * error[i];
    }
    const float length = sqrtf(reduce<WARP>(squares, Add{}));
    const float factor = length == 0 ? 0 : scale / length;
    for (i64 col = lane() * VECTOR; col < cols; col += WARP * VECTOR) {
        Floats<VECTOR> error = error_at(col);
        UNROLL for (int i = 0; i < VECTOR; i++) error[i] *= factor;
        store(dy[row] + col, error);
    }
    if (lane() == 0) distances[row] = length;
}
