// The kernels' `instructions.cuh` and CUDA's built-ins, in plain C++ for one x86-64 core.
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

constexpr int WARP = 32;

#define KERNEL(...) void
#define UNROLL
#define UNROLL_BY(count)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

void require(bool holds, const char* fault) {
    if (!holds) fprintf(stderr, "emulated GPU: %s (block %u, thread %u)\n", fault, blockIdx.x, threadIdx.x), abort();
}

enum class Stop { Warp, Block, Exit };
struct Copy { void* to; const void* from; };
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
char* shared;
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

template <class... Parameter, size_t... I> void call(void (*kernel)(Parameter...), void** arguments, std::index_sequence<I...>) {
    kernel(*static_cast<Parameter*>(arguments[I])...);
}

template <class... Parameter> void launch(void (*kernel)(Parameter...), unsigned blocks, unsigned size, unsigned bytes, void** arguments) {
    static decltype(kernel) current;
    static void** current_arguments;
    current = kernel, current_arguments = arguments, gridDim.x = blocks, blockDim.x = size;
    body = [] { call(current, current_arguments, std::index_sequence_for<Parameter...>{}); };
    shared = static_cast<char*>(aligned_alloc(128, bytes / 128 * 128 + 128));
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) memset(shared, 0xff, bytes), run_block();
    free(shared);
}

// Every lane's `value`.
template <class T> const T* exchange(const T& value) {
    static T slots[2][1024];
    T* slot = slots[threads[threadIdx.x].exchanges++ % 2];
    slot[threadIdx.x] = value;
    pause(Stop::Warp);
    return slot + threadIdx.x / WARP * WARP;
}

unsigned group() { return threadIdx.x % WARP / 4; }
unsigned member() { return threadIdx.x % 4; }

}  // namespace emulator

void __syncthreads() { emulator::pause(emulator::Stop::Block); }
void __syncwarp() { emulator::pause(emulator::Stop::Warp); }
float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
void atomicMax(u32* to, u32 value) { *to = *to < value ? value : *to; }
float rsqrtf(float x) { return 1 / sqrtf(x); }

char* dynamic_shared() { return emulator::shared; }
float shuffle(float value, int from_lane) { return emulator::exchange(value)[from_lane]; }
float shuffle_xor(float value, int lane_mask) { return shuffle(value, threadIdx.x % WARP ^ lane_mask); }
float power_of_two(float x) { return x < -126 ? 0 : exp2f(x); }
float reciprocal(float x) { return 1 / x; }

u32 pack_bf16(float low, float high) {
    const auto round = [](u32 bits) { return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16; };
    return round(__float_as_uint(low)) | round(__float_as_uint(high)) << 16;
}

template <class T> void store_word(T* to, const T& value) { *to = value; }

void copy_async(void* shared, const void* global, bool valid = true) {
    static const char zeros[16] = {};
    emulator::require((uintptr_t(shared) | uintptr_t(global)) % 16 == 0, "a misaligned copy");
    memset(shared, 0xff, 16);
    emulator::threads[threadIdx.x].copies.push_back({shared, valid ? global : zeros});
}

void await_copies() {
    for (auto [to, from] : std::exchange(emulator::threads[threadIdx.x].copies, {})) memcpy(to, from, 16);
}

template <bool TRANSPOSE> void load_matrices(u32 (&r)[4], const void* row) {
    using namespace emulator;
    require(uintptr_t(row) % 16 == 0, "a misaligned matrix row");
    struct Row { unsigned short values[8]; } own;
    memcpy(&own, row, 16);
    const Row* rows = exchange(own);
    for (int m = 0; m < 4; m++) {
        const auto at = [&](int col) -> u32 { return TRANSPOSE ? rows[8 * m + col].values[group()] : rows[8 * m + group()].values[col]; };
        r[m] = at(2 * member()) | at(2 * member() + 1) << 16;
    }
}

u32 transpose_matrix(u32 pair) {
    using namespace emulator;
    const u32* pairs = exchange(pair);
    const auto at = [&](int row) { return pairs[4 * row + group() / 2] >> group() % 2 * 16 & 0xffff; };
    return at(2 * member()) | at(2 * member() + 1) << 16;
}

void multiply_16x8x16(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
    using namespace emulator;
    struct Operands { u32 a[4], b[2]; };
    const Operands* lanes = exchange(Operands{{a[0], a[1], a[2], a[3]}, {b0, b1}});
    for (int e = 0; e < 4; e++) {
        for (int pair = 0; pair < 8; pair++) {
            const u32 x = lanes[4 * group() + pair % 4].a[e / 2 + pair / 4 * 2];
            const u32 y = lanes[4 * (2 * member() + e % 2) + pair % 4].b[pair / 4];
            c[e] += __uint_as_float(x << 16) * __uint_as_float(y << 16) + __uint_as_float(x & ~0xffff) * __uint_as_float(y & ~0xffff);
        }
    }
}
