// A pass of `delta_grads` with one gate per head: GDN and Mamba2.
#pragma once
#include "delta_grads.cuh"

// Stores dg from the sums in shared memory, by one warp. Each lane has two tokens.
void store_gate_grads(const Shared& s, const Pass& pass, Matrix<float> dg) {
    float state_share = 0;
    for (int channel = lane(); channel < KEY_DIM; channel += WARP) state_share += s.state_share[channel];
    state_share = reduce<WARP>(state_share, Add{});

    const int even = 2 * (lane() % HALF_CHUNK);
    const int odd = even + 1;
    const auto later_at = [&](int token) {
        float sum = s.token_total(0, token);
        UNROLL for (int erasing = 0; erasing <= DELTA; erasing++) {
            sum += s.by_block[erasing][BLOCKS][token];
            UNROLL for (int block = 0; block < BLOCKS; block++) {
                if (block >= token / TILE) {
                    sum -= s.by_block[erasing][block][token];
                }
            }
        }
        return sum;
    };
    const float later_odd = later_at(odd);
    const float later = warp_running_sum<true>(later_at(even) + later_odd);
    const float earlier = warp_running_sum(even == 0 ? 0 : s.token_total(1, even - 2) + s.token_total(1, even - 1));
    const float after = shuffle(later, (lane() + 1) % HALF_CHUNK);
    if (WARP > HALF_CHUNK && lane() >= HALF_CHUNK) return;
    pass.add(dg, even, later + earlier + state_share);
    pass.add(dg, odd, later_odd + (odd < CHUNK - 1 ? after : 0) + earlier + s.token_total(1, even) + state_share);
}

// Runs one pass. `wait_for_keys` comes before the first use of the keys. `release_values` follows a barrier, after the
// last use of dO, dV, U and the states.
template <class Wait, class Release> void run_pass(Shared& s, const Own& own, const Pass& pass, float scale,
                                                   Accumulator (&dq)[OWN_TILES], Accumulator (&dk)[OWN_TILES],
                                                   Matrix<float> dg, Wait wait_for_keys, Release release_values) {
    const int first_token = own.block * TILE;
    PerRow later = {};
    PerRow earlier = {};
    UNROLL for (int first = 0; first < OWN_TILES; first += BATCH) {
        const StateProducts products = multiply_states(s, own, first);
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
    find_pairs_and_state_share(s, own, scale);
    __syncthreads();
    release_values();
    add_pair_grads(s, own, dq, dk, [&] {
        if (own.warp == 2) store_gate_grads(s, pass, dg);
    });
}
