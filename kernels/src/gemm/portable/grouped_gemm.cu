// The GEMMs of all experts in one launch, in bf16 and by `mma.sync` or MFMA.
// Contract: expert e has `pitch` rows of a stacked matrix, from e × pitch on. Widths are multiples of 16. `out` aliases
//           no operand.
// Tiling:   a block computes BLOCK_MN x BLOCK_MN results of one expert, a quarter for each warp, and adds all their
// terms
//           in order. A step's BLOCK_K terms arrive during the step before. Neighbouring blocks share an expert in L2.
#include "groups.cuh"
#include "tile.cuh"

struct Sizes {
    int experts, a_cols, out_cols, pitch;
};

// This block's tile: which row of tiles it is in, and its first column.
struct TileCoord {
    int tile_m, col;
};

TileCoord own_tile(const Sizes& sizes) {
    const unsigned tiles_n = (sizes.out_cols + BLOCK_MN - 1) / BLOCK_MN;
    return {int(blockIdx.x / tiles_n), int(blockIdx.x % tiles_n * BLOCK_MN)};
}

constexpr int WARP_TILES = BLOCK_MN / TILE / 2;

// One stage of an operand in shared memory: K-major, or if TRANSPOSED with K down its columns.
template <bool TRANSPOSED> union OperandStage {
    Rows<BLOCK_MN, BLOCK_K> along;
    Rows<BLOCK_K, BLOCK_MN> down;

    // Starts copying one step of the operand, from index `first` of K. Elements past `side` or `depth` become zeros.
    void fetch(Matrix<const bf16> global, int side, int depth, int first) {
        if constexpr (TRANSPOSED) copy_rows<THREADS, BLOCK_MN>(down.values, global.from(first, 0), depth - first, side);
        else copy_rows<THREADS, BLOCK_K>(along.values, global.from(0, first), side, depth - first);
    }
    Tile left(int tile, int terms) const {
        return TRANSPOSED ? down.get_transposed(terms, tile) : along.get(tile, terms);
    }
    Tile right(int tile, int terms) const {
        return TRANSPOSED ? down.get_right<true>(terms, tile) : along.get_right<false>(tile, terms);
    }
};

template <bool A_TRANSPOSED, bool B_TRANSPOSED> struct Stages {
    OperandStage<A_TRANSPOSED> a[2];
    OperandStage<B_TRANSPOSED> b[2];
};

// One block's GEMM. Its three matrices start at the block's tile, and its sizes count from there.
template <class Result> struct BlockGemm {
    Matrix<const bf16> a, b;
    Matrix<Result> out;
    int rows, cols, depth;

    template <bool A_TRANSPOSED, bool B_TRANSPOSED> void run() const {
        auto& shared = shared_memory<Stages<A_TRANSPOSED, B_TRANSPOSED>, SHARED_BYTES>();
        const int top = uniform_warp() / 2 * WARP_TILES;
        const int left = uniform_warp() % 2 * WARP_TILES;
        Accumulator acc[WARP_TILES][WARP_TILES] = {};

        const auto fetch_step = [&](int step) {
            shared.a[step % 2].fetch(a, rows, depth, step * BLOCK_K);
            shared.b[step % 2].fetch(b, cols, depth, step * BLOCK_K);
        };
        pipeline<2>((depth + BLOCK_K - 1) / BLOCK_K, fetch_step, [&](int step) {
            if (top * TILE >= rows || left * TILE >= cols) return;
            UNROLL for (int terms = 0; terms < BLOCK_K / TILE; terms++) {
                Tile a_tiles[WARP_TILES];
                UNROLL for (int i = 0; i < WARP_TILES; i++) a_tiles[i] = shared.a[step % 2].left(top + i, terms);
                UNROLL for (int j = 0; j < WARP_TILES; j++) {
                    const Tile b_tile = shared.b[step % 2].right(left + j, terms);
                    UNROLL for (int i = 0; i < WARP_TILES; i++) mma(acc[i][j], a_tiles[i], b_tile);
                }
            }
        });
        UNROLL for (int i = 0; i < WARP_TILES; i++) write(acc[i], (top + i) * TILE, left * TILE, A_TRANSPOSED);
    }

    // Stores a row of tiles, or with `add` accumulates it. All its loads come before its first store, so that they
    // overlap.
    void write(Accumulator (&acc)[WARP_TILES], int row, int col, bool add) const {
        const auto valid = [&](int j) { return col + j * TILE < cols ? rows - row : 0; };
        UNROLL for (int j = 0; add && j < WARP_TILES; j++) {
            const Accumulator old = load_rows(out.from(row, col + j * TILE), valid(j));
            for_each([&](int e, int, int) { acc[j][e] += old[e]; });
        }
        UNROLL for (int j = 0; j < WARP_TILES; j++) store_rows(out.from(row, col + j * TILE), acc[j], valid(j));
    }
};

template <bool B_TRANSPOSED> void gemm_of_tokens(const int* offsets, Matrix<const bf16> a, Matrix<const bf16> weights,
                                                 Matrix<bf16> out, Sizes sizes) {
    const TileCoord coord = own_tile(sizes);
    const GroupTile found = find_group_tile<BLOCK_MN>(coord.tile_m, offsets, sizes.experts);
    const int rows = uniform(offsets[found.group + 1] - found.row);
    if (rows <= 0) return;
    const auto own =
        weights.from(i64(found.group) * sizes.pitch + (B_TRANSPOSED ? 0 : coord.col), B_TRANSPOSED ? coord.col : 0);
    const BlockGemm<bf16> gemm = {a.from(found.row, 0),       own,         out.from(found.row, coord.col), rows,
                                  sizes.out_cols - coord.col, sizes.a_cols};
    gemm.run<false, B_TRANSPOSED>();
}

KERNEL(THREADS, 2) grouped_linear(const int* offsets, Matrix<const bf16> x, Matrix<const bf16> weights, Matrix<bf16> y,
                                  Sizes sizes) {
    gemm_of_tokens<false>(offsets, x, weights, y, sizes);
}

KERNEL(THREADS, 2) grouped_input_grad(const int* offsets, Matrix<const bf16> dy, Matrix<const bf16> weights,
                                      Matrix<bf16> dx, Sizes sizes) {
    gemm_of_tokens<true>(offsets, dy, weights, dx, sizes);
}

KERNEL(THREADS, 2) grouped_weight_grad(const int* offsets, Matrix<const bf16> dy, Matrix<const bf16> x,
                                       Matrix<float> dweights, Sizes sizes) {
    const TileCoord coord = own_tile(sizes);
    const int tiles_m = (sizes.a_cols + BLOCK_MN - 1) / BLOCK_MN;
    const GroupTile found = {coord.tile_m / tiles_m,
                             coord.tile_m % tiles_m * BLOCK_MN};  // Its row is one of the weight's.
    const int first = offsets[found.group];
    const int depth = uniform(offsets[found.group + 1] - first);
    if (depth == 0) return;
    const Matrix<float> own = dweights.from(i64(found.group) * sizes.pitch + found.row, coord.col);
    const BlockGemm<float> gemm = {dy.from(first, found.row), x.from(first, coord.col),   own,
                                   sizes.a_cols - found.row,  sizes.out_cols - coord.col, depth};
    gemm.run<true, true>();
}
