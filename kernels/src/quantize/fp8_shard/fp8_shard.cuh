// Writing weights into an `Fp8Shard`, which mod.rs describes.
#pragma once
#include "fp8.cuh"

constexpr int STRIP = 128;

// The four values, each rounded to bf16.
Floats<4> rounded_to_bf16(const Floats<4>& values) {
    const auto rounded = Stored<bf16, 4>::from(values);
    return {{rounded[0], rounded[1], rounded[2], rounded[3]}};
}

// Encodes four weights from element `at` on under `scale`, and notes the scale that their strip needs. Consecutive
// threads have a strip, and store only if they are `inside` the shard. The whole warp must call it.
void write_strip(u8* elements, u8* needed, i64 at, bool inside, const Floats<4>& values, u32 scale) {
    const Floats<4> rounded = rounded_to_bf16(values);
    const float amax = reduce<STRIP / 4>(largest(rounded), Max{});
    if (!inside) return;
    *reinterpret_cast<u32*>(elements + at) = encode_four(rounded, 0, scale);
    if (at % STRIP == 0) needed[at / STRIP] = scale_for(amax);
}
