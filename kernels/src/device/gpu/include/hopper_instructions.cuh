// The instructions that only Hopper (sm_90a) has: barriers in memory, the copy engine (TMA), and products by four warps
// at once (wgmma). `hopper_warpgroup.cuh` builds on them.
#pragma once
#include "nvidia_instructions.cuh"

using u64 = unsigned long long;

constexpr int WARPGROUP = 4 * WARP;

// A whole warpgroup gives registers up, or waits to get them, until each of its threads has COUNT.
template <int COUNT> void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// The block's barrier `id`, from 1 to 15, opens once `threads` have reached it, whether they wait there or not.
void bar_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
void bar_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// True in one lane. The whole warp must call it, and the compiler then knows that a branch on it has a single thread.
bool elect_one() {
    int chosen;
    asm volatile("{ .reg .pred chosen; elect.sync _|chosen, ~0; selp.b32 %0, 1, 0, chosen; }" : "=r"(chosen));
    return chosen;
}

// Orders this thread's writes to shared memory before what the copy engine and the tensor cores do there.
void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Each is one instruction, where floats take five shuffles in a row.
int warp_max(int value) { return __reduce_max_sync(~0u, value); }
u32 warp_sum(u32 value) { return __reduce_add_sync(~0u, value); }

// Starts moving a line to the L2 cache.
void prefetch_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// 16 bytes, which the caches then let go first.
void ld_global_cs(u32 (&r)[4], const void* global) {
    asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "l"(global));
}
void st_global_cs(void* global, const u32 (&r)[4]) {
    asm volatile("st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}

// ---- Clusters: blocks that run at the same time, and reach each other's shared memory.

// In place of `KERNEL`, for CLUSTER_BLOCKS blocks that each fill a multiprocessor.
#define CLUSTER_KERNEL(threads) KERNEL(threads, 1) __cluster_dims__(CLUSTER_BLOCKS, 1, 1)

int cluster_ctarank() {
    int block;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(block));
    return block;
}

// The same place in the shared memory of another of them.
u32 mapa(int block, const void* shared) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(shared)), "r"(block));
    return address;
}

// A barrier of all their threads. One must come before a block reaches into another, and one before that other ends.
void cluster_sync() { asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// ---- Barriers

// In shared memory. A phase ends, and the next begins, once all arrivals have come and all expected bytes have landed.
struct Mbarrier {
    u64 state;

    // `fence_proxy_async` and a barrier of the block must follow.
    void init(int arrivals) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory"); }
    // A branch here would make the compiler doubt that the warp runs in step.
    void arrive_if(bool chosen) {
        asm volatile("{ .reg .pred chosen; setp.ne.b32 chosen, %1, 0; @chosen mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                     ::"r"(shared_address(this)), "r"(int(chosen)) : "memory");
    }
    // It orders nothing but the arrival, so it suits a reader that is done. Data from another block comes as expected bytes.
    void arrive_in_if(int block, bool chosen) {
        asm volatile("{ .reg .pred chosen; setp.ne.b32 chosen, %1, 0; @chosen mbarrier.arrive.shared::cluster.b64 _, [%0]; }"
                     ::"r"(mapa(block, this)), "r"(int(chosen)) : "memory");
    }
    void arrive_expect_tx(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }
    // Waits for the end of `phase`, which is the current one or the one before. Phase -1 has ended from the start.
    void await(u32 phase) {
        asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }"
                     ::"r"(shared_address(this)), "r"(phase % 2) : "memory");
    }
};

// ---- The copy engine. One thread starts a copy, whose bytes count toward `landed`.

// The host's description of a tensor of four dimensions, and of a box in it. It must stay in the kernel's parameters.
struct alignas(64) TensorMap { char opaque[128]; };
#define MAP_PARAMETER const __grid_constant__ TensorMap

// What lies outside the tensor arrives as zeros.
void tma_load(void* shared, const TensorMap& map, int x, int y, int z, int w, Mbarrier& landed) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
                 ::"r"(shared_address(shared)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared_address(&landed)) : "memory");
}

// The same into each of a cluster's MEMBERS, where the bytes count toward that block's own barrier.
template <int MEMBERS> void tma_load_multicast(void* shared, const TensorMap& map, int x, int y, int z, int w, Mbarrier& landed) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
                 ::"r"(shared_address(shared)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared_address(&landed)),
                   "h"(static_cast<unsigned short>((1 << MEMBERS) - 1)) : "memory");
}

// Likewise two numbers, into one of them.
void st_async(int block, void* shared, int first, int second, Mbarrier& landed) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];"
                 ::"r"(mapa(block, shared)), "r"(first), "r"(second), "r"(mapa(block, &landed)) : "memory");
}

// Both addresses and the size are multiples of 16.
void cp_async_bulk(void* shared, const void* global, int bytes, Mbarrier& landed) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(&landed)) : "memory");
}

// Starts copying a box out, or with ADD adding it to the tensor. What lies outside the tensor is dropped.
template <bool ADD> void tma_store(const TensorMap& map, int x, int y, int z, int w, const void* shared) {
#define OPERANDS " [%0, {%1, %2, %3, %4}], [%5]; cp.async.bulk.commit_group;" ::"l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared_address(shared)) : "memory"
    if constexpr (ADD) asm volatile("cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group" OPERANDS);
    else asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group" OPERANDS);
#undef OPERANDS
}

