// How an update's kernel writes the copy of the weights that GEMMs read: `WeightCopy` in weight_copy.rs.
#pragma once
#include "fp8_shard.cuh"

using CopyElement = Either<COPY_BYTES == 1, u8, Float<COPY_BYTES>>;

// `copy` is null if there is none. Only a copy in FP8 has the two scales of each strip.
#define COPY_PARAMETERS CopyElement *copy, const u8 *used, u8 *needed

// The scale of the copy's element `at`. A kernel reads it before its first store, so that the load overlaps the others.
u32 scale_in_use(const u8* used, i64 at) { return COPY_BYTES == 1 ? used[at / STRIP] : 0; }

// Rounds `values` into the copy from element `at` on, if this thread is `inside` it. The whole warp must call it.
template <int N, class T> void store_copy(T* copy, u8*, i64 at, bool inside, const Floats<N>& values, u32) {
    if (copy && inside) store(copy + at, values);
}

void store_copy(u8* copy, u8* needed, i64 at, bool inside, const Floats<4>& values, u32 scale) {
    write_strip(copy, needed, at, inside, values, scale);
}
