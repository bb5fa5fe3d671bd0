// How a chunk's operands reach shared memory: on HOPPER by TMA, and elsewhere by all threads.
//
// The threads for which `starts_copies` holds tell a `LoadBarrier` how many bytes to expect, and start the copies. All
// threads then call `cp_async_wait_all` and `__syncthreads`, and wait at the `LoadBarrier`, whose phases count these
// rounds.
#pragma once
#include "delta.cuh"

#if HOPPER
#include "hopper_warpgroup.cuh"

#define ROWS_PARAMETER MAP_PARAMETER
using RowSource = const TensorMap&;
using LoadBarrier = Mbarrier;

template <class Shared> Shared& block_memory() { return swizzled_memory<Shared, SHARED_BYTES>(); }
bool starts_copies(int warp) { return warp == THREADS / WARP - 1 && elect_one(); }
template <class T> void fetch_record(T& shared, const void* global, LoadBarrier& barrier) {
    cp_async_bulk(&shared, global, sizeof(T), barrier);
}

// A chunk of q, k, v or a gradient. `part` counts slices of COLS columns.
template <int COLS> struct TokenRows : Swizzled<CHUNK, COLS> {
    void fetch(const Chunk& chunk, RowSource source, int part, LoadBarrier& barrier) {
        Swizzled<CHUNK, COLS>::tma_load_head(source, chunk.sequence, chunk.start, part, barrier);
    }
    template <bool TRANSPOSE> Tile load(int row, int col, int lower, int further) const {
        Tile tile;
        const int piece = col % (PANEL / TILE) * 2 + further;
        ldmatrix<TRANSPOSE>(
            tile.quarters,
            &this->values[col / (PANEL / TILE)][row * TILE + lower * 8 + lane() % 8][(piece ^ lane() % 8) * 8]);
        return tile;
    }
    Tile get(int row, int col) const { return load<false>(row, col, lane() / 8 % 2, lane() / 16); }
    Tile get_transposed(int row, int col) const { return load<true>(row, col, lane() / 16, lane() / 8 % 2); }
};

// The wgmma descriptor of unswizzled 8 x 8 core matrices, which are these many bytes apart along K and along M or N.
u64 unswizzled_descriptor(const void* first, int offset, int k_stride, int mn_stride) {
    return u64(mn_stride / 16) << 32 | (shared_address(first) / 16 + (offset / 16 + (k_stride / 16 << 16)));
}

void init_load_barriers(LoadBarrier* load_barriers, int count) {
    if (threadIdx.x < count) {
        load_barriers[threadIdx.x].init(1);
        fence_proxy_async();
    }
    __syncthreads();
}

#else

#define ROWS_PARAMETER Matrix<const bf16>
using RowSource = Matrix<const bf16>;

struct LoadBarrier {
    i64 unused;

    void arrive_expect_tx(int) {}
    void wait(u32) {}
};

template <class Shared> Shared& block_memory() { return shared_memory<Shared, SHARED_BYTES>(); }
bool starts_copies(int) { return true; }
template <class T> void fetch_record(T& shared, const void* global, LoadBarrier&) {
    copy_object<THREADS>(shared, global);
}
#if WIDE_WAVES
template <class T> void fetch_record(InPlace<T>& shared, const void* global, LoadBarrier&) {
    shared.object = static_cast<const T*>(global);
}
#endif

template <int COLS> struct TokenRows : ChunkRows<COLS> {
    void fetch(const Chunk& chunk, RowSource source, int part, LoadBarrier&) {
        ChunkRows<COLS>::fetch(chunk, source, part * COLS);
    }
};

void init_load_barriers(LoadBarrier*, int) {}

#endif
