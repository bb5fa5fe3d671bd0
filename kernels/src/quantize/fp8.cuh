// The FP8 formats and their scales, as in `element.rs`. It works without FP8 instructions, but needs subnormals.
#pragma once
#include "common.cuh"

using u8 = unsigned char;

constexpr int BLOCK = 32;
constexpr u32 DROPPED_BITS = 23 - FRACTION_BITS, TOP_EXPONENT = (TOP_BITS >> 23) - 127;
constexpr u32 NAN_ELEMENT = FNUZ ? 0x80 : 0x7f, NAN_SCALE = 255, INFINITE_BITS = 0x7f800000;

float with_exponent(u32 field) { return __uint_as_float(field << 23); }

// |x|, with NaN counted as infinity.
float magnitude(float x) { return __uint_as_float(lesser(__float_as_uint(x) & 0x7fffffff, INFINITE_BITS)); }

template <int N> float largest(const Floats<N>& values) {
    u32 bits = 0;
    UNROLL for (int i = 0; i < N; i++) bits = greater(bits, __float_as_uint(values[i]) & 0x7fffffff);
    return magnitude(__uint_as_float(bits));
}

u32 scale_for(float amax) {
    const u32 bits = __float_as_uint(amax);
    return bits >= INFINITE_BITS ? NAN_SCALE : greater<u32>((bits + CARRY) >> 23, TOP_EXPONENT) - TOP_EXPONENT;
}

float scale_value(u32 scale) {
    return scale == NAN_SCALE ? not_a_number() : __uint_as_float(greater(scale << 23, 1u << 22));
}

bool is_lost(float x, u32 scale) { return scale == NAN_SCALE || !(fabsf(x) < infinity()); }

// The element nearest to |x| / scale.
float element_size(float x, u32 scale) {
    const float size = fminf(fabsf(x) * with_exponent(254 - scale), __uint_as_float(TOP_BITS));
    const float large = with_exponent(greater<u32>(__float_as_uint(size) >> 23, 128 - BIAS) + DROPPED_BITS);
    return (size + large) - large;
}

u32 encode(float x, u32 scale) {
    const u32 size = __float_as_uint(element_size(x, scale) * with_exponent(BIAS)) >> DROPPED_BITS;
    const u32 sign = FNUZ && size == 0 ? 0 : __float_as_uint(x) >> 24 & 0x80;
    return is_lost(x, scale) ? NAN_ELEMENT : sign | size;
}

float decode(u32 byte, u32 scale) {
    const float size = __uint_as_float((byte & 0x7f) << DROPPED_BITS) * with_exponent(254 - BIAS) * scale_value(scale);
    return byte == NAN_ELEMENT ? not_a_number() : byte & 0x80 ? -size : size;
}

// The bytes of the four values from `first` on, quantized.
template <int N> u32 encode_four(const Floats<N>& values, int first, u32 scale) {
    u32 word = 0;
#if defined(PACKS_FP8) && !FNUZ
    const float inverse = scale == NAN_SCALE ? not_a_number() : with_exponent(254 - scale);
    // Zero times infinity is NaN, which the instruction does not clip.
    const auto scaled = [&](int i) { return fmaf(values[first + i], 0.0f, values[first + i] * inverse); };
    UNROLL for (int i = 0; i < 4; i += 2) word |= pack_fp8<FRACTION_BITS>(scaled(i), scaled(i + 1)) << i * 8;
#else
    UNROLL for (int i = 0; i < 4; i++) word |= encode(values[first + i], scale) << i * 8;
#endif
    return word;
}

// Quantizes eight adjacent values, and stores their bytes to global memory.
template <bool CLIPS> void store_quantized(u8* to, const Floats<8>& values, u32 scale) {
    st_global(reinterpret_cast<uint2*>(to), uint2{encode_four(values, 0, scale), encode_four(values, 4, scale)});
}

// Simulated FP8: quantizes eight values, and stores them dequantized as bf16. A zero may lose its sign. Unless CLIPS,
// no value may exceed what the scale can represent.
template <bool CLIPS> void store_quantized(bf16* to, Floats<8> values, u32 scale) {
    // Times a number's power of two, this has the ulp of its FP8 value, whichever sign is added to it.
    constexpr float LARGE = 3 << (DROPPED_BITS - 1);
    const float top = __uint_as_float(TOP_BITS);
    const float inverse = with_exponent(254 - scale);
    const float value = scale_value(scale);
    UNROLL for (int i = 0; i < 8; i++) {
        const float scaled = values[i] * inverse;
        const float x = CLIPS ? fmaf(values[i], 0.0f, fminf(fmaxf(scaled, -top), top)) : scaled;
        const float power = fmaxf(__uint_as_float(__float_as_uint(x) & INFINITE_BITS), with_exponent(128 - BIAS));
        values[i] = fmaf(power, -LARGE, fmaf(power, LARGE, x)) * value;
    }
    store(to, values);
}
