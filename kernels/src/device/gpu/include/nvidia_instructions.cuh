// Wrappers of every PTX instruction that the portable kernels use. Only `hopper_instructions.cuh` has other assembly.
#pragma once

using u32 = unsigned int;
using i64 = long long;

constexpr int WARP = 32;

#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(count) PRAGMA(unroll count)

char* dynamic_shared() {
    extern __shared__ __align__(128) char bytes[];
    return bytes;
}

float shuffle(float value, int from_lane) { return __shfl_sync(~0u, value, from_lane); }
float shuffle_xor(float value, int lane_mask) { return __shfl_xor_sync(~0u, value, lane_mask); }
// Marks a value as warp-uniform: the whole warp must pass the same one. The compiler then knows that branches on it do
// not diverge.
int uniform(int value) { return __float_as_uint(shuffle(__uint_as_float(value), 0)); }

// A clock that all SMs share.
i64 nanoseconds() {
    i64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// These two approximations are good to two units in the last place, and flush subnormals.
float ex2_approx(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
float rcp_approx(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Packs two values as bf16, rounded to nearest even.
u32 pack_bf16(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

#if __CUDA_ARCH__ >= 890
#define PACKS_FP8
// Packs two values as E4M3 or E5M2, rounded to nearest even and clipped.
template <int FRACTION> u32 pack_fp8(float low, float high) {
    unsigned short pair;
    if constexpr (FRACTION == 3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}
#endif

// One store to global memory. Left to itself, the compiler often splits a vector's store into words.
void st_global(uint4* to, uint4 v) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
                 : "memory");
}
void st_global(uint2* to, uint2 v) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(v.x), "r"(v.y) : "memory");
}
// Stores if `predicate` holds. Into a branch the compiler would move the address's arithmetic, and repeat it each time.
void st_global(uint2* to, uint2 v, bool predicate) {
    asm volatile("{ .reg .pred chosen; setp.ne.b32 chosen, %3, 0; @chosen st.global.v2.b32 [%0], {%1, %2}; }"
                 :
                 : "l"(to), "r"(v.x), "r"(v.y), "r"(int(predicate))
                 : "memory");
}
template <class T> void st_global(T* to, const T& value) { *to = value; }

// Prefetches one cache line into L2.
void prefetch_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts copying 16 bytes to shared memory, or zeros if `valid` is false: then `global` is not read.
void cp_async(void* shared, const void* global, bool valid = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(shared)), "l"(global), "r"(valid ? 16 : 0)
                 : "memory");
}

// Waits for this thread's copies. A barrier must follow before other threads read them.
void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads four 8 x 8 matrices of 16-bit values. Lane l names row l % 8 of matrix l / 8, and gets from each matrix
// the elements (l / 4, 2 (l % 4)) and the next, after the transposition if there is one.
template <bool TRANSPOSE> void ldmatrix(u32 (&r)[4], const void* row) {
    if constexpr (TRANSPOSE) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(shared_address(row))
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(shared_address(row))
                     : "memory");
    }
}

// Transposes one such matrix, held in registers.
u32 movmatrix(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// c (16 x 8, f32) += a (16 x 16, bf16) b (16 x 8, bf16).
void mma_m16n8k16(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
                 "{%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
