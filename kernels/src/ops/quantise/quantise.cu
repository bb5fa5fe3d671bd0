// Quantises a matrix along its rows, and along its columns into a transposed copy, and raises `seen` to its largest magnitude.
// The matrix is x, or with PRODUCER 1 the SwiGLU of x = gate | up, or with 2 the gradient of that x. `cols` is then a half's.
// Contract: any result may be null. Rows are whole, aligned vectors. A copy is padded with zeros to its width, within SIDE.
//           Without BLOCKS, the one scale follows from `expected`.
// Tiling:   a block takes SIDE x SIDE elements of each half. A thread takes eight neighbours along the axis, TURNS times.
#include "fp8.cuh"

using Element = Either<CODED, u8, bf16>;
using Scale = Either<BLOCKS, u8, float>;
using Input = Matrix<const Float<BYTES>>;

constexpr int PER_LINE = SIDE / 8, LINES = DEFAULT_THREADS / PER_LINE, TURNS = SIDE / LINES, HALVES = PRODUCER == 2 ? 2 : 1;

// Rounded to bf16, as `activate.cu` would store them.
void produce(Floats<8> (&halves)[HALVES], Input x, Input dy, Cell at, i64 cols) {
    halves[0] = load<8>(x[at.row] + at.col);
    if (PRODUCER == 0) return;
    const Floats<8> up = load<8>(x[at.row] + cols + at.col), dys = PRODUCER == 2 ? load<8>(dy[at.row] + at.col) : Floats<8>{};
    UNROLL for (int i = 0; i < 8; i++) {
        const Curve curve = silu(halves[0][i]);
        const u32 pair = PRODUCER == 1 ? pack_bf16(curve.value * up[i], 0) : pack_bf16(dys[i] * curve.slope * up[i], dys[i] * curve.value);
        UNROLL for (int half = 0; half < HALVES; half++) halves[half][i] = unpack_bf16(pair, half);
    }
}

float largest(const Floats<8>& values) {
    u32 bits = 0;
    UNROLL for (int i = 0; i < 8; i++) bits = greater(bits, __float_as_uint(values[i]) & 0x7fffffff);
    return magnitude(__uint_as_float(bits));
}

// As in `mod.rs`.
i64 tiled(i64 width, i64 row, i64 block) { return (row / 128 * ((width + 127) / 128) + block / 4) * 512 + row % 32 * 16 + row % 128 / 32 * 4 + block % 4; }

// The whole warp must call it.
void write(Matrix<Element> elements, Scale* scales, i64 height, i64 width, Cell at, const Floats<8>& values, u32 scale) {
    if (BLOCKS) scale = scale_for(reduce<BLOCK / 8>(largest(values), Max{}));
    if (at.row >= height || at.col >= width) return;
    store_quantised(elements[at.row] + at.col, values, scale);
    if (CODED && BLOCKS && at.col % BLOCK == 0) scales[tiled(width, at.row, at.col / BLOCK)] = scale;
    if (CODED && !BLOCKS && at.row == 0 && at.col == 0) *scales = scale_value(scale);
}

KERNEL(DEFAULT_THREADS) quantise(Input x, Input dy, i64 rows, i64 cols, Matrix<Element> plain, Scale* plain_scales, i64 plain_width,
                                 Matrix<Element> transposed, Scale* transposed_scales, i64 transposed_width, const float* expected, u32* seen) {
    __shared__ float tile[HALVES][SIDE][SIDE + 1];
    const u32 across = (cols + SIDE - 1) / SIDE, scale = expected ? scale_for(*expected) : 0;
    const i64 top = i64(blockIdx.x / across) * SIDE, left = i64(blockIdx.x % across) * SIDE;
    const int first_line = threadIdx.x / PER_LINE, along = threadIdx.x % PER_LINE * 8;

    Floats<8> own[TURNS][HALVES] = {};
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        const Cell at = {top + first_line + turn * LINES, left + along};
        if (at.row < rows && at.col < cols) produce(own[turn], x, dy, at, cols);
    }
    float amax = 0;
    UNROLL for (int step = 0; step < HALVES * TURNS; step++) {
        const int half = step / TURNS, line = first_line + step % TURNS * LINES;
        const Floats<8>& values = own[step % TURNS][half];
        const i64 end = half + 1 < HALVES ? cols : plain_width;
        if (seen) amax = fmaxf(amax, largest(values));
        if (plain.data) write(plain, plain_scales, rows, end, {top + line, half * cols + left + along}, values, scale);
        if (transposed.data) UNROLL for (int i = 0; i < 8; i++) tile[half][line][along + i] = values[i];
    }
    if (transposed.data) {
        __syncthreads();
        UNROLL for (int step = 0; step < HALVES * TURNS; step++) {
            const int half = step / TURNS, line = first_line + step % TURNS * LINES;
            Floats<8> values;
            UNROLL for (int i = 0; i < 8; i++) values[i] = tile[half][along + i][line];
            write(transposed, transposed_scales, (half + 1) * cols, transposed_width, {half * cols + left + line, top + along}, values, scale);
        }
    }
    if (!seen) return;
    // Magnitudes are ordered as their bits are, and a maximum does not depend on the order of its terms.
    const u32 bits = __float_as_uint(reduce<DEFAULT_THREADS>(amax, Max{}));
    if (threadIdx.x == 0 && bits > *seen) atomicMax(seen, bits);
}
