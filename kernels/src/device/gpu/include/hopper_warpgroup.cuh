// Hopper's way to multiply: the copy engine fills rings of matrices in shared memory, and warpgroups multiply them.
//
// A warpgroup's product has 64 rows. Each warp holds 16 of them as a row of `tile.cuh`'s tiles, so all that works on
// those works here, and a rounded result is the next product's left operand.
#pragma once
#include "hopper_instructions.cuh"
#include "tile.cuh"

constexpr int GROUP_WARPS = WARPGROUP / WARP, GROUP_ROWS = GROUP_WARPS * TILE;
constexpr int PANEL = 64;  // As in `tensor_map.rs`.

// A matrix in shared memory, in panels of 64 columns. The 16-byte piece p of a panel's row r lies at p ^ r % 8.
template <int ROWS, int COLS> struct alignas(1024) Swizzled {
    static constexpr int PANELS = (COLS + PANEL - 1) / PANEL, PANEL_BYTES = ROWS * PANEL * sizeof(bf16);
    bf16 values[PANELS][ROWS][PANEL];

    // Starts copying one head of some tokens, by the map of a `HeadBoxes`. Tokens past the sequence's end are zeros.
    void fetch(const TensorMap& map, int sequence, int token, int head, Mbarrier& landed) {
        UNROLL for (int p = 0; p < PANELS; p++) tma_load(values[p], map, p * PANEL, head, token, sequence, landed);
    }
    // The operand that starts there. Both are multiples of 16.
    u64 from(int row, int col) const {
        return smem_descriptor(shared_address(values[0][row]), col / PANEL * PANEL_BYTES + col % PANEL * sizeof(bf16), PANEL_BYTES);
    }
};

// The barriers of a queue from one thread to some warps. Both sides count its items, and item n lies in slot n % SLOTS.
// Items that only products read are released by one lane of each warp. Where LANES_READ, each lane answers for its own loads.
// Where a cluster's MEMBERS fill each other's slots, each has a ring, and a slot has room once all have released it.
template <int SLOTS, bool LANES_READ, int MEMBERS = 1> struct Pipeline {
    Mbarrier full[SLOTS], empty[SLOTS];

    void init(int warps) {
        UNROLL for (int slot = 0; slot < SLOTS; slot++) full[slot].init(1), empty[slot].init(MEMBERS * warps * (LANES_READ ? WARP : 1));
    }
    void await_room(u32 n) { empty[n % SLOTS].await(n / SLOTS - 1); }
    // The item is ready once this many bytes have landed at the barrier.
    Mbarrier& publish(u32 n, int bytes) {
        full[n % SLOTS].arrive_expect_tx(bytes);
        return full[n % SLOTS];
    }
    // Every warp must await and release every item.
    void await(u32 n) { full[n % SLOTS].await(n / SLOTS); }
    void release(u32 n) {
        if (!LANES_READ) __syncwarp();
        const bool answers = LANES_READ || lane() == 0;
        if constexpr (MEMBERS == 1) empty[n % SLOTS].arrive_if(answers);
        else UNROLL for (int block = 0; block < MEMBERS; block++) empty[n % SLOTS].arrive_in_if(block, answers);
    }
};

// The block's dynamic shared memory, aligned for `Swizzled`. The host has allowed ALLOWED bytes.
template <class Shared, int ALLOWED> Shared& swizzled_memory() {
    static_assert(sizeof(Shared) <= ALLOWED);
    extern __shared__ __align__(1024) char swizzled_bytes[];
    return *reinterpret_cast<Shared*>(swizzled_bytes);
}

// ---- Products. Each call starts one batch, whose operands and sums must be left alone until `finish`.

void fence_operand(Accumulator& sums) { UNROLL for (float& value : sums.values) fence_operand(value); }
void fence_operand(Tile& tile) { UNROLL for (u32& pair : tile.quarters) fence_operand(pair); }
template <class T, int N> void fence_operand(T (&items)[N]) { UNROLL for (T& item : items) fence_operand(item); }

// Waits until only the last PENDING batches are left. `results` are the sums of the others.
template <int PENDING, class... Results> void finish(Results&... results) {
    wgmma_wait<PENDING>();
    (fence_operand(results), ...);
}

// sums = (the 64 rows of `left` that belong to warpgroup `group`) rightᵀ.
// Holding `left` in registers through a loop is not safe: CUDA 13.0's assembler may give them to another product's operand.
template <int LEFT_ROWS, int ROWS, int COLS>
void start_product(Accumulator (&sums)[ROWS / TILE], const Swizzled<LEFT_ROWS, COLS>& left, int group, const Swizzled<ROWS, COLS>& right) {
    UNROLL for (Accumulator& tile : sums) UNROLL for (float& value : tile.values) forget(value);
    wgmma_fence();
    UNROLL for (int c = 0; c < COLS / TILE; c++) {
        Wgmma<ROWS / TILE>::template start<false>(sums, left.from(group * GROUP_ROWS, c * TILE), right.from(0, c * TILE), c > 0);
    }
    wgmma_commit();
}

// sums += left right.
template <int ROWS, int COLS> void start_adding(Accumulator (&sums)[COLS / TILE], Tile (&left)[ROWS / TILE], const Swizzled<ROWS, COLS>& right) {
    constexpr int WIDEST = 8, TILES = COLS / TILE;
    fence_operand(sums), fence_operand(left);
    wgmma_fence();
    UNROLL for (int r = 0; r < ROWS / TILE; r++) {
        Wgmma<lesser(TILES, WIDEST)>::template start<true>(sums, left[r].quarters, right.from(r * TILE, 0), true);
        if constexpr (TILES > WIDEST) {
            Wgmma<TILES - WIDEST>::template start<true>(sums + WIDEST, left[r].quarters, right.from(r * TILE, WIDEST * TILE), true);
        }
    }
    wgmma_commit();
}
