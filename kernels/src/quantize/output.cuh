// An op's result, which its kernel stores in bf16, in FP8 under a delayed scale, or in both: `Output` in `output.rs`.
// Contract: each value is rounded to bf16 first, so the bytes and the amax are those that `quantize.cu` would give.
// Why:      writing bf16 for the quantize kernel to read moves 5 bytes per element, and this moves 1.
#pragma once
#include "fp8.cuh"

#define OUTPUT_PARAMETERS(name)                                                                            \
    Matrix<bf16> name##_plain, Matrix<u8> name##_bytes, const float *name##_expected, float *name##_scale, \
        u32 *name##_seen
#define OUTPUT_ARGUMENTS(name) name##_plain, name##_bytes, name##_expected, name##_scale, name##_seen

// The kernel's output with this INDEX. If FP8_OUTPUTS has that bit, either of its two matrices may be null.
template <int INDEX> struct Output {
    static constexpr bool MAY_QUANTIZE = FP8_OUTPUTS >> INDEX & 1;

    Matrix<bf16> plain;
    Matrix<u8> bytes;
    const float* expected;  // The magnitude that the scale is chosen for.
    float* scale;
    u32* seen;  // If not null, it is raised to the result's amax.
    u32 scale_code = quantizes() ? scale_for(*expected) : 0;
    u32 seen_before = quantizes() && seen && threadIdx.x == 0 ? *static_cast<volatile u32*>(seen) : 0;
    u32 amax = 0;  // Magnitudes are ordered as their bits are.

    bool quantizes() const { return MAY_QUANTIZE && bytes.data; }

    // Stores four or eight adjacent values.
    template <int N> void put(int row, int col, const Floats<N>& values) {
        const auto vector = Stored<bf16, N>::from(values);
        if (!MAY_QUANTIZE || plain.data) assign(reinterpret_cast<Stored<bf16, N>*>(plain.row(row) + col), vector);
        if (!quantizes()) return;
        Floats<N> rounded;
        UNROLL for (int i = 0; i < N; i++) {
            rounded[i] = vector[i];
            amax = greater(amax, __float_as_uint(rounded[i]) & 0x7fffffff);
        }
        u8* to = bytes.row(row) + col;
        if constexpr (N == 4) st_global(reinterpret_cast<u32*>(to), encode_four(rounded, 0, scale_code));
        else store_quantized<true>(to, rounded, scale_code);
    }

    // Writes the scale, and raises `seen`. Every block must call it, with all its SPAN threads.
    template <int SPAN> void finish() const {
        if (!quantizes()) return;
        const u32 bits = __float_as_uint(reduce<SPAN>(magnitude(__uint_as_float(amax)), Max{}));
        if (threadIdx.x > 0) return;
        if (seen && bits > seen_before) atomicMax(seen, bits);
        if (blockIdx.x == 0) *scale = scale_value(scale_code);
    }
};
