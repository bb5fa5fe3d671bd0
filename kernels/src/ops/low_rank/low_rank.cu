// sum = weight + scale × up down, where up is [rows, rank] and down is [rank, cols].
// Contract: all are bf16; cols and rank are multiples of 16; sum aliases nothing; a zero update changes no bit.
// Tiling:   a warp computes DOWN x ACROSS tiles, and a block's warps lie side by side. The factors stay in the caches.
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
    constexpr int WARP_COLS = ACROSS * TILE;
    constexpr int BLOCK_COLS = THREADS / WARP * WARP_COLS;
    const unsigned blocks_across = (sizes.cols + BLOCK_COLS - 1) / BLOCK_COLS;
    const int top = blockIdx.x / blocks_across * DOWN * TILE;
    const int left = blockIdx.x % blocks_across * BLOCK_COLS + uniform_warp() * WARP_COLS;
    const auto has_column = [&](int j) { return left + j * TILE < sizes.cols; };
    const auto valid_rows = [&](int i, int j) { return has_column(j) ? sizes.rows - top - i * TILE : 0; };

    // All of the weight's loads are in flight while the update is computed.
    Tile weights[DOWN][ACROSS];
    UNROLL for (int i = 0; i < DOWN; i++) {
        UNROLL for (int j = 0; j < ACROSS; j++) {
            weights[i][j] = rounded(load_rows(weight.from(top + i * TILE, left + j * TILE), valid_rows(i, j)));
        }
    }

    Accumulator update[DOWN][ACROSS] = {};
    for (int term = 0; term < sizes.rank; term += TILE) {
        Tile ups[DOWN];
        UNROLL for (int i = 0; i < DOWN; i++) {
            ups[i] = rounded(load_rows(up.from(top + i * TILE, term), valid_rows(i, 0)));
        }
        UNROLL for (int j = 0; j < ACROSS; j++) {
            const Accumulator downs = load_rows(down.from(term, left + j * TILE), has_column(j) ? TILE : 0);
            const Tile right = transposed(rounded(downs));
            UNROLL for (int i = 0; i < DOWN; i++) mma(update[i][j], ups[i], right);
        }
    }

    UNROLL for (int i = 0; i < DOWN; i++) {
        UNROLL for (int j = 0; j < ACROSS; j++) {
            const Accumulator old = widened(weights[i][j]);
            const auto element = [&](int e, int, int) { return rounded_sum(old[e], scale * update[i][j][e]); };
            store_rows(sum.from(top + i * TILE, left + j * TILE), generate(element), valid_rows(i, j));
        }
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
