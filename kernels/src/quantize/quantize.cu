// Quantizes the matrix of a `Producer` along its rows, and along its columns into a transposed copy, and raises `seen`
// to its largest magnitude.
// Contract: PLAIN, TRANSPOSED and SEEN say which results are wanted. Rows are whole, aligned vectors. A copy is padded
//           with zeros to its width, which the grid covers. Without BLOCKS, the one scale follows from `expected`. The
//           plain copy may be x itself: a thread writes only what it has read, and one outside the matrix discards what
//           it reads.
// Tiling:   a block takes ROWS x COLS elements of each half, and a thread eight neighbours along the summed axis at a
//           time.
// Why:      bandwidth-bound. What is produced here is never stored in bf16, and each input is read once for both
//           copies.
#include "fp8.cuh"
#include "producers.cuh"

using Element = Either<CODED, u8, bf16>;
using Scale = Either<BLOCKS, u8, float>;

constexpr int PASSES = ROWS * COLS / 8 / DEFAULT_THREADS;

// The index of a block's scale, as `ScaleLayout::place` gives it.
i64 scale_place(i64 width, i64 row, i64 block) {
    if (!TILED) return row * (width / BLOCK) + block;
    return (row / 128 * ((width + 127) / 128) + block / 4) * 512 + row % 32 * 16 + row % 128 / 32 * 4 + block % 4;
}

struct Copy {
    Matrix<Element> elements;
    Scale* scales;
    int width;

    // Quantizes and stores eight values of a row, and their block's scale. The whole warp must call it.
    void write(int row, int col, bool inside, const Floats<8>& values, u32 scale) const {
        if (BLOCKS) scale = scale_for(reduce<BLOCK / 8>(largest(values), Max{}));
        if (!inside || col >= width) return;
        store_quantized<!BLOCKS>(elements.row(row) + col, values, scale);
        if (CODED && BLOCKS && col % BLOCK == 0) scales[scale_place(width, row, col / BLOCK)] = scale;
    }
};

// The tile in shared memory, swizzled so that reading a column meets no bank conflicts.
struct SharedTile {
    alignas(16) Input values[ROWS][COLS];

    Input* at(int row, int col) { return &values[row][col ^ row / 8 % 8 * 8]; }
};

// The block's tile, of `across` in a row. A permutation reads each token once for each of its experts, so its blocks go
// down one narrow band of columns after another, which stays in L2.
Cell own_tile(u32 across) {
    constexpr u32 BAND = 4;
    if (KIND != PERMUTED) return {blockIdx.x / across, blockIdx.x % across};
    const u32 down = gridDim.x / across;
    const u32 first = blockIdx.x / (BAND * down) * BAND;
    const u32 width = lesser(BAND, across - first);
    const u32 index = blockIdx.x - first * down;
    return {index / width, first + index % width};
}

KERNEL(DEFAULT_THREADS, 3) quantize(Matrix<const Input> x, Matrix<const Input> dy, const float* of_rows,
                                    const float* of_columns, const int* row_ids, float constant, int first, int classes,
                                    int rows, int cols, int across, Matrix<Element> plain_elements, Scale* plain_scales,
                                    int plain_width, Matrix<Element> transposed_elements, Scale* transposed_scales,
                                    int transposed_width, const float* expected, u32* seen) {
    __shared__ SharedTile tiles[HALVES];
    const Copy plain = {plain_elements, plain_scales, plain_width};
    const Copy transposed = {transposed_elements, transposed_scales, transposed_width};
    const Cell tile = own_tile(across);
    const int top = tile.row * ROWS;
    const int left = tile.col * COLS;
    const int first_row = threadIdx.x / (COLS / 8);
    const int col = threadIdx.x % (COLS / 8) * 8;
    const auto row_of = [&](int pass) { return first_row + pass * (ROWS / PASSES); };
    const Producer producer(x, dy, of_rows, of_columns, row_ids, constant, first, classes, rows, cols, left + col);
    ProducerInputs fetched[PASSES];
    UNROLL for (int pass = 0; pass < PASSES; pass++) fetched[pass] = producer.fetch_row(top + row_of(pass));
    const u32 scale = !BLOCKS && (PLAIN || TRANSPOSED) ? scale_for(*expected) : 0;
    const u32 seen_before = SEEN ? *static_cast<volatile u32*>(seen) : 0;

    float amax = 0;
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        const int row = top + row_of(pass);
        Vector halves[HALVES];
        producer.produce(halves, fetched[pass], row);
        UNROLL for (int half = 0; half < HALVES; half++) {
            const Floats<8> values = unpacked(halves[half]);
            const bool inside = row < rows && (half + 1 == HALVES || left + col < cols);
            amax = fmaxf(amax, largest(values));
            if (PLAIN) plain.write(row, half * cols + left + col, inside, values, scale);
            if (TRANSPOSED) *reinterpret_cast<Vector*>(tiles[half].at(row_of(pass), col)) = halves[half];
        }
    }
    if (SEEN) {
        // Magnitudes are ordered as their bits are, and a maximum does not depend on the order of its terms.
        const u32 bits = __float_as_uint(reduce<WARP>(amax, Max{}));
        if (lane() == 0 && bits > seen_before) atomicMax(seen, bits);
    }
    if (CODED && !BLOCKS && blockIdx.x == 0 && threadIdx.x == 0) {
        if (PLAIN) *plain.scales = scale_value(scale);
        if (TRANSPOSED) *transposed.scales = scale_value(scale);
    }
    if (!TRANSPOSED) return;

    __syncthreads();
    const int row = threadIdx.x % (ROWS / 8) * 8;
    UNROLL for (int step = 0; step < HALVES * PASSES / 2; step++) {
        const int half = step / (PASSES / 2);
        const int pair = 2 * (threadIdx.x / (ROWS / 8) + step % (PASSES / 2) * (COLS / PASSES));
        Floats<8> columns[2];
        UNROLL for (int i = 0; i < 8; i++) {
            const Floats<2> two = load<2>(tiles[half].at(row + i, pair));
            columns[0][i] = two[0], columns[1][i] = two[1];
        }
        UNROLL for (int n = 0; n < 2; n++)
            transposed.write(half * cols + left + pair + n, top + row, left + pair < cols, columns[n], scale);
    }
}
