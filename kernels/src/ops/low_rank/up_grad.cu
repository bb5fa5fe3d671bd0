// Both of LoRA's GEMMs with a layer's output gradient, in one pass over it and for 16 terms of the rank:
// dprojected += scale × dy up, and dup += scale × dyᵀ projected.
// Contract: dy is bf16 [tokens, cols], up [cols, 16] and projected [tokens, 16]; cols is a multiple of 16. Each sum has
//           one order.
// Tiling:   a block takes a band of tokens and a strip of ACROSS x SIDE columns, a square of SIDE at a time. A warp has
//           16 of a square's rows for the first GEMM, and 16 of its columns for the second. A second kernel adds the
//           blocks' partial sums.
// Why:      with one side of 16, both GEMMs are bound by reading dy.
#include "tile.cuh"

constexpr int SIDE = THREADS / WARP * TILE;

struct Sizes {
    int tokens, cols, strips, bands, band_tokens;
};

struct Stage {
    Rows<SIDE, SIDE> dy;
    Rows<SIDE, TILE> up, projected;
};
struct Stages {
    Stage stages[2];
};

// of_strips is [strips x tokens, 16], and of_bands [bands x cols, 16].
KERNEL(THREADS, 2) up_grad_parts(Matrix<const bf16> dy, Matrix<const bf16> up, Matrix<const bf16> projected,
                                 Matrix<float> of_strips, Matrix<float> of_bands, Sizes sizes) {
    auto& stages = shared_memory<Stages, SHARED_BYTES>().stages;
    const int strip = blockIdx.x % sizes.strips;
    const int band = blockIdx.x / sizes.strips;
    const int top = band * sizes.band_tokens;
    const int left = strip * ACROSS * SIDE;
    const int down = (lesser(sizes.band_tokens, sizes.tokens - top) + SIDE - 1) / SIDE;
    const int across = lesser(ACROSS, (sizes.cols - left + SIDE - 1) / SIDE);
    const int own = uniform_warp();

    const auto fetch_step = [&](int step) {
        Stage& stage = stages[step % 2];
        const int row = top + step / across * SIDE;
        const int col = left + step % across * SIDE;
        copy_rows<THREADS, SIDE>(stage.dy.values, dy.from(row, col), sizes.tokens - row, sizes.cols - col);
        copy_rows<THREADS, TILE>(stage.up.values, up.from(col, 0), sizes.cols - col);
        copy_rows<THREADS, TILE>(stage.projected.values, projected.from(row, 0), sizes.tokens - row);
    };
    Accumulator of_tokens = {};
    Accumulator of_columns[ACROSS] = {};
    pipeline<2>(down * across, fetch_step, [&](int step) {
        const Stage& stage = stages[step % 2];
        const int square = step % across;
        Accumulator of_square = {};
        UNROLL for (int terms = 0; terms < SIDE / TILE; terms++) {
            mma(of_tokens, stage.dy.get(own, terms), stage.up.get_right<true>(terms, 0));
            mma(of_square, stage.dy.get_transposed(terms, own), stage.projected.get_right<true>(terms, 0));
        }
        // Registers cannot be indexed by a variable.
        UNROLL for (int j = 0; j < ACROSS; j++) {
            for_each([&](int e, int, int) { of_columns[j][e] += j == square ? of_square[e] : 0.0f; });
        }
        if (square + 1 < across) return;
        const int row = top + step / across * SIDE + own * TILE;
        store_rows(of_strips.from(i64(strip) * sizes.tokens + row, 0), of_tokens, sizes.tokens - row);
        of_tokens = {};
    });
    UNROLL for (int j = 0; j < ACROSS; j++) {
        const int col = left + j * SIDE + own * TILE;
        store_rows(of_bands.from(i64(band) * sizes.cols + col, 0), of_columns[j], sizes.cols - col);
    }
}

// sum[row] += scale × that row of each of `count` parts, for four columns. LANES adjacent lanes share the parts, and
// the whole warp must call it.
template <int LANES, class T>
void add_parts(Matrix<const float> parts, int count, i64 rows, i64 thread, float scale, Matrix<T> sum) {
    const i64 row = thread / LANES / (TILE / 4);
    const int col = thread / LANES % (TILE / 4) * 4;
    Floats<4> total = {};
    const int end = row < rows ? count : 0;
    UNROLL_BY(8) for (int part = thread % LANES; part < end; part += LANES) {
        const Floats<4> values = load<4>(parts[part * rows + row] + col);
        UNROLL for (int i = 0; i < 4; i++) total[i] += values[i];
    }
    UNROLL for (int i = 0; i < 4; i++) total[i] = reduce<LANES>(total[i], Add{});
    if (row >= rows || thread % LANES > 0) return;
    Floats<4> result = load<4>(sum[row] + col);
    UNROLL for (int i = 0; i < 4; i++) result[i] += scale * total[i];
    store(sum[row] + col, result);
}

// Tiling: BAND_LANES threads take four columns of a row of dup, which has up to hundreds of parts. After those, one
//         thread takes four of dprojected.
KERNEL(DEFAULT_THREADS) up_grad_sums(Matrix<const float> of_strips, Matrix<const float> of_bands, float scale,
                                     Matrix<bf16> dprojected, Matrix<float> dup, Sizes sizes) {
    const i64 for_dup = i64(sizes.cols) * TILE / 4 * BAND_LANES;
    if (thread_index() < for_dup) add_parts<BAND_LANES>(of_bands, sizes.bands, sizes.cols, thread_index(), scale, dup);
    else add_parts<1>(of_strips, sizes.strips, sizes.tokens, thread_index() - for_dup, scale, dprojected);
}
