// Wrappers of the PTX instructions that only Hopper (sm_90a) has: clusters, mbarriers, TMA (the Tensor Memory
// Accelerator) and wgmma (an MMA by a warpgroup of four warps). `hopper_warpgroup.cuh` builds on them.
#pragma once
#include "nvidia_instructions.cuh"

using u64 = unsigned long long;

constexpr int WARPGROUP = 4 * WARP;

// A whole warpgroup gives registers up, or waits to get them, until each of its threads has COUNT.
template <int COUNT> void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Named barriers. Barrier `id`, from 1 to 15, opens once `threads` have reached it, whether they wait there or not.
void bar_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
void bar_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// True in one lane. The whole warp must call it, and the compiler then knows that a branch on it has a single thread.
bool elect_one() {
    int chosen;
    asm volatile("{ .reg .pred chosen; elect.sync _|chosen, ~0; selp.b32 %0, 1, 0, chosen; }" : "=r"(chosen));
    return chosen;
}

// Orders this thread's writes to shared memory before the accesses of TMA and wgmma, which use the async proxy.
void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A warp's largest integer: one `redux.sync`, where floats take five shuffles in a row.
int warp_max(int value) { return __reduce_max_sync(~0u, value); }

// `base` plus a × b bytes, in one instruction. For the same in C++ the compiler takes five.
template <class T> T* mad_wide(u32 a, u32 b, T* base) {
    asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(base) : "r"(a), "r"(b));
    return base;
}

// A streaming load and stores: the caches evict their lines first. A store takes a predicate, since instructions
// cannot be scheduled across a branch.
void ld_global_cs(u32 (&r)[4], const void* global) {
    asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "l"(global));
}
void st_global_cs(void* global, const u32 (&r)[4], bool predicate = true) {
    asm volatile("{ .reg .pred chosen; setp.ne.b32 chosen, %5, 0; @chosen st.global.cs.v4.b32 [%0], {%1, %2, %3, %4}; }"
                 :
                 : "l"(global), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(int(predicate))
                 : "memory");
}
void st_global_cs(void* global, const u32 (&r)[2], bool predicate) {
    asm volatile("{ .reg .pred chosen; setp.ne.b32 chosen, %3, 0; @chosen st.global.cs.v2.b32 [%0], {%1, %2}; }"
                 :
                 : "l"(global), "r"(r[0]), "r"(r[1]), "r"(int(predicate))
                 : "memory");
}

// A flag in global memory that orders the accesses before its store and after its load, across the GPU.
int ld_acquire(const int* global) {
    int value;
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(global) : "memory");
    return value;
}
void st_release(int* global, int value) {
    asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(global), "r"(value) : "memory");
}

// Adds to neighbouring floats in global memory, without waiting. CUDA 12.0 has no such instruction for vectors.
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ == 0
void red_add(float* global, float2 v) { atomicAdd(global, v.x), atomicAdd(global + 1, v.y); }
void red_add(float* global, float4 v) { red_add(global, float2{v.x, v.y}), red_add(global + 2, float2{v.z, v.w}); }
#else
void red_add(float* global, float2 v) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" : : "l"(global), "f"(v.x), "f"(v.y) : "memory");
}
void red_add(float* global, float4 v) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(global), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
                 : "memory");
}
#endif

// The larger value in each half of two pairs of bf16. A NaN loses.
u32 max_bf16x2(u32 a, u32 b) {
    asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// The larger magnitude in each half of two pairs of bf16, or NaN. The results' signs mean nothing.
u32 max_magnitudes_bf16x2(u32 a, u32 b) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// ---- Clusters: blocks that run at the same time, and reach each other's shared memory.

// Declares a kernel, as `KERNEL` does, that runs in clusters of CLUSTER_BLOCKS blocks, each of which fills an SM.
#define CLUSTER_KERNEL(threads) KERNEL(threads, 1) __cluster_dims__(CLUSTER_BLOCKS, 1, 1)

int cluster_ctarank() {
    int block;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(block));
    return block;
}

// The address that `shared` has in the shared memory of the cluster's block of rank `block`.
u32 mapa(int block, const void* shared) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(shared)), "r"(block));
    return address;
}

