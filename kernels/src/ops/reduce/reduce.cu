// Sums without atomics: each output has one writer, and its terms one order.
#include "common.cuh"

constexpr int THREADS = COLUMNS * ROW_LANES;

// out[part] = or += the sums of the columns of x, over that part's rows.
// Tiling: a block takes COLUMNS columns of one part, ROW_LANES rows at a time.
KERNEL(THREADS) column_sums(Matrix<const Float<BYTES>> x, i64 rows, i64 cols, i64 rows_per_part, float* out, int add) {
    __shared__ float lanes[ROW_LANES][COLUMNS];
    const i64 strips = (cols + COLUMNS - 1) / COLUMNS;
    const i64 part = blockIdx.x / strips;
    const int column = threadIdx.x % COLUMNS;
    const int row_lane = threadIdx.x / COLUMNS;
    const i64 col = blockIdx.x % strips * COLUMNS + column;
    const i64 end = lesser(rows, (part + 1) * rows_per_part);

    float sum = 0;
    if (col < cols) {
        UNROLL_BY(8) for (i64 row = part * rows_per_part + row_lane; row < end; row += ROW_LANES) {
            sum += to_float(x[row][col]);
        }
    }
    lanes[row_lane][column] = sum;
    __syncthreads();
    if (row_lane > 0 || col >= cols) return;
    UNROLL for (int i = 1; i < ROW_LANES; i++) sum += lanes[i][column];
    out[part * cols + col] = add ? out[part * cols + col] + sum : sum;
}

// partial[block] = that block's share of the sum of the squares of x.
KERNEL(DEFAULT_THREADS) sum_of_squares(const float* x, i64 len, float* partial) {
    float sum = 0;
    UNROLL_BY(8) for (i64 i = thread_index(); i < len; i += i64(gridDim.x) * DEFAULT_THREADS) sum += x[i] * x[i];
    sum = reduce<DEFAULT_THREADS>(sum, Add{});
    if (threadIdx.x == 0) partial[blockIdx.x] = sum;
}
