// The AMD compiler's built-ins that `amd_instructions.cuh` uses, for tests on an NVIDIA GPU or on tools/gpu-emulator.
// A wave is two warps, which trade through shared memory. Its lanes are not in step, so a missing `__syncwarp` can
// show.
#pragma once

#define BOUNDS(threads, ...) __launch_bounds__(threads)
#define GLOBAL_SPACE

template <class T> struct Four {
    T values[4];
    T operator[](int i) const { return values[i]; }
};

namespace waves {

#ifdef __CUDA_ARCH__
// A block has 16 barriers, and `__syncthreads` takes one. So its 16th wave counts arrivals in global memory.
constexpr int BARRIERS = 15;
constexpr int COUNTERS = 1 << 14;
__device__ u32 arrivals[COUNTERS];

__noinline__ void sync_wave() {
    const u32 wave = threadIdx.x / WARP;
    if (wave < BARRIERS) {
        asm volatile("barrier.sync %0, 64;" ::"r"(wave + 1) : "memory");
        return;
    }
    u32* count = arrivals + blockIdx.x % COUNTERS;
    __threadfence_block();
    const u32 round = atomicAdd(count, 1) / WARP;
    for (int tries = 0; *static_cast<volatile u32*>(count) / WARP == round; tries++) {
        if (tries == 1 << 22) __trap();
    }
    __threadfence_block();
}
#else
void sync_wave() { __syncwarp(); }  // The emulator's warps are then 64 wide.
#endif

// Calls `read` with every lane's `own`.
template <class T, class Read> auto exchange(const T& own, Read read) {
    __shared__ T slots[1024];
    slots[threadIdx.x] = own;
    sync_wave();
    const auto result = read(slots + threadIdx.x / WARP * WARP);
    sync_wave();
    return result;
}

__noinline__ int ds_bpermute(int address, int value) {
    return exchange(value, [&](const int* lanes) { return lanes[u32(address) / 4 % WARP]; });
}

// V_MFMA_F32_16X16X16_BF16, in the layout that AMD's matrix instruction calculator 1.3.2 gives for CDNA3:
// A[i][k] is element k % 4 of lane 16 (k / 4) + i, B[k][j] is that of lane 16 (k / 4) + j, and
// C[i][j] and D[i][j] are element i % 4 of lane 16 (i / 4) + j.
__noinline__ Four<float> mfma(Four<short> a, Four<short> b, Four<float> c, int, int, int) {
    struct alignas(16) Operands {
        Four<short> a, b;
    };
    const auto widened = [](short bits) { return __uint_as_float(u32(bits) << 16); };
    return exchange(Operands{a, b}, [&](const Operands* lanes) {
        const int lane = threadIdx.x % WARP;
        const int j = lane % 16;
        for (int element = 0; element < 4; element++) {
            const int i = lane / 16 * 4 + element;
            for (int k = 0; k < 16; k++) {
                c.values[element] +=
                    widened(lanes[16 * (k / 4) + i].a[k % 4]) * widened(lanes[16 * (k / 4) + j].b[k % 4]);
            }
        }
        return c;
    });
}

float flushed(float x) { return fabsf(x) < 0x1p-126f ? 0 : x; }

}  // namespace waves

#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_wave_barrier waves::sync_wave
#define __builtin_amdgcn_ds_bpermute waves::ds_bpermute
#define __builtin_amdgcn_readfirstlane(value) waves::ds_bpermute(0, value)
#define __builtin_amdgcn_s_memrealtime() (clock64() / 10)
#define __builtin_amdgcn_exp2f(x) waves::flushed(exp2f(x))
#define __builtin_amdgcn_rcpf(x) waves::flushed(1 / (x))
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k waves::mfma
