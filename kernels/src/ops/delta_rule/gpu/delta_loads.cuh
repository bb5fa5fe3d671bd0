// How a chunk's operands reach shared memory: on HOPPER by the copy engine, and elsewhere by all threads.
//
// The threads for which `starts_copies` holds tell a `Landing` how many bytes to expect, and start the copies. All threads
// then call `cp_async_wait_all`, meet at a barrier, and await the landing, whose phases count these rounds.
#pragma once
#include "delta.cuh"

#if HOPPER
#include "hopper_warpgroup.cuh"

#define ROWS_PARAMETER MAP_PARAMETER
using RowSource = const TensorMap&;
using Landing = Mbarrier;

template <class Shared> Shared& block_memory() { return swizzled_memory<Shared, SHARED_BYTES>(); }
bool starts_copies(int warp) { return warp == THREADS / WARP - 1 && elect_one(); }
template <class T> void fetch_record(T& shared, const void* global, Landing& landing) { cp_async_bulk(&shared, global, sizeof(T), landing); }

// A chunk of q, k, v or a gradient. `part` counts stretches of COLS columns.
template <int COLS> struct TokenRows : Swizzled<CHUNK, COLS> {
    void fetch(const Chunk& chunk, RowSource source, int part, Landing& landing) {
        Swizzled<CHUNK, COLS>::fetch(source, chunk.sequence, chunk.start, part, landing);
    }
    template <bool TRANSPOSE> Tile load(int row, int col, int lower, int further) const {
        Tile tile;
        const int piece = col % (PANEL / TILE) * 2 + further;
        ldmatrix<TRANSPOSE>(tile.quarters, &this->values[col / (PANEL / TILE)][row * TILE + lower * 8 + lane() % 8][(piece ^ lane() % 8) * 8]);
        return tile;
    }
    Tile get(int row, int col) const { return load<false>(row, col, lane() / 8 % 2, lane() / 16); }
    Tile get_transposed(int row, int col) const { return load<true>(row, col, lane() / 16, lane() / 8 % 2); }
};

// An operand of unswizzled 8 x 8 matrices, which are these many bytes apart along the sum and along the result.
u64 describe_quarters(const void* first, int offset, int along_sum, int along_result) {
    return u64(along_result / 16) << 32 | (shared_address(first) / 16 + (offset / 16 + (along_sum / 16 << 16)));
}

template <int N> void forget(Accumulator (&sums)[N]) { UNROLL for (Accumulator& tile : sums) UNROLL for (float& value : tile.values) forget(value); }

void open_landings(Landing* landings, int count) {
    if (threadIdx.x < count) landings[threadIdx.x].init(1), fence_proxy_async();
    __syncthreads();
}

#else

#define ROWS_PARAMETER Matrix<const bf16>
using RowSource = Matrix<const bf16>;

struct Landing {
    i64 unused;

    void arrive_expect_tx(int) {}
    void await(u32) {}
};

template <class Shared> Shared& block_memory() { return shared_memory<Shared, SHARED_BYTES>(); }
bool starts_copies(int) { return true; }
template <class T> void fetch_record(T& shared, const void* global, Landing&) { copy_object<THREADS>(shared, global); }
#if WIDE_WAVES
template <class T> void fetch_record(InPlace<T>& shared, const void* global, Landing&) { shared.object = static_cast<const T*>(global); }
#endif

template <int COLS> struct TokenRows : ChunkRows<COLS> {
    void fetch(const Chunk& chunk, RowSource source, int part, Landing&) { ChunkRows<COLS>::fetch(chunk, source, part * COLS); }
};

void open_landings(Landing*, int) {}

#endif