// Writes `value` to where `shared` is in the cluster's block of rank `block`.
template <class T> void st_cluster(int block, T& shared, const T& value) {
    const u32 address = mapa(block, &shared);
    UNROLL for (int i = 0; i < sizeof(T) / 16; i++) {
        const uint4 v = reinterpret_cast<const uint4*>(&value)[i];
        asm volatile("st.shared::cluster.v4.b32 [%0], {%1, %2, %3, %4};"
                     :
                     : "r"(address + 16 * i), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
                     : "memory");
    }
}

// A barrier of all the cluster's threads. One must come before a block accesses another's shared memory, and one
// before that other block exits.
void cluster_sync() {
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// ---- Mbarriers

// A barrier in shared memory. A phase completes, and the next begins, once all arrivals have come and all expected
// transaction bytes have been written.
struct Mbarrier {
    u64 state;

    // Sets the arrivals per phase. `fence_proxy_async` and a barrier of the block must follow.
    void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    // Arrives if `predicate` holds. A branch in its place would make the compiler treat the warp as divergent.
    void arrive(bool predicate) {
        asm volatile(
            "{ .reg .pred chosen; setp.ne.b32 chosen, %1, 0; @chosen mbarrier.arrive.shared::cta.b64 _, [%0]; }"
            :
            : "r"(shared_address(this)), "r"(int(predicate))
            : "memory");
    }
    // Arrives at this barrier in the cluster's `block`. It orders no other access, so it suits a consumer that is done
    // reading. Data from another block comes as transaction bytes.
    void arrive_cluster(int block, bool predicate) {
        asm volatile(
            "{ .reg .pred chosen; setp.ne.b32 chosen, %1, 0; @chosen mbarrier.arrive.shared::cluster.b64 _, [%0]; }"
            :
            : "r"(mapa(block, this)), "r"(int(predicate))
            : "memory");
    }
    // Arrives at this barrier in the cluster's `block` with release semantics, so that `wait_acquire_cluster` there
    // sees this thread's earlier writes.
    void arrive_release_cluster(int block) {
        asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(mapa(block, this))
                     : "memory");
    }
    // Arrives, and makes the phase wait for `bytes` more of asynchronous writes.
    void arrive_expect_tx(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }
    // Waits until `phase`, the current one or the one before, has completed. Phase -1 is complete from the start.
    void wait(u32 phase) {
        asm volatile("{ .reg .pred ended; again: "
                     "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }"
                     :
                     : "r"(shared_address(this)), "r"(phase % 2)
                     : "memory");
    }
    void wait_acquire_cluster(u32 phase) {
        asm volatile("{ .reg .pred ended; again: "
                     "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 ended, [%0], %1; @!ended bra again; }"
                     :
                     : "r"(shared_address(this)), "r"(phase % 2)
                     : "memory");
    }
};

// ---- TMA. One thread issues a copy, whose bytes count toward `barrier`'s transaction count.

// A `CUtensorMap`: a tensor of four dimensions, and the box that one copy moves. It must stay in the kernel's
// parameters.
struct alignas(64) TensorMap {
    char opaque[128];
};
#define MAP_PARAMETER const __grid_constant__ TensorMap

// Loads the box at (x, y, z, w). Elements outside the tensor arrive as zeros.
void tma_load(void* shared, const TensorMap& map, int x, int y, int z, int w, Mbarrier& barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4, %5}], [%6];"
                 :
                 : "r"(shared_address(shared)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared_address(&barrier))
                 : "memory");
}

// Loads a box into each of the cluster's MEMBERS blocks, where the bytes count toward that block's own barrier.
template <int MEMBERS>
void tma_load_multicast(void* shared, const TensorMap& map, int x, int y, int z, int w, Mbarrier& barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
                 :
                 : "r"(shared_address(shared)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w),
                   "r"(shared_address(&barrier)), "h"(static_cast<unsigned short>((1 << MEMBERS) - 1))
                 : "memory");
}

// Loads contiguous bytes, with no tensor map. Both addresses and the size are multiples of 16.
void cp_async_bulk(void* shared, const void* global, int bytes, Mbarrier& barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :
                 : "r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(&barrier))
                 : "memory");
}

// The inverse of `ldmatrix`.
void stmatrix(void* row, const u32 (&r)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(shared_address(row)), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
}

// ---- wgmma. It runs asynchronously, in committed groups that complete in order.

