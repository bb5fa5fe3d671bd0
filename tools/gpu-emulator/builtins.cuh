// CUDA's built-ins, in plain C++ for one x86-64 core. With WIDE_WAVES, warps have 64 lanes.
//
// Threads are coroutines. Each warp runs alone until it reaches a barrier, copies land only when they are awaited,
// and fresh shared memory holds NaNs. So a missing barrier or wait gives a wrong result every time.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

using u32 = unsigned int;
using i64 = long long;
using std::isfinite;

#define __global__
#define __device__
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

struct alignas(8) uint2 {
    u32 x, y;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) uint4 {
    u32 x, y, z, w;
};
struct {
    unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

char* dynamic_bytes;

namespace emulator {

#if WIDE_WAVES
constexpr int WARP = 64;
#else
constexpr int WARP = 32;
#endif

void require(bool holds, const char* fault) {
    if (!holds) fprintf(stderr, "emulated GPU: %s (block %u, thread %u)\n", fault, blockIdx.x, threadIdx.x), abort();
}

enum class Stop { Warp, Block, Exit };
struct Copy {
    void* to;
    const void* from;
};
struct Thread {
    void* stack_pointer;
    Stop stop;
    unsigned exchanges;
    std::vector<Copy> copies;
};

constexpr size_t STACK_BYTES = 64 << 10;
alignas(16) char stacks[1024][STACK_BYTES];
Thread threads[1024];
void* scheduler;
void (*body)();

// Saves the callee-saved registers on this stack, and restores those of another.
extern "C" void switch_stacks(void** save, void* load);
asm(".text; switch_stacks: push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi);"
    "mov %rsi, %rsp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret");

void pause(Stop stop) {
    threads[threadIdx.x].stop = stop;
    switch_stacks(&threads[threadIdx.x].stack_pointer, scheduler);
}

// Runs a warp to its next barrier, and returns whether any of its threads is left.
bool run_warp(unsigned first) {
    for (;;) {
        int stops[3] = {};
        for (threadIdx.x = first; threadIdx.x < first + WARP; threadIdx.x++) {
            Thread& thread = threads[threadIdx.x];
            if (thread.stop != Stop::Exit) switch_stacks(&scheduler, thread.stack_pointer);
            stops[int(thread.stop)]++;
        }
        if (stops[int(Stop::Warp)] == 0) return stops[int(Stop::Block)] > 0;
        require(stops[int(Stop::Warp)] == WARP, "only part of a warp reached a warp-wide instruction");
    }
}

void run_block() {
    for (unsigned t = 0; t < blockDim.x; t++) {
        void** top = reinterpret_cast<void**>(stacks[t] + STACK_BYTES - t % 64 * 64);
        top[-2] = reinterpret_cast<void*>(+[] { body(), pause(Stop::Exit); });
        threads[t] = {top - 8, Stop::Block};
    }
    // Odd blocks take their warps in the other order, to show races in both directions.
    for (bool alive = true; std::exchange(alive, false);) {
        for (unsigned t = 0; t < blockDim.x; t += WARP) alive |= run_warp(blockIdx.x % 2 ? blockDim.x - WARP - t : t);
    }
}

template <class... Parameter, size_t... I>
void call(void (*kernel)(Parameter...), void** arguments, std::index_sequence<I...>) {
    kernel(*static_cast<Parameter*>(arguments[I])...);
}

template <class... Parameter>
void launch(void (*kernel)(Parameter...), unsigned blocks, unsigned size, unsigned bytes, void** arguments) {
    static decltype(kernel) current;
    static void** current_arguments;
    current = kernel, current_arguments = arguments, gridDim.x = blocks, blockDim.x = size;
    body = [] { call(current, current_arguments, std::index_sequence_for<Parameter...>{}); };
    require(size % WARP == 0 && size <= 1024, "a block must be whole warps, and at most 1,024 threads");
    dynamic_bytes = static_cast<char*>(aligned_alloc(128, bytes / 128 * 128 + 128));
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) memset(dynamic_bytes, 0xff, bytes), run_block();
    free(dynamic_bytes);
}

}  // namespace emulator

void __syncthreads() { emulator::pause(emulator::Stop::Block); }
void __syncwarp() { emulator::pause(emulator::Stop::Warp); }
// Threads take turns, so a clock that kept real time would make each of them wait for all of it.
i64 clock64() {
    static i64 ticks;
    return ticks += 100000;
}
float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
u32 atomicAdd(u32* to, u32 value) { return (*to += value) - value; }
u32 atomicInc(u32* to, u32 last) {
    const u32 old = *to;
    *to = old < last ? old + 1 : 0;
    return old;
}
void atomicMax(u32* to, u32 value) { *to = *to < value ? value : *to; }
#define __sinf sinf
#define __cosf cosf
float rsqrtf(float x) { return 1 / sqrtf(x); }
