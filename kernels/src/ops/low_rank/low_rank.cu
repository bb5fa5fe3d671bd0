// sum = weight + scale × up down, where up is [rows, rank] and down is [rank, cols].
// Contract: all are bf16; cols and rank are multiples of 16; sum aliases nothing; a zero update changes no bit.
// Tiling:   a warp computes DOWN x ACROSS tiles, and a block's warps lie side by side. The update then goes through
//           shared memory, so that the weight and the sum move in whole vectors.
// Why:      bandwidth-bound, at 4 bytes for each element. Applying the factors to a layer's activations instead would
//           move more than that, once the tokens outnumber its inputs, and could not precede a fused epilogue.
#include "tile.cuh"

struct Sizes {
    int rows, cols, rank;
};

// weight + update, rounded to one of the two nearest bf16 values, each with a chance that keeps the mean.
float rounded_sum(float weight, float update) {
    const float sum = weight + update;
    const u32 random = __float_as_uint(update) * 0x9e3779b1u >> 16;
    return fabsf(sum) < infinity() ? __uint_as_float((__float_as_uint(sum) + random) & 0xffff0000u) : sum;
}

KERNEL(THREADS) add_low_rank(Matrix<const bf16> weight, Matrix<const bf16> up, Matrix<const bf16> down, float scale,
                             Matrix<bf16> sum, Sizes sizes) {
    constexpr int ROWS = DOWN * TILE;
    constexpr int COLS = THREADS / WARP * ACROSS * TILE;
    constexpr int AT_ONCE = THREADS / (COLS / 8);
    __shared__ Rows<ROWS, TILE> ups;
    __shared__ Rows<TILE, COLS> downs;
    __shared__ Stored<float, 8> updates[ROWS][COLS / 8 + 1];
    const unsigned blocks_across = (sizes.cols + COLS - 1) / COLS;
    const int top = blockIdx.x / blocks_across * ROWS;
    const int left = blockIdx.x % blocks_across * COLS;
    const int vector = threadIdx.x % (COLS / 8);
    const int first_row = threadIdx.x / (COLS / 8);
    const int col = left + vector * 8;

    // All of the weight's loads are in flight while the update is computed. Those outside it read its edge.
    Stored<bf16, 8> weights[ROWS / AT_ONCE];
    UNROLL for (int i = 0; i < ROWS / AT_ONCE; i++) {
        weights[i] =
            fetch<8>(weight[lesser(top + first_row + i * AT_ONCE, sizes.rows - 1)] + lesser(col, sizes.cols - 8));
    }

    Accumulator update[DOWN][ACROSS] = {};
    const int first_tile = uniform_warp() * ACROSS;
    const auto fetch_step = [&](int step) {
        copy_rows<THREADS, TILE>(ups.values, up.from(top, step * TILE), sizes.rows - top);
        copy_rows<THREADS, COLS>(downs.values, down.from(step * TILE, left), TILE, sizes.cols - left);
    };
    pipeline<1>(sizes.rank / TILE, fetch_step, [&](int) {
        UNROLL for (int j = 0; j < ACROSS; j++) {
            const Tile right = downs.get_right<true>(0, first_tile + j);
            UNROLL for (int i = 0; i < DOWN; i++) mma(update[i][j], ups.get(i, 0), right);
        }
    });
    UNROLL for (int i = 0; i < DOWN; i++) {
        UNROLL for (int j = 0; j < ACROSS; j++) {
            for_each([&](int e, int row, int c) {
                updates[i * TILE + row][2 * (first_tile + j) + c / 8].values[c % 8] = scale * update[i][j][e];
            });
        }
    }
    __syncthreads();

    UNROLL for (int i = 0; i < ROWS / AT_ONCE; i++) {
        const int row = first_row + i * AT_ONCE;
        Floats<8> values = updates[row][vector].values;
        UNROLL for (int e = 0; e < 8; e++) values[e] = rounded_sum(weights[i][e], values[e]);
        if (top + row < sizes.rows && col < sizes.cols) store(sum[top + row] + col, values);
    }
}

// scaled = scale × factor. Tiling: one vector for each thread.
KERNEL(DEFAULT_THREADS) scale_factor(Matrix<const bf16> factor, float scale, Matrix<bf16> scaled, i64 rows, i64 cols) {
    const Cell cell = own_cell(cols, SCALED_AT_ONCE);
    if (cell.row >= rows) return;
    Floats<SCALED_AT_ONCE> values = load<SCALED_AT_ONCE>(factor[cell.row] + cell.col);
    UNROLL for (int i = 0; i < SCALED_AT_ONCE; i++) values[i] *= scale;
    store(scaled[cell.row] + cell.col, values);
}
