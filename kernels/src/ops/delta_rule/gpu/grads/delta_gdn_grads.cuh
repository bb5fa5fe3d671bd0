// A pass of `delta_grads` for GDN.
#pragma once
#include "delta_head_grads.cuh"

// What a work tile's passes hand on, besides dq and dk.
struct Carried {};

// Runs one pass. `wait_for_keys` comes before the first use of the keys. `release_values` follows a barrier, after the
// last use of dO, dV, U and the states.
template <class Wait, class Release> void run_pass(Shared& s, const Own& own, const Pass& pass, float scale,
                                                   Accumulator (&dq)[OWN_TILES], Accumulator (&dk)[OWN_TILES], Carried&,
                                                   const GateGrads& out, Wait wait_for_keys, Release release_values) {
    add_state_grads(s, own, dq, dk, wait_for_keys);
    find_pairs_and_state_share(s, own, scale);
    __syncthreads();
    release_values();
    store_beta_grads(s, own, pass, out.dbeta);
    add_pair_grads(s, own, dq, dk, [&] {
        if (own.warp != 2) return;
        store_gate_grads(s, pass, out.dg, [&](int token) {
            float sum = 0;
            UNROLL for (int erasing = 0; erasing < 2; erasing++) {
                sum += s.by_block[erasing][BLOCKS][token] - s.column_total(erasing, token);
            }
            return sum;
        });
    });
}
