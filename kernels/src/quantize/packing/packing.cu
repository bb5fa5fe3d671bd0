// A weight of `cols` columns as bytes in its own order. `values` are its elements from `first` on.
// Contract: `first`, `len` and `cols` are multiples of eight.
#include "fp8.cuh"

using Scale = Either<WHOLE, float, u8>;

i64 blocks_in(i64 cols) { return (cols + BLOCK - 1) / BLOCK; }

// The scales of the eight elements from `place` on.
void load_scales(u32 (&eight)[8], const Scale* scales, i64 place, i64 cols) {
    const i64 row = place / cols, col = place - row * cols;
    UNROLL for (int i = 0; i < 8; i++) {
        eight[i] = WHOLE ? scale_for(scales[0])
                         : u32(scales[BY_ROWS ? row * blocks_in(cols) + col / BLOCK : row / BLOCK * cols + col + i]);
    }
}

// Tiling: a thread for each of the scales from `from` up to `to`.
KERNEL(DEFAULT_THREADS) measure_blocks(const bf16* values, i64 first, i64 end, i64 cols, u8* scales, i64 from, i64 to) {
    const i64 index = from + thread_index(), per_line = BY_ROWS ? blocks_in(cols) : cols;
    if (index >= to) return;
    const i64 row = index / per_line * (BY_ROWS ? 1 : BLOCK), col = index % per_line * (BY_ROWS ? BLOCK : 1);
    float amax = 0;
    UNROLL_BY(8) for (int i = 0; i < BLOCK; i++) {
        const i64 place = row * cols + col + (BY_ROWS ? i : i * cols);
        if (place >= first && place < end && (!BY_ROWS || col + i < cols))
            amax = fmaxf(amax, magnitude(to_float(values[place - first])));
    }
    scales[index] = scale_for(amax);
}

// Tiling: eight elements per thread.
KERNEL(DEFAULT_THREADS) encode_weights(const bf16* values, i64 first, i64 len, i64 cols, const Scale* scales,
                                       u8* elements) {
    const i64 at = thread_index() * 8;
    if (at >= len) return;
    u32 eight[8], words[2] = {};
    load_scales(eight, scales, first + at, cols);
    const Floats<8> own = load<8>(values + at);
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
