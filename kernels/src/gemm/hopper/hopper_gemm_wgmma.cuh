// The GEMM's wgmma of 64 x 128, for its element types and operand layouts.
// Why: a wgmma of 256 columns is 1 % faster, but ptxas takes it only in a kernel of at most 384 threads, which leaves
//      no warps for the epilogue.
#pragma once
#include "hopper_warpgroup.cuh"

// FP8 says which formats A and B have. With 0 both are bf16.
#if FP8 == 0
#define GEMM_TYPES "k16.f32.bf16.bf16"
#elif FP8 == 1
#define GEMM_TYPES "k32.f32.e4m3.e4m3"
#elif FP8 == 2
#define GEMM_TYPES "k32.f32.e5m2.e4m3"
#elif FP8 == 3
#define GEMM_TYPES "k32.f32.e4m3.e5m2"
#else
#define GEMM_TYPES "k32.f32.e5m2.e5m2"
#endif

// Only 16-bit operands can be transposed in shared memory.
#if FP8
#define GEMM_MAJORS ""
#else
#define GEMM_MAJORS ", %67, %68"
#endif

#define GEMM_WGMMA(OPERANDS)                                                                                  \
    "{ .reg .pred add; setp.ne.b32 add, %64, 0; wgmma.mma_async.sync.aligned.m64n128" GEMM_TYPES " {" NAMES_8 \
    "}, " OPERANDS "; }"

constexpr int WGMMA_N = 128;
constexpr int WGMMA_TILES = WGMMA_N / TILE;

// d = a b over 32 bytes of K, plus d if `accumulate`. `a` and `b` are shared-memory descriptors.
void gemm_wgmma(Accumulator* d, u64 a, u64 b, bool accumulate) {
    asm volatile(GEMM_WGMMA("%65, %66, add, 1, 1" GEMM_MAJORS)
                 : ACC(0), ACC(1), ACC(2), ACC(3), ACC(4), ACC(5), ACC(6), ACC(7)
                 : "r"(int(accumulate)), "l"(a), "l"(b), "n"(A_M_MAJOR), "n"(B_N_MAJOR));
}

// The same with an FP8 `a` in registers.
void gemm_wgmma(Accumulator* d, const Tile& a, u64 b, bool accumulate) {
    asm volatile(GEMM_WGMMA("{%65, %66, %67, %68}, %69, add, 1, 1")
                 : ACC(0), ACC(1), ACC(2), ACC(3), ACC(4), ACC(5), ACC(6), ACC(7)
                 : "r"(int(accumulate)), "r"(a.quarters[0]), "r"(a.quarters[1]), "r"(a.quarters[2]), "r"(a.quarters[3]),
                   "l"(b));
}
