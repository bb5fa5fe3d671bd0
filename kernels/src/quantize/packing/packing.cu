// A weight of `cols` columns as FP8 bytes in its own order. `values` are its elements from `first` on, in f32 or bf16.
// Contract: `first`, `len` and `cols` are multiples of eight. Values are rounded to bf16 first. With WHOLE there is one
//           scale, an f32, and the weight is only decoded.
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

// Quantizes the values to MXFP8. Tiling: eight elements per thread.
KERNEL(DEFAULT_THREADS)
encode_weights(const Value* values, i64 first, i64 len, i64 cols, const Scale* scales, u8* elements) {
    const i64 at = thread_index() * 8;
    if (at >= len) return;
    u32 eight[8];
    load_scales(eight, scales, first + at, cols);
    const Floats<8> own = load_rounded(values + at);
    if constexpr (BY_ROWS) return store_quantized<false>(elements + at, own, eight[0]);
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
