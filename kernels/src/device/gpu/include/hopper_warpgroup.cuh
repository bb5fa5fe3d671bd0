// The parts of a warp-specialized Hopper kernel: a producer thread fills a `Pipeline` of `Swizzled` matrices by TMA,
// and consumer warpgroups multiply them with wgmma.
//
// A wgmma's result has 64 rows. Each warp holds 16 of them as a row of `tile.cuh`'s tiles, so all that works on those
// works here, and a rounded accumulator is the next wgmma's A operand.
#pragma once
#include "hopper_instructions.cuh"
#include "tile.cuh"

constexpr int WARPGROUP_WARPS = WARPGROUP / WARP;
constexpr int WGMMA_M = WARPGROUP_WARPS * TILE;
constexpr int PANEL = 64;  // The bf16 columns in the 128-byte swizzle's span, as in `tensor_map.rs`.

// A matrix in shared memory with the 128-byte swizzle, in panels of 64 columns. The 16-byte piece p of a panel's row r
// lies at p ^ r % 8.
template <int ROWS, int COLS> struct alignas(1024) Swizzled {
    static constexpr int PANELS = (COLS + PANEL - 1) / PANEL;
    static constexpr int PANEL_BYTES = ROWS * PANEL * sizeof(bf16);
    bf16 values[PANELS][ROWS][PANEL];

    // Loads one head of ROWS tokens, through a `head_tensor_map`. Tokens past the sequence's end are zeros.
    void tma_load_head(const TensorMap& map, int sequence, int token, int head, Mbarrier& barrier) {
        UNROLL for (int p = 0; p < PANELS; p++) tma_load(values[p], map, p * PANEL, head, token, sequence, barrier);
    }
    // The wgmma descriptor of the operand that starts at (row, col). Both are multiples of 16.
    u64 descriptor(int row, int col) const {
        return smem_descriptor(shared_address(values[0][row]), col / PANEL * PANEL_BYTES + col % PANEL * sizeof(bf16),
                               PANEL_BYTES);
    }
};

// The full and empty barriers of a ring buffer from one producer thread to some consumer warps. Both sides count its
// items, and item n lies in slot n % SLOTS.
//
// An item that only wgmma reads is released by one lane of each warp. If LANES_READ, every lane releases it, after its
// own loads. If a cluster's MEMBERS blocks multicast into each other's slots, each has a pipeline, and a slot is empty
// once the consumers of all have released it.
template <int SLOTS, bool LANES_READ, int MEMBERS = 1> struct Pipeline {
    Mbarrier full[SLOTS], empty[SLOTS];

    void init(int consumer_warps, int producer_threads = 1) {
        UNROLL for (int slot = 0; slot < SLOTS; slot++) {
            full[slot].init(producer_threads);
            empty[slot].init(MEMBERS * consumer_warps * (LANES_READ ? WARP : 1));
        }
    }
    // Waits until item n's slot is empty.
    void producer_acquire(u32 n) { empty[n % SLOTS].wait(n / SLOTS - 1); }
    // Returns the barrier for item n's loads. The item is ready once they have written `bytes`.
    Mbarrier& producer_expect_tx(u32 n, int bytes) {
        full[n % SLOTS].arrive_expect_tx(bytes);
        return full[n % SLOTS];
    }
    // Marks this producer thread's part of item n as written, if it used ordinary stores and not TMA.
    void producer_commit(u32 n) { full[n % SLOTS].arrive(true); }
    // Waits until item n is ready. Every consumer warp must wait for and release every item.
    void consumer_wait(u32 n) { full[n % SLOTS].wait(n / SLOTS); }
    void consumer_release(u32 n) {
        if (!LANES_READ) __syncwarp();
        const bool arrives = LANES_READ || lane() == 0;
        if constexpr (MEMBERS == 1) {
            empty[n % SLOTS].arrive(arrives);
        } else {
            UNROLL for (int block = 0; block < MEMBERS; block++) empty[n % SLOTS].arrive_cluster(block, arrives);
        }
    }
};

// The block's dynamic shared memory, aligned for `Swizzled`. The launch has asked for ALLOWED bytes.
template <class Shared, int ALLOWED> Shared& swizzled_memory() {
    static_assert(sizeof(Shared) <= ALLOWED);
    extern __shared__ __align__(1024) char swizzled_bytes[];
    return *reinterpret_cast<Shared*>(swizzled_bytes);
}

// ---- wgmma on whole tiles. Each call commits one group, whose operands and accumulators must be left alone until
// `wgmma_wait_for`. The names tell where A and B are: in shared memory (s) or in registers (r).

void fence_operand(Accumulator& acc) { UNROLL for (float& value : acc.values) fence_operand(value); }
void fence_operand(Tile& tile) { UNROLL for (u32& pair : tile.quarters) fence_operand(pair); }
template <class T, int N> void fence_operand(T (&items)[N]) { UNROLL for (T& item : items) fence_operand(item); }

template <int N> void mark_undefined(Accumulator (&acc)[N]) {
    UNROLL for (Accumulator& tile : acc) { UNROLL for (float& value : tile.values) mark_undefined(value); }
}

// Waits until only the last PENDING groups are in flight. `registers` are those that the completed groups use.
template <int PENDING, class... Registers> void wgmma_wait_for(Registers&... registers) {
    wgmma_wait<PENDING>();
    (fence_operand(registers), ...);
}

// acc = (the 64 rows of `a` that belong to `warpgroup`) bᵀ.
// Holding `a` in registers through a loop is not safe: CUDA 13.0's ptxas may give them to another wgmma's operand.
template <int A_ROWS, int ROWS, int COLS> void wgmma_ss(Accumulator (&acc)[ROWS / TILE],
                                                        const Swizzled<A_ROWS, COLS>& a, int warpgroup,
                                                        const Swizzled<ROWS, COLS>& b) {
    mark_undefined(acc);
    wgmma_fence();
    UNROLL for (int c = 0; c < COLS / TILE; c++) {
        Wgmma<ROWS / TILE>::template mma_async<false>(acc, a.descriptor(warpgroup * WGMMA_M, c * TILE),
                                                      b.descriptor(0, c * TILE), c > 0);
    }
    wgmma_commit();
}

// acc += a b.
template <int ROWS, int COLS>
void wgmma_rs(Accumulator (&acc)[COLS / TILE], Tile (&a)[ROWS / TILE], const Swizzled<ROWS, COLS>& b) {
    constexpr int WIDEST = 8;
    constexpr int TILES = COLS / TILE;
    fence_operand(acc), fence_operand(a);
    wgmma_fence();
    UNROLL for (int r = 0; r < ROWS / TILE; r++) {
        Wgmma<lesser(TILES, WIDEST)>::template mma_async<true>(acc, a[r].quarters, b.descriptor(r * TILE, 0), true);
        if constexpr (TILES > WIDEST) {
            Wgmma<TILES - WIDEST>::template mma_async<true>(acc + WIDEST, a[r].quarters,
                                                            b.descriptor(r * TILE, WIDEST * TILE), true);
        }
    }
    wgmma_commit();
}
