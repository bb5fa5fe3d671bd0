// The scans' MMAs with the state. A warpgroup's rows are 64 of the state's columns.
// Each calls `meanwhile`, which must leave the accumulators alone.
#pragma once
#include "delta_loads.cuh"

using StateTiles = Accumulator[KEY_TILES];

#if HOPPER

u64 by_channels(const TokenRows<KEY_DIM>& keys, int c) { return keys.descriptor(0, c * TILE); }
u64 by_tokens(const TokenRows<KEY_DIM>& keys, int block) { return keys.descriptor(block * TILE, 0); }
u64 by_channels(const KeyTiles& keys, int c) {
    return unswizzled_descriptor(&keys, 2 * c * keys.ACROSS, keys.ACROSS, keys.DOWN);
}
u64 by_tokens(const KeyTiles& keys, int block) {
    return unswizzled_descriptor(&keys, 2 * block * keys.DOWN, keys.DOWN, keys.ACROSS);
}

#endif

// With SPLIT_OPERANDS, an A operand has a second bf16 part: what rounding lost.
Tile part_of(const Accumulator& acc, int part) { return part == 0 ? rounded(acc) : split(acc).low; }

// a = Sᵀ Aᵀ if FIRST, and b = Sᵀ Bᵀ if SECOND. Calls `keep(c, tile)` with each rounded tile of Sᵀ.
template <bool FIRST, bool SECOND, class Keys, class Keep, class Work>
void read_state(const StateTiles& state, Accumulator (&a)[BLOCKS], const Keys& a_keys, Accumulator (&b)[BLOCKS],
                const Keys& b_keys, Keep keep, Work meanwhile) {
#if HOPPER
    if (FIRST) mark_undefined(a);
    if (SECOND) mark_undefined(b);
    UNROLL for (int part = SPLIT_OPERANDS; part >= 0; part--) {
        Tile tiles[KEY_TILES];
        UNROLL for (int c = 0; c < KEY_TILES; c++) tiles[c] = part_of(state[c], part);
        fence_operand(tiles);
        wgmma_fence();
        UNROLL for (int c = 0; c < KEY_TILES; c++) {
            const bool adds = c > 0 || part < SPLIT_OPERANDS;
            if (FIRST) Wgmma<BLOCKS>::mma_async<false>(a, tiles[c].quarters, by_channels(a_keys, c), adds);
            if (SECOND) Wgmma<BLOCKS>::mma_async<false>(b, tiles[c].quarters, by_channels(b_keys, c), adds);
        }
        wgmma_commit();
        if (part == 0) {
            UNROLL for (int c = 0; c < KEY_TILES; c++) keep(c, tiles[c]);
            meanwhile();
        }
        wgmma_wait_for<0>(tiles);
        if (FIRST) fence_operand(a);
        if (SECOND) fence_operand(b);
    }
#else
    UNROLL for (int i = 0; i < BLOCKS; i++) a[i] = b[i] = {};
    UNROLL for (int c = 0; c < KEY_TILES; c++) {
        UNROLL for (int part = SPLIT_OPERANDS; part >= 0; part--) {
            const Tile tile = part_of(state[c], part);
            if (part == 0) keep(c, tile);
            UNROLL for (int i = 0; i < BLOCKS; i++) {
                if (FIRST) mma(a[i], tile, right(a_keys, i, c));
                if (SECOND) mma(b[i], tile, right(b_keys, i, c));
            }
        }
    }
    meanwhile();
#endif
}

// Sᵀ += a A, and if SECOND b B too.
template <bool SECOND, class Keys, class Work> void add_to_state(StateTiles& state, Tile (&a)[BLOCKS],
                                                                 const Keys& a_keys, Tile (&b)[BLOCKS],
                                                                 const Keys& b_keys, Work meanwhile) {
#if HOPPER
    if (SECOND) fence_operand(b);
    fence_operand(state);
    fence_operand(a);
    wgmma_fence();
    UNROLL for (int i = 0; i < BLOCKS; i++) {
        Wgmma<KEY_TILES>::mma_async<true>(state, a[i].quarters, by_tokens(a_keys, i), true);
        if (SECOND) Wgmma<KEY_TILES>::mma_async<true>(state, b[i].quarters, by_tokens(b_keys, i), true);
    }
    wgmma_commit();
    meanwhile();
    wgmma_wait_for<0>(state, a);
    if (SECOND) fence_operand(b);
#else
    meanwhile();
    UNROLL for (int i = 0; i < BLOCKS; i++) {
        UNROLL for (int c = 0; c < KEY_TILES; c++) {
            mma(state[c], a[i], right_transposed(a_keys, i, c));
            if (SECOND) mma(state[c], b[i], right_transposed(b_keys, i, c));
        }
    }
#endif
}
