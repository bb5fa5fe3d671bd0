// The layout in which the dK and dV kernel stores dS, the scores' gradient, for `hopper_attention_from_ds.cu`.
//
// A head's dS is the causal triangle of blocks of 64 keys x 64 queries, and a key block's lie in one row. Each block in
// which some query sees some key is written whole, and the others may hold anything. A row has a spare block at each
// end, and there is a spare row, so that a step which crosses the triangle's edge can store without a branch.
#pragma once
#include "attention.cuh"
#include "hopper_warpgroup.cuh"

static_assert(!STORES_DS || (STEP <= WGMMA_M + TILE && BLOCK_TOKENS <= 2 * WGMMA_M), "the spare blocks must suffice");

// dSᵀ in bf16, as the registers of a warpgroup held it: for each tile of queries, each thread's share of its warp's
// keys.
struct DsBlock {
    Stored<bf16, TILE_SHARE> shares[WARPGROUP_WARPS][WARPGROUP];

    Tile get(int query_tile, int key_tile) const {
        const uint4 pairs = reinterpret_cast<const uint4&>(shares[query_tile][key_tile * WARP + lane()]);
        return {{pairs.x, pairs.y, pairs.z, pairs.w}};
    }
};

// The blocks of a launch's query heads, which count through all sequences from `first_head` on.
struct StoredDs {
    DsBlock* blocks;
    int first_head, side;

    StoredDs(DsBlock* blocks, int first_head, const Sizes& sizes)
        : blocks(blocks), first_head(first_head), side((sizes.queries + WGMMA_M - 1) / WGMMA_M) {}

    bool has(int key_block, int query_block) const { return key_block <= query_block && query_block < side; }
    // Row r, from 0 to `side`, has side - r + 2 blocks.
    u32 index(int sequence, int head, u32 key_block, u32 query_block) const {
        const u32 in_head = key_block * (side + 1) - key_block * (key_block - 1) / 2 + 1 + query_block;
        return (sequence * HEADS + head - first_head) * (u32(side + 1) * (side + 4) / 2) + in_head;
    }

    // Stores a warpgroup's tiles, for the keys from `key` on and the queries from `query` on. Streaming stores leave q
    // and dO in the L2 cache.
    void store(int sequence, int head, u32 key, u32 query, const Tile (&tiles)[STEP_TILES]) const {
        const u32 tile = index(sequence, head, key / WGMMA_M, 0) * WARPGROUP_WARPS + query / TILE;
        auto* first = blocks->shares[0] + (tile * WARPGROUP + threadIdx.x % WARPGROUP);
        UNROLL for (int n = 0; n < STEP_TILES; n++) st_global_cs(first + n * WARPGROUP, tiles[n].quarters);
    }
};
