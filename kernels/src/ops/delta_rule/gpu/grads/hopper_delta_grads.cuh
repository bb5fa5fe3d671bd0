// The functions of portable_delta_grads.cuh, on wgmma. A group of channels is a warpgroup's.
#pragma once
#include "delta_passes.cuh"

static_assert(OWN_TILES % BATCH == 0 && KEY_TILES % GROUPS == 0 && PANEL % (OWN_TILES * TILE) == 0 &&
              SLICE % PANEL == 0);

// The descriptor of row `row` of packed tiles, from column `col` on, as a B operand with TRANS_B.
template <int ROWS, int COLS> u64 by_rows(const Tiles<ROWS, COLS>& matrix, int row, int col) {
    return unswizzled_descriptor(&matrix.tiles[0][col], row * sizeof(matrix.tiles[0]), sizeof(PackedTile) / 4,
                                 sizeof(PackedTile) / 2);
}

StateProducts multiply_states(const Own& own, int first) {
    StateProducts products;
    Tile u[SLICE_TILES];
    UNROLL for (int v = 0; v < SLICE_TILES; v++) u[v] = own.values.u_tile(own.block, v);
    mark_undefined(products.q_reads);
    mark_undefined(products.k_reads);
    mark_undefined(products.k_writes);
    fence_operand(u);
    wgmma_fence();
    UNROLL for (int v = 0; v < SLICE_TILES; v++) {
        const u64 state = by_rows(own.values.state, v, own.tile(first));
        const u64 dstate = by_rows(own.values.dstate, v, own.tile(first));
        Wgmma<BATCH>::mma_async<true>(products.q_reads, own.values.d_o.descriptor(0, v * TILE), state, v > 0);
#if DELTA
        Wgmma<BATCH>::mma_async<true>(products.k_reads, own.values.dv.descriptor(0, v * TILE), state, v > 0);
#endif
        Wgmma<BATCH>::mma_async<true>(products.k_writes, u[v].quarters, dstate, v > 0);
    }
    wgmma_commit();
    wgmma_wait_for<0>(products.q_reads, products.k_reads, products.k_writes, u);
    return products;
}

#if DELTA
void multiply_pairs(const Own& own, bool erasing, Accumulator (&grads)[BLOCKS], Accumulator (&products)[BLOCKS]) {
    mark_undefined(grads);
    if (!PER_CHANNEL) mark_undefined(products);
    wgmma_fence();
    UNROLL for (int v = 0; v < SLICE_TILES; v++) {
        Wgmma<BLOCKS>::mma_async<true>(grads, (erasing ? own.values.dv : own.values.d_o).descriptor(0, v * TILE),
                                       by_rows(own.values.u, v, 0), v > 0);
    }
    if (!PER_CHANNEL) {
        UNROLL for (int c = 0; c < KEY_TILES; c++) {
            Wgmma<BLOCKS>::mma_async<false>(products, (erasing ? own.keys.k : own.keys.q).descriptor(0, c * TILE),
                                            own.keys.k.descriptor(0, c * TILE), c > 0);
        }
    }
    wgmma_commit();
    wgmma_wait_for<0>(grads);
    if (!PER_CHANNEL) fence_operand(products);
}
#endif

template <class Work> void add_pair_grads(const Operands& s, const Own& own, Accumulator (&dq)[OWN_TILES],
                                          Accumulator (&dk)[OWN_TILES], Work meanwhile) {
    Tile before[1 + DELTA][BLOCKS] = {};
    Tile after[1 + DELTA][BLOCKS] = {};
    UNROLL for (int other = 0; other < BLOCKS; other++) {
        UNROLL for (int erasing = 0; erasing <= DELTA; erasing++) {
            if (other <= own.block) before[erasing][other] = s.pairs[erasing](own.block, other).get();
            if (other >= own.block) after[erasing][other] = s.pairs[erasing](other, own.block).get_transposed();
        }
    }
    const u64 first_q = own.keys.q.descriptor(0, own.tile(0) * TILE);
    const u64 first_k = own.keys.k.descriptor(0, own.tile(0) * TILE);
    fence_operand(dq);
    fence_operand(dk);
    fence_operand(before);
    fence_operand(after);
    wgmma_fence();
    UNROLL for (int other = 0; other < BLOCKS; other++) {
        UNROLL for (int erasing = 0; erasing <= DELTA; erasing++) {
            const u64 down = other * TILE * PANEL * sizeof(bf16) / 16;
            const u64 q = first_q + down;
            const u64 k = first_k + down;
            Wgmma<OWN_TILES>::mma_async<true>(erasing ? dk : dq, before[erasing][other].quarters, k, true);
            Wgmma<OWN_TILES>::mma_async<true>(dk, after[erasing][other].quarters, erasing ? k : q, true);
        }
    }
    wgmma_commit();
    meanwhile();
    wgmma_wait_for<0>(dq, dk, before, after);
}
