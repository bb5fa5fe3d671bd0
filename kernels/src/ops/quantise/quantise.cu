// Quantises x along its rows, and along its columns into a transposed copy, and raises `seen` to its largest magnitude.
// Contract: any result may be null. Rows are whole, aligned vectors; those of the transposed copy are `padded_rows` long.
//           Without BLOCKS, the one scale follows from `expected`.
// Tiling:   a block takes SIDE x SIDE elements. A thread takes eight neighbours along the axis, twice for each copy.
#include "fp8.cuh"

using Element = Either<CODED, u8, bf16>;
using Scale = Either<BLOCKS, u8, float>;

constexpr int PER_LINE = SIDE / 8, LINES = DEFAULT_THREADS / PER_LINE;

float largest(const Floats<8>& values) {
    float amax = 0;
    UNROLL for (int i = 0; i < 8; i++) amax = fmaxf(amax, magnitude(values[i]));
    return amax;
}

// The whole warp must call it.
void write(Matrix<Element> elements, Matrix<Scale> scales, Cell at, bool inside, const Floats<8>& values, u32 scale) {
    if (BLOCKS) scale = scale_for(reduce<BLOCK / 8>(largest(values), Max{}));
    if (!inside) return;
    store_quantised(elements[at.row] + at.col, values, scale);
    if (CODED && BLOCKS && at.col % BLOCK == 0) scales[at.row][at.col / BLOCK] = scale;
    if (CODED && !BLOCKS && at.row == 0 && at.col == 0) scales[0][0] = scale_value(scale);
}

KERNEL(DEFAULT_THREADS) quantise(Matrix<const Float<BYTES>> x, i64 rows, i64 cols, i64 padded_rows, Matrix<Element> plain, Matrix<Scale> plain_scales,
                                 Matrix<Element> transposed, Matrix<Scale> transposed_scales, const float* expected, u32* seen) {
    __shared__ float tile[SIDE][SIDE + 1];
    const u32 across = (cols + SIDE - 1) / SIDE, scale = expected ? scale_for(*expected) : 0;
    const i64 top = i64(blockIdx.x / across) * SIDE, left = i64(blockIdx.x % across) * SIDE;
    const int first_line = threadIdx.x / PER_LINE, along = threadIdx.x % PER_LINE * 8;

    Floats<8> own[SIDE / LINES] = {};
    UNROLL for (int turn = 0; turn < SIDE / LINES; turn++) {
        const i64 row = top + first_line + turn * LINES;
        if (row < rows && left + along < cols) own[turn] = load<8>(x[row] + left + along);
    }
    float amax = 0;
    UNROLL for (int turn = 0; turn < SIDE / LINES; turn++) {
        const int line = first_line + turn * LINES;
        const Cell at = {top + line, left + along};
        if (seen) amax = fmaxf(amax, largest(own[turn]));
        if (plain.data) write(plain, plain_scales, at, at.row < rows && at.col < cols, own[turn], scale);
        if (transposed.data) UNROLL for (int i = 0; i < 8; i++) tile[line][along + i] = own[turn][i];
    }
    if (transposed.data) {
        __syncthreads();
        UNROLL for (int turn = 0; turn < SIDE / LINES; turn++) {
            const int line = first_line + turn * LINES;
            const Cell at = {left + line, top + along};
            Floats<8> values;
            UNROLL for (int i = 0; i < 8; i++) values[i] = tile[along + i][line];
            write(transposed, transposed_scales, at, at.row < cols && at.col < padded_rows, values, scale);
        }
    }
    if (!seen) return;
    // Magnitudes are ordered as their bits are, and a maximum does not depend on the order of its terms.
    const u32 bits = __float_as_uint(reduce<DEFAULT_THREADS>(amax, Max{}));
    if (threadIdx.x == 0 && bits > *seen) atomicMax(seen, bits);
}
