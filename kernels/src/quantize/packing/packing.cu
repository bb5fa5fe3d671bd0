// A weight of `cols` columns as FP8 bytes in its own order. `values` are its elements from `first` on, in f32 or bf16.
// Contract: `first`, `len` and `cols` are multiples of eight. Values are rounded to bf16 first. With WHOLE there is one
//           scale, an f32 that is infinite if a value is not finite.
#include "fp8.cuh"

using Scale = Either<WHOLE, float, u8>;
using Value = Float<BYTES>;

i64 blocks_in(i64 cols) { return (cols + BLOCK - 1) / BLOCK; }

Floats<8> load_rounded(const Value* from) {
    const auto rounded = Stored<bf16, 8>::from(load<8>(from));
    Floats<8> values;
    UNROLL for (int i = 0; i < 8; i++) values[i] = rounded[i];
    return values;
}

// The E8M0 scales of the eight elements from `place` on.
void load_scales(u32 (&eight)[8], const Scale* scales, i64 place, i64 cols) {
    const i64 row = place / cols;
    const i64 col = place - row * cols;
    UNROLL for (int i = 0; i < 8; i++) {
        if constexpr (WHOLE) eight[i] = __float_as_uint(scales[0]) << 1 >> 24;
        else eight[i] = scales[BY_ROWS ? row * blocks_in(cols) + col / BLOCK : row / BLOCK * cols + col + i];
    }
}

// Raises the one scale to what these values need. A maximum does not depend on the order of its terms.
// Tiling: a block takes VECTORS vectors for each thread.
KERNEL(DEFAULT_THREADS) measure_whole(const Value* values, i64 len, u32* scale) {
    float amax = 0;
    UNROLL for (int n = 0; n < VECTORS; n++) {
        const i64 at = ((i64(blockIdx.x) * VECTORS + n) * DEFAULT_THREADS + threadIdx.x) * 8;
        const Floats<8> own = load_rounded(values + lesser(at, len - 8));
        UNROLL for (int i = 0; i < 8; i++) amax = fmaxf(amax, magnitude(own[i]));
    }
    const u32 code = scale_for(reduce<DEFAULT_THREADS>(amax, Max{}));
    const u32 bits = code == NAN_SCALE ? INFINITE_BITS : __float_as_uint(scale_value(code));
    if (threadIdx.x == 0 && bits > *static_cast<volatile u32*>(scale)) atomicMax(scale, bits);
}

// Sets the MXFP8 scales that these values need. Tiling: a thread for each of the scales from `from` up to `to`.
KERNEL(DEFAULT_THREADS) measure_blocks(const Value* values, i64 first, i64 end, i64 cols, u8* scales, i64 from,
                                       i64 to) {
    const i64 index = from + thread_index();
    if (index >= to) return;
    const i64 per_line = BY_ROWS ? blocks_in(cols) : cols;
    const i64 row = index / per_line * (BY_ROWS ? 1 : BLOCK);
    const i64 col = index % per_line * (BY_ROWS ? BLOCK : 1);
    float amax = 0;
    UNROLL_BY(8) for (int i = 0; i < BLOCK; i++) {
        const i64 place = row * cols + col + (BY_ROWS ? i : i * cols);
        if (place >= first && place < end && (!BY_ROWS || col + i < cols)) {
            amax = fmaxf(amax, magnitude(to_float(to_bf16(to_float(values[place - first])))));
        }
    }
    scales[index] = scale_for(amax);
}

// Quantizes the values to FP8 bytes. Tiling: eight elements per thread.
KERNEL(DEFAULT_THREADS)
encode_weights(const Value* values, i64 first, i64 len, i64 cols, const Scale* scales, u8* elements) {
    const i64 at = thread_index() * 8;
    if (at >= len) return;
    u32 eight[8];
    load_scales(eight, scales, first + at, cols);
    const Floats<8> own = load_rounded(values + at);
    if constexpr (WHOLE || BY_ROWS) return store_quantized<false>(elements + at, own, eight[0]);
    u32 words[2] = {};
    UNROLL for (int i = 0; i < 8; i++) words[i / 4] |= encode(own[i], eight[i]) << i % 4 * 8;
    st_global(reinterpret_cast<uint2*>(elements + at), uint2{words[0], words[1]});
}

KERNEL(DEFAULT_THREADS) decode_weights(const u8* elements, i64 len, i64 cols, const Scale* scales, bf16* values) {
    const i64 at = thread_index() * 8;
    if (at >= len) return;
    u32 eight[8];
    load_scales(eight, scales, at, cols);
    const uint2 words = *reinterpret_cast<const uint2*>(elements + at);
    Floats<8> own;
    UNROLL for (int i = 0; i < 8; i++) own[i] = decode((i < 4 ? words.x : words.y) >> i % 4 * 8 & 0xff, eight[i]);
    store(values + at, own);
}

// Both sides are multiples of 16.
// Tiling: a thread transposes 16 x 16 bytes in its registers, and 64 neighbouring threads take 128 x 128.
KERNEL(DEFAULT_THREADS) transpose_bytes(Matrix<const u8> from, Matrix<u8> to, int rows, int cols) {
    const i64 square = thread_index() / 64;
    const int across = (cols + 127) / 128;
    const i64 row = square / across * 128 + threadIdx.x / 8 % 8 * 16;
    const int col = square % across * 128 + threadIdx.x % 8 * 16;
    if (row >= rows || col >= cols) return;
    u32 words[16][4];
    UNROLL for (int i = 0; i < 16; i++) {
        const uint4 line = *reinterpret_cast<const uint4*>(from[row + i] + col);
        words[i][0] = line.x, words[i][1] = line.y, words[i][2] = line.z, words[i][3] = line.w;
    }
    UNROLL for (int j = 0; j < 16; j++) {
        u32 line[4] = {};
        UNROLL for (int i = 0; i < 16; i++) line[i / 4] |= (words[i][j / 4] >> j % 4 * 8 & 0xff) << i % 4 * 8;
        st_global(reinterpret_cast<uint4*>(to[col + j] + row), uint4{line[0], line[1], line[2], line[3]});
    }
}
