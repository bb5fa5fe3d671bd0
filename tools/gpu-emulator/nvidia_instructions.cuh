// The kernels' `nvidia_instructions.cuh`, on the threads of `builtins.cuh`.
#pragma once

constexpr int WARP = emulator::WARP;

#define KERNEL(...) void
#define UNROLL
#define UNROLL_BY(count)

namespace emulator {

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

char* dynamic_shared() { return dynamic_bytes; }
float shuffle(float value, int from_lane) { return emulator::exchange(value)[from_lane]; }
float shuffle_xor(float value, int lane_mask) { return shuffle(value, threadIdx.x % WARP ^ lane_mask); }
int uniform(int value) { return emulator::exchange(value)[0]; }
i64 nanoseconds() { return clock64(); }
float ex2_approx(float x) { return x < -126 ? 0 : exp2f(x); }
float rcp_approx(float x) { return 1 / x; }

u32 pack_bf16(float low, float high) {
    const auto round = [](u32 bits) {
        return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(__float_as_uint(low)) | round(__float_as_uint(high)) << 16;
}

template <class T> void st_global(T* to, const T& value, bool predicate = true) {
    if (predicate) *to = value;
}

void prefetch_l2(const void*) {}

void cp_async(void* shared, const void* global, bool valid = true) {
    static const char zeros[16] = {};
    emulator::require((uintptr_t(shared) | uintptr_t(global)) % 16 == 0, "a misaligned copy");
    memset(shared, 0xff, 16);
    emulator::threads[threadIdx.x].copies.push_back({shared, valid ? global : zeros});
}

void cp_async_wait_all() {
    for (auto [to, from] : std::exchange(emulator::threads[threadIdx.x].copies, {})) memcpy(to, from, 16);
}

template <bool TRANSPOSE> void ldmatrix(u32 (&r)[4], const void* row) {
    using namespace emulator;
    require(uintptr_t(row) % 16 == 0, "a misaligned matrix row");
    struct Row {
        unsigned short values[8];
    } own;
    memcpy(&own, row, 16);
    const Row* rows = exchange(own);
    for (int m = 0; m < 4; m++) {
        const auto at = [&](int col) -> u32 {
            return TRANSPOSE ? rows[8 * m + col].values[group()] : rows[8 * m + group()].values[col];
        };
        r[m] = at(2 * member()) | at(2 * member() + 1) << 16;
    }
}

u32 movmatrix(u32 pair) {
    using namespace emulator;
    const u32* pairs = exchange(pair);
    const auto at = [&](int row) { return pairs[4 * row + group() / 2] >> group() % 2 * 16 & 0xffff; };
    return at(2 * member()) | at(2 * member() + 1) << 16;
}

void mma_m16n8k16(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
    using namespace emulator;
    struct Operands {
        u32 a[4], b[2];
    };
    const Operands* lanes = exchange(Operands{{a[0], a[1], a[2], a[3]}, {b0, b1}});
    for (int e = 0; e < 4; e++) {
        for (int pair = 0; pair < 8; pair++) {
            const u32 x = lanes[4 * group() + pair % 4].a[e / 2 + pair / 4 * 2];
            const u32 y = lanes[4 * (2 * member() + e % 2) + pair % 4].b[pair / 4];
            c[e] += __uint_as_float(x << 16) * __uint_as_float(y << 16) +
                    __uint_as_float(x & ~0xffff) * __uint_as_float(y & ~0xffff);
        }
    }
}
