// The passes over an `Fp8Shard`, which mod.rs describes. `values` are its weights in f32 or bf16.
// Contract: lengths are whole strips. A matrix's scale is an f32, which is infinite if a value is not finite.
#include "fp8_shard.cuh"

using Value = Float<BYTES>;

// Matrix i has the strips from at[i] up to at[i + 1].
struct Edges {
    u32 at[MATRICES + 1];
};

// Tiling: four elements per thread.
KERNEL(DEFAULT_THREADS) write_strips(const Value* values, i64 len, u8* elements, const u8* used, u8* needed) {
    const i64 at = lesser(thread_index() * 4, len - 4);
    write_strip(elements, needed, at, thread_index() * 4 < len, load<4>(values + at), used[at / STRIP]);
}

// Raises each matrix's scale to what its strips need. A maximum does not depend on the order of its terms.
// Tiling: `parts` blocks stride over each matrix.
KERNEL(DEFAULT_THREADS) measure_strips(const u8* needed, Edges edges, int parts, u32* scales) {
    const int matrix = blockIdx.x / parts;
    const i64 first = i64(edges.at[matrix]) + blockIdx.x % parts * DEFAULT_THREADS + threadIdx.x;
    u32 scale = 0;
    UNROLL_BY(8) for (i64 strip = first; strip < edges.at[matrix + 1]; strip += parts * DEFAULT_THREADS) {
        scale = greater<u32>(scale, needed[strip]);
    }
    scale = reduce<DEFAULT_THREADS>(scale, Max{});
    const u32 bits = scale == NAN_SCALE ? INFINITE_BITS : __float_as_uint(scale_value(scale));
    if (threadIdx.x == 0) atomicMax(scales + matrix * SCALE_PITCH, bits);
}

// Encodes those strips again whose matrix has another scale than the one in use.
// Tiling: each thread checks one strip. The block then works through its strips together, four elements per thread.
KERNEL(DEFAULT_THREADS) rescale_strips(const Value* values, Edges edges, const u32* scales, u8* elements, u8* used) {
    constexpr int UNCHANGED = -1;
    __shared__ int new_scales[DEFAULT_THREADS];
    const i64 strip = edges.at[0] + thread_index();
    int own = UNCHANGED;
    if (strip < edges.at[MATRICES]) {
        int matrix = 0;
        UNROLL for (int i = 1; i < MATRICES; i++) matrix += strip >= edges.at[i];
        // A power of two's exponent field is its E8M0 byte.
        const int scale = scales[matrix * SCALE_PITCH] >> 23;
        if (used[strip] != scale) used[strip] = own = scale;
    }
    new_scales[threadIdx.x] = own;
    if (reduce<DEFAULT_THREADS>(own, Max{}) == UNCHANGED) return;
    const i64 first = (strip - threadIdx.x) * STRIP;
    UNROLL_BY(4) for (int at = threadIdx.x * 4; at < DEFAULT_THREADS * STRIP; at += DEFAULT_THREADS * 4) {
        const int scale = new_scales[at / STRIP];
        if (scale == UNCHANGED) continue;
        const Floats<4> rounded = rounded_to_bf16(load<4>(values + first + at));
        *reinterpret_cast<u32*>(elements + first + at) = encode_four(rounded, 0, scale);
    }
}
