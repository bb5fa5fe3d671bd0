// The functions of `nvidia_instructions.cuh`, for AMD's gfx942 and gfx950. Their warps, or waves, have 64
// lanes.
#pragma once

using u32 = unsigned int;
using i64 = long long;

constexpr int WARP = 64;

#ifdef __HIP__
// Every function from here on may run on the device, as with NVRTC's `-default-device`.
#pragma clang force_cuda_host_device begin
// HIP's second bound counts waves, on each of a multiprocessor's four SIMDs.
#define BOUNDS(threads, resident, ...) __launch_bounds__(threads, ((threads) * (resident) + 4 * WARP - 1) / (4 * WARP))
#define GLOBAL_SPACE __attribute__((address_space(1)))
template <class T> using Four = T __attribute__((ext_vector_type(4)));
#else
#include "emulated_waves.cuh"  // Only tests have it.
#endif

#define KERNEL(...) extern "C" __global__ void BOUNDS(__VA_ARGS__, 1, )
#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(count) PRAGMA(unroll count)

char* dynamic_shared() {
    extern __shared__ __align__(128) char dynamic_bytes[];
    return dynamic_bytes;
}

// The lanes move in step, so this only keeps the compiler from moving their loads and stores across it.
void wave_barrier() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
#define __syncwarp wave_barrier

float shuffle(float value, int from_lane) {
    return __uint_as_float(__builtin_amdgcn_ds_bpermute(4 * from_lane, __float_as_uint(value)));
}
float shuffle_xor(float value, int lane_mask) { return shuffle(value, threadIdx.x % WARP ^ lane_mask); }
int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

// The constant clock ticks at 100 MHz.
i64 nanoseconds() { return 10 * __builtin_amdgcn_s_memrealtime(); }

// These two approximations are good to one unit in the last place, and flush subnormals.
float ex2_approx(float x) { return __builtin_amdgcn_exp2f(x); }
float rcp_approx(float x) { return __builtin_amdgcn_rcpf(x); }

// Packs two values as bf16, rounded to nearest even. gfx942 has no instruction for it.
u32 pack_bf16(float low, float high) {
    const auto in_top_half = [](float x) {
        return x != x ? 0x7fff0000u : __float_as_uint(x) + 0x7fff + (__float_as_uint(x) >> 16 & 1);
    };
    return in_top_half(low) >> 16 | (in_top_half(high) & 0xffff0000u);
}

template <class T> void st_global(T* to, const T& value) { *to = value; }

// The same pointer, known to lie in global memory. A load that might be from shared memory would wait for all others.
template <class T> const T* in_global(const T* pointer) { return (const T*)(const GLOBAL_SPACE T*)(i64)pointer; }

__device__ uint4 zero_word;

// AMD's stand-in for `cp.async`: the copy is synchronous. With no branch around it, a thread's loads overlap.
void cp_async(void* shared, const void* global, bool valid = true) {
    *static_cast<uint4*>(shared) = *in_global(valid ? static_cast<const uint4*>(global) : &zero_word);
}

void cp_async_wait_all() {}
void prefetch_l2(const void*) {}

// c (16 x 16, f32) += a b (each 16 x 16, bf16), by MFMA. Lane l holds columns 4 (l / 16) to 4 (l / 16) + 3 of a's row l
// % 16, and those rows of b's and c's column l % 16. It ignores which lanes are active, so the whole wave must call it.
void mfma_16x16x16(float* c, const u32 (&a)[2], const u32 (&b)[2]) {
    const auto halves = [](const u32(&pairs)[2]) {
        return Four<short>{short(pairs[0]), short(pairs[0] >> 16), short(pairs[1]), short(pairs[1] >> 16)};
    };
    const Four<float> d =
        __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(halves(a), halves(b), Four<float>{c[0], c[1], c[2], c[3]}, 0, 0, 0);
    UNROLL for (int i = 0; i < 4; i++) c[i] = d[i];
}