// Waits until all but the last PENDING of the boxes that this thread sent have been read.
template <int PENDING> void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

// The inverse of `ldmatrix`.
void stmatrix(void* row, const u32 (&r)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(shared_address(row)), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}

// ---- Products. They run in the background, in batches that finish in order.

void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// The compiler does not know when a product uses a register. It moves no access to a pinned one across this point.
void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
void fence_operand(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
// Tells it that the value is not needed any more.
void forget(float& value) { asm volatile("" : "=f"(value)); }

// An operand in shared memory, at `address` plus a constant `offset`, in panels whose rows are 128 swizzled bytes.
u64 smem_descriptor(u32 address, int offset, int panel_bytes) {
    constexpr u64 SWIZZLE_128 = 1, EIGHT_ROWS = 1024;
#ifdef CLUSTER_BLOCKS
    address %= 1 << 18;  // The higher bits number the block in its cluster, and would spill into the next field.
#endif
    return SWIZZLE_128 << 62 | EIGHT_ROWS / 16 << 32 | (address / 16 + (offset / 16 + (panel_bytes / 16 << 16)));
}

// d (64 x 16 TILES, f32) = a (64 x 16, bf16) b, plus d if `add`. Each warp holds 16 rows of d, and of a if that is in
// registers, as `mma.sync` would. b's rows in memory are its columns, or with BY_ROWS its rows.
template <int TILES> struct Wgmma;

// Assembly has no loops over operands, so each width is spelled out.
#define NAMES_1 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_2 NAMES_1 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_3 NAMES_2 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_4 NAMES_3 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_5 NAMES_4 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_6 NAMES_5 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_7 NAMES_6 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_8 NAMES_7 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define D(t) "+f"(d[t][0]), "+f"(d[t][1]), "+f"(d[t][2]), "+f"(d[t][3]), "+f"(d[t][4]), "+f"(d[t][5]), "+f"(d[t][6]), "+f"(d[t][7])
#define WGMMA(TILES, WIDTH, ADD, REST) \
    "{ .reg .pred add; setp.ne.b32 add, %" #ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #WIDTH "k16.f32.bf16.bf16 {" NAMES_##TILES "}, " REST "; }"
#define PRODUCT(TILES, WIDTH, ADD, B, ORDER, A0, A1, A2, A3, ...)                                                            \
    template <> struct Wgmma<TILES> {                                                                                      \
        template <bool BY_ROWS, class Accumulator> static void start(Accumulator* d, u64 a, u64 b, bool add) {                             \
            asm volatile(WGMMA(TILES, WIDTH, ADD, "%" #A0 ", %" #B ", add, 1, 1, 0, %" #ORDER)                               \
                         : __VA_ARGS__ : "r"(int(add)), "l"(b), "n"(int(BY_ROWS)), "l"(a));                                  \
        }                                                                                                                    \
        template <bool BY_ROWS, class Accumulator> static void start(Accumulator* d, const u32 (&a)[4], u64 b, bool add) {                 \
            asm volatile(WGMMA(TILES, WIDTH, ADD, "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", add, 1, 1, %" #ORDER)  \
                         : __VA_ARGS__ : "r"(int(add)), "l"(b), "n"(int(BY_ROWS)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])); \
        }                                                                                                                    \
    };
PRODUCT(1, 16, 8, 9, 10, 11, 12, 13, 14, D(0))
PRODUCT(2, 32, 16, 17, 18, 19, 20, 21, 22, D(0), D(1))
PRODUCT(3, 48, 24, 25, 26, 27, 28, 29, 30, D(0), D(1), D(2))
PRODUCT(4, 64, 32, 33, 34, 35, 36, 37, 38, D(0), D(1), D(2), D(3))
PRODUCT(5, 80, 40, 41, 42, 43, 44, 45, 46, D(0), D(1), D(2), D(3), D(4))
PRODUCT(6, 96, 48, 49, 50, 51, 52, 53, 54, D(0), D(1), D(2), D(3), D(4), D(5))
PRODUCT(7, 112, 56, 57, 58, 59, 60, 61, 62, D(0), D(1), D(2), D(3), D(4), D(5), D(6))
PRODUCT(8, 128, 64, 65, 66, 67, 68, 69, 70, D(0), D(1), D(2), D(3), D(4), D(5), D(6), D(7))

#define NAMES_16 NAMES_8 \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// The same for 16 tiles. With TURNED, a's rows in memory are its columns.
template <bool TURNED, bool BY_ROWS, class Accumulator> void start_widest_product(Accumulator (&d)[16], u64 a, u64 b, bool add) {
    asm volatile(WGMMA(16, 256, 128, "%129, %130, add, 1, 1, %131, %132")
                 : D(0), D(1), D(2), D(3), D(4), D(5), D(6), D(7), D(8), D(9), D(10), D(11), D(12), D(13), D(14), D(15)
                 : "r"(int(add)), "l"(a), "l"(b), "n"(int(TURNED)), "n"(int(BY_ROWS)));
}
#undef D
