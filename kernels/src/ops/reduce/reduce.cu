// Sums without atomics: each output has one writer, and its terms one order.
#include "common.cuh"

constexpr int THREADS = COLUMN_LANES * ROW_LANES;
constexpr int COLUMNS = COLUMN_LANES * VECTOR;

// out[part] = or += the sums of the columns of x, over that part's rows. The last `other_cols` go to `other`.
// Tiling: a block takes COLUMNS columns of one part, ROW_LANES rows at a time.
KERNEL(THREADS, 1) column_sums(Matrix<const Float<BYTES>> x, i64 rows, i64 cols, i64 rows_per_part, float* out,
                               float* other, i64 other_cols, int add) {
    __shared__ Floats<VECTOR> lanes[ROW_LANES][COLUMN_LANES];
    const i64 strips = (cols + COLUMNS - 1) / COLUMNS;
    const i64 part = blockIdx.x / strips;
    const i64 first_col = blockIdx.x % strips * COLUMNS;
    const int column_lane = threadIdx.x % COLUMN_LANES;
    const int row_lane = threadIdx.x / COLUMN_LANES;
    const i64 end = lesser(rows, (part + 1) * rows_per_part);

    Floats<VECTOR> sums = {};
    if (const i64 col = first_col + column_lane * VECTOR; col < cols) {
        UNROLL_BY(8) for (i64 row = part * rows_per_part + row_lane; row < end; row += ROW_LANES) {
            const auto values = fetch<VECTOR>(x[row] + col);
            UNROLL for (int i = 0; i < VECTOR; i++) sums[i] += values[i];
        }
    }
    lanes[row_lane][column_lane] = sums;
    __syncthreads();

    const i64 col = first_col + threadIdx.x;
    if (threadIdx.x >= COLUMNS || col >= cols) return;
    float sum = 0;
    UNROLL for (int i = 0; i < ROW_LANES; i++) sum += lanes[i][threadIdx.x / VECTOR][threadIdx.x % VECTOR];
    float& total = col < cols - other_cols ? out[part * cols + col] : other[col - (cols - other_cols)];
    total = add ? total + sum : sum;
}
