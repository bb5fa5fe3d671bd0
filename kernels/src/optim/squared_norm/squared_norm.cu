// partial[block] = that block's share of the sum of the squares of up to TENSORS tensors.
// Contract: the tensors are dense, with any alignment; an unused place has the length zero.
// Tiling:   all blocks stride over each tensor in turn, LOADS elements per thread at a time.
// Why:      a layer's gradient is read in some 20 microseconds, so a launch for each would leave the memory idle.
#include "common.cuh"

template <class T> struct OfEach {
    T of[TENSORS];
};

KERNEL(DEFAULT_THREADS, 4) sum_of_squares(OfEach<const float*> tensors, OfEach<i64> lens, float* partial) {
    constexpr int TILE = LOADS * DEFAULT_THREADS;
    float sum = 0;
    for (int tensor = 0; tensor < TENSORS; tensor++) {
        const i64 len = lens.of[tensor];
        for (i64 first = i64(blockIdx.x) * TILE + threadIdx.x; first < len; first += i64(gridDim.x) * TILE) {
            const float* x = tensors.of[tensor] + first;
            const int left = lesser<i64>(len - first, TILE);
            float values[LOADS];
            UNROLL for (int i = 0; i < LOADS; i++) values[i] = i * DEFAULT_THREADS < left ? x[i * DEFAULT_THREADS] : 0;
            float of_tile = 0;
            UNROLL for (int i = 0; i < LOADS; i++) of_tile += values[i] * values[i];
            sum += of_tile;
        }
    }
    sum = reduce<DEFAULT_THREADS>(sum, Add{});
    if (threadIdx.x == 0) partial[blockIdx.x] = sum;
}
