// The products of all experts in one launch.
// Contract: see `grouped.cuh`. Widths are multiples of 16. `out` aliases no factor.
// Tiling:   a block makes SIDE x SIDE results of one expert, a quarter for each warp, and adds all their terms in
//           order. A step's DEPTH terms arrive during the step before. Neighbouring blocks share an expert, and so the
//           cache.
#include "grouped.cuh"
#include "tile.cuh"

constexpr int WARP_TILES = SIDE / TILE / 2;

// One step of a factor, whose terms run along the rows in memory or, with DOWN, down the columns.
template <bool DOWN> union Factor {
    Rows<SIDE, DEPTH> along;
    Rows<DEPTH, SIDE> down;

    // What lies past `side` or `depth` becomes zeros.
    void fetch(Matrix<const bf16> global, int side, int depth, int first) {
        if constexpr (DOWN) copy_rows<THREADS, SIDE>(down.values, global.from(first, 0), depth - first, side);
        else copy_rows<THREADS, DEPTH>(along.values, global.from(0, first), side, depth - first);
    }
    Tile left(int tile, int terms) const { return DOWN ? down.get_transposed(terms, tile) : along.get(tile, terms); }
    Tile right(int tile, int terms) const {
        return DOWN ? down.get_right<true>(terms, tile) : along.get_right<false>(tile, terms);
    }
};

template <bool A_DOWN, bool B_DOWN> struct Steps {
    Factor<A_DOWN> a[2];
    Factor<B_DOWN> b[2];
};

// A block's product. All three matrices start at its corner, and have this much left from there.
template <class Result> struct Job {
    Matrix<const bf16> a, b;
    Matrix<Result> out;
    int rows, cols, depth;

    template <bool A_DOWN, bool B_DOWN> void run() const {
        auto& shared = shared_memory<Steps<A_DOWN, B_DOWN>, SHARED_BYTES>();
        const int top = uniform_warp() / 2 * WARP_TILES, left = uniform_warp() % 2 * WARP_TILES;
        Accumulator sums[WARP_TILES][WARP_TILES] = {};

        const auto fetch_step = [&](int step) {
            shared.a[step % 2].fetch(a, rows, depth, step * DEPTH);
            shared.b[step % 2].fetch(b, cols, depth, step * DEPTH);
        };
        pipeline<2>((depth + DEPTH - 1) / DEPTH, fetch_step, [&](int step) {
            if (top * TILE >= rows || left * TILE >= cols) return;
            UNROLL for (int terms = 0; terms < DEPTH / TILE; terms++) {
                Tile a_tiles[WARP_TILES];
                UNROLL for (int i = 0; i < WARP_TILES; i++) a_tiles[i] = shared.a[step % 2].left(top + i, terms);
                UNROLL for (int j = 0; j < WARP_TILES; j++) {
                    const Tile b_tile = shared.b[step % 2].right(left + j, terms);
                    UNROLL for (int i = 0; i < WARP_TILES; i++) mma(sums[i][j], a_tiles[i], b_tile);
                }
            }
        });
        UNROLL for (int i = 0; i < WARP_TILES; i++) write(sums[i], (top + i) * TILE, left * TILE, A_DOWN);
    }

    // A row of tiles, which a weight's gradient adds. All its loads come before its first store, so that they overlap.
    void write(Accumulator (&sums)[WARP_TILES], int row, int col, bool add) const {
        const auto valid = [&](int j) { return col + j * TILE < cols ? rows - row : 0; };
        UNROLL for (int j = 0; add && j < WARP_TILES; j++) {
            const Accumulator old = load_rows(out.from(row, col + j * TILE), valid(j));
            for_each([&](int e, int, int) { sums[j][e] += old[e]; });
        }
        UNROLL for (int j = 0; j < WARP_TILES; j++) store_rows(out.from(row, col + j * TILE), sums[j], valid(j));
    }
};

template <bool B_DOWN> void multiply_rows(const int* offsets, Matrix<const bf16> a, Matrix<const bf16> weights,
                                          Matrix<bf16> out, Sizes sizes) {
    const Corner corner = corner_of<SIDE>(blockIdx.x, sizes);
    const Band band = band_of_rows<SIDE>(corner.band, offsets, sizes.experts);
    const int rows = uniform(offsets[band.expert + 1] - band.row);
    if (rows <= 0) return;
    const auto own = weights.from(i64(band.expert) * sizes.pitch + (B_DOWN ? 0 : corner.col), B_DOWN ? corner.col : 0);
    const Job<bf16> job = {a.from(band.row, 0),         own,         out.from(band.row, corner.col), rows,
                           sizes.out_cols - corner.col, sizes.a_cols};
    job.run<false, B_DOWN>();
}

KERNEL(THREADS, 2) grouped_linear(const int* offsets, Matrix<const bf16> x, Matrix<const bf16> weights, Matrix<bf16> y,
                                  Sizes sizes) {
    multiply_rows<false>(offsets, x, weights, y, sizes);
}

KERNEL(THREADS, 2) grouped_input_grad(const int* offsets, Matrix<const bf16> dy, Matrix<const bf16> weights,
                                      Matrix<bf16> dx, Sizes sizes) {
    multiply_rows<true>(offsets, dy, weights, dx, sizes);
}

KERNEL(THREADS, 2) grouped_weight_grad(const int* offsets, Matrix<const bf16> dy, Matrix<const bf16> x,
                                       Matrix<float> dweights, Sizes sizes) {
    const Corner corner = corner_of<SIDE>(blockIdx.x, sizes);
    const Band band = band_of_stack<SIDE>(corner.band, sizes);
    const int first = offsets[band.expert], depth = uniform(offsets[band.expert + 1] - first);
    if (depth == 0) return;
    const Matrix<float> own = dweights.from(i64(band.expert) * sizes.pitch + band.row, corner.col);
    const Job<float> job = {dy.from(first, band.row), x.from(first, corner.col),   own,
                            sizes.a_cols - band.row,  sizes.out_cols - corner.col, depth};
    job.run<true, true>();
}
