// The large MMAs of `delta_grads`, for any GPU.
#pragma once
#include "delta_passes.cuh"

// The `StateProducts` of this warp's tiles from `first` on.
StateProducts multiply_states(const Own& own, int first) {
    StateProducts products = {};
    UNROLL for (int v = 0; v < SLICE_TILES; v++) {
        const Tile d_o = own.values.d_o.get(own.block, v);
#if DELTA
        const Tile dv = own.values.dv.get(own.block, v);
#endif
        const Tile u = own.values.u_tile(own.block, v);
        UNROLL for (int n = 0; n < BATCH; n++) if (own.has(first + n)) {
            const Tile state = right_transposed(own.values.state, v, own.tile(first + n));
            const Tile dstate = right_transposed(own.values.dstate, v, own.tile(first + n));
            mma(products.q_reads[n], d_o, state);
#if DELTA
            mma(products.k_reads[n], dv, state);
#endif
            mma(products.k_writes[n], u, dstate);
        }
    }
    return products;
}

#if DELTA
// This warp's block row, up to the diagonal, of dO Uᵀ and for GDN of Q Kᵀ; or with `erasing`, of dV Uᵀ and K Kᵀ.
void multiply_pairs(const Own& own, bool erasing, Accumulator (&grads)[BLOCKS], Accumulator (&products)[BLOCKS]) {
    UNROLL for (int other = 0; other < BLOCKS; other++) grads[other] = products[other] = {};
    for_row(own.block, [&](auto count) {
        UNROLL for (int v = 0; v < SLICE_TILES; v++) {
            const Tile left = (erasing ? own.values.dv : own.values.d_o).get(own.block, v);
            UNROLL for (int other = 0; other < count.VALUE; other++) {
                mma(grads[other], left, right_transposed(own.values.u, v, other));
            }
        }
        UNROLL for (int c = 0; c < (PER_CHANNEL ? 0 : KEY_TILES); c++) {
            const Tile left = (erasing ? own.keys.k : own.keys.q).get(own.block, c);
            UNROLL for (int other = 0; other < count.VALUE; other++) {
                mma(products[other], left, right(own.keys.k, other, c));
            }
        }
    });
}
#endif

// GDN: dq += dP K and dk += dN K + dPᵀ Q + dNᵀ K. Calls `meanwhile`, which must leave both alone.
template <class Work> void add_pair_grads(const Operands& s, const Own& own, Accumulator (&dq)[OWN_TILES],
                                          Accumulator (&dk)[OWN_TILES], Work meanwhile) {
    const auto add = [&](Accumulator(&acc)[OWN_TILES], const Tile& pairs, const KeyRows& rows, int other) {
        UNROLL for (int n = 0; n < OWN_TILES; n++) {
            if (own.has(n)) {
                mma(acc[n], pairs, right_transposed(rows, other, own.tile(n)));
            }
        }
    };
    meanwhile();
    UNROLL for (int other = 0; other < BLOCKS; other++) {
        UNROLL for (int erasing = 0; erasing <= DELTA; erasing++) {
            if (other <= own.block) add(erasing ? dk : dq, s.pairs[erasing](own.block, other).get(), own.keys.k, other);
            if (other >= own.block) {
                add(dk, s.pairs[erasing](other, own.block).get_transposed(), erasing ? own.keys.k : own.keys.q, other);
            }
        }
    }
}
