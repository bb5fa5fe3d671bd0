// What the passes of `delta_grads` share if there is one gate per head: in GDN and Mamba2.
#pragma once
#include "delta_grads.cuh"

// Stores dg from the sums in shared memory, by one warp. Each lane has two tokens. `of_pairs(token)` is what
// the pairs add to a token's `later`.
template <class Pairs> void store_gate_grads(const Shared& s, const Pass& pass, Matrix<float> dg, Pairs of_pairs) {
    float state_share = 0;
    for (int channel = lane(); channel < KEY_DIM; channel += WARP) state_share += s.state_share[channel];
    state_share = reduce<WARP>(state_share, Add{});

    const int even = 2 * (lane() % HALF_CHUNK);
    const int odd = even + 1;
    const auto later_at = [&](int token) { return s.token_total(0, token) + of_pairs(token); };
    const float later_odd = later_at(odd);
    const float later = warp_running_sum<true>(later_at(even) + later_odd);
    const float earlier = warp_running_sum(even == 0 ? 0 : s.token_total(1, even - 2) + s.token_total(1, even - 1));
    const float after = shuffle(later, (lane() + 1) % HALF_CHUNK);
    if (WARP > HALF_CHUNK && lane() >= HALF_CHUNK) return;
    pass.add(dg, even, later + earlier + state_share);
    pass.add(dg, odd, later_odd + (odd < CHUNK - 1 ? after : 0) + earlier + s.token_total(1, even) + state_share);
}

// Adds to dq and dk what comes through the states, and stores its terms in dg.
template <class Wait> void add_state_grads(Shared& s, const Own& own, Accumulator (&dq)[OWN_TILES],
                                           Accumulator (&dk)[OWN_TILES], Wait wait_for_keys) {
    const int first_token = own.block * TILE;
    PerRow later = {};
    PerRow earlier = {};
    UNROLL for (int first = 0; first < OWN_TILES; first += BATCH) {
        const StateProducts products = multiply_states(own, first);
        if (first == 0) wait_for_keys();
        UNROLL for (int n = first; n < first + BATCH; n++) if (own.has(n)) {
            const Accumulator q_reads = times_rows(products.q_reads[n - first], own.keys.scales.q_in + first_token);
            const Accumulator k_reads = times_rows(products.k_reads[n - first], own.keys.scales.k_in + first_token);
            const Accumulator k_writes = times_rows(products.k_writes[n - first], own.keys.scales.k_out + first_token);
            const Accumulator q = widened(own.keys.q.get(own.block, own.tile(n)));
            const Accumulator k = widened(own.keys.k.get(own.block, own.tile(n)));
            for_each([&](int e, int, int) {
                dq[n][e] += q_reads[e];
                dk[n][e] += k_writes[e];
                later[e] += q[e] * q_reads[e];
                earlier[e] += k[e] * k_writes[e];
                if (DELTA) {
                    dk[n][e] -= k_reads[e];
                    later[e] -= k[e] * k_reads[e];
                }
            });
        }
    }
    later.store_sums(s.by_token[0][own.group] + first_token);
    earlier.store_sums(s.by_token[1][own.group] + first_token);
}