void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving any access to a register across this point: it does not know when wgmma uses it.
void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
void fence_operand(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
// Tells the compiler that a register's old value is dead, ahead of a wgmma that overwrites it.
void mark_undefined(float& value) { asm volatile("" : "=f"(value)); }

// The wgmma descriptor of an operand at `address` plus a constant `offset`, in panels with the 128-byte swizzle.
u64 smem_descriptor(u32 address, int offset, int panel_bytes) {
    constexpr u64 SWIZZLE_128 = 1;
    constexpr u64 EIGHT_ROWS = 1024;
#ifdef CLUSTER_BLOCKS
    address %= 1 << 18;  // The higher bits number the block in its cluster, and would spill into the next field.
#endif
    return SWIZZLE_128 << 62 | EIGHT_ROWS / 16 << 32 | (address / 16 + (offset / 16 + (panel_bytes / 16 << 16)));
}

// d (64 x 16 TILES, f32) = a (64 x 16, bf16) b, plus d if `accumulate`. Each warp holds 16 rows of d, and of a if
// that is in registers, as `mma.sync` would. In shared memory b is K-major, or with TRANS_B N-major.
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
#define ACC(t)                                                                                               \
    "+f"(d[t][0]), "+f"(d[t][1]), "+f"(d[t][2]), "+f"(d[t][3]), "+f"(d[t][4]), "+f"(d[t][5]), "+f"(d[t][6]), \
        "+f"(d[t][7])
#define WGMMA(TILES, WIDTH, ADD, REST)                                                          \
    "{ .reg .pred add; setp.ne.b32 add, %" #ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #WIDTH \
    "k16.f32.bf16.bf16 {" NAMES_##TILES "}, " REST "; }"
#define DEFINE_WGMMA(TILES, WIDTH, ADD, B, ORDER, A0, A1, A2, A3, ...)                                             \
    template <> struct Wgmma<TILES> {                                                                              \
        template <bool TRANS_B, class Accumulator>                                                                 \
        static void mma_async(Accumulator* d, u64 a, u64 b, bool accumulate) {                                     \
            asm volatile(WGMMA(TILES, WIDTH, ADD, "%" #A0 ", %" #B ", add, 1, 1, 0, %" #ORDER)                     \
                         : __VA_ARGS__                                                                             \
                         : "r"(int(accumulate)), "l"(b), "n"(int(TRANS_B)), "l"(a));                               \
        }                                                                                                          \
        template <bool TRANS_B, class Accumulator>                                                                 \
        static void mma_async(Accumulator* d, const u32 (&a)[4], u64 b, bool accumulate) {                         \
            asm volatile(                                                                                          \
                WGMMA(TILES, WIDTH, ADD, "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", add, 1, 1, %" #ORDER) \
                : __VA_ARGS__                                                                                      \
                : "r"(int(accumulate)), "l"(b), "n"(int(TRANS_B)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));    \
        }                                                                                                          \
    };
DEFINE_WGMMA(1, 16, 8, 9, 10, 11, 12, 13, 14, ACC(0))
DEFINE_WGMMA(2, 32, 16, 17, 18, 19, 20, 21, 22, ACC(0), ACC(1))
DEFINE_WGMMA(3, 48, 24, 25, 26, 27, 28, 29, 30, ACC(0), ACC(1), ACC(2))
DEFINE_WGMMA(4, 64, 32, 33, 34, 35, 36, 37, 38, ACC(0), ACC(1), ACC(2), ACC(3))
DEFINE_WGMMA(5, 80, 40, 41, 42, 43, 44, 45, 46, ACC(0), ACC(1), ACC(2), ACC(3), ACC(4))
DEFINE_WGMMA(6, 96, 48, 49, 50, 51, 52, 53, 54, ACC(0), ACC(1), ACC(2), ACC(3), ACC(4), ACC(5))
DEFINE_WGMMA(7, 112, 56, 57, 58, 59, 60, 61, 62, ACC(0), ACC(1), ACC(2), ACC(3), ACC(4), ACC(5), ACC(6))
DEFINE_WGMMA(8, 128, 64, 65, 66, 67, 68, 69, 70, ACC(0), ACC(1), ACC(2), ACC(3), ACC(4), ACC(5), ACC(6), ACC(7))
