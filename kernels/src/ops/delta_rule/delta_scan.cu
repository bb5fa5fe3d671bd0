// U = A (V - (K∘Γ) S)      O = (Q∘Γ) S + P U      S ← γ S + (K∘Λ)ᵀ U.      Keeps U, and the S that enters each chunk.
// Contract: see delta_scan.cuh. S starts from `entering` and ends in `leaving`, which may be the same, or null.
//           With SUMMARY, it goes from [0 | I] to [B | M].
#include "delta_scan.cuh"

KERNEL(THREADS, RESIDENT)
delta_scan(Sizes sizes, Segments segments, Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const bf16> v, const Mixing* mixings,
           const Decayed* decayed, const float* entering, float* leaving, Matrix<bf16> o, Writes* writes, State* states) {
    const Strip strip(sizes);
    Running state(sizes, strip, entering);
    for_each_chunk<false>(sizes, segments, strip, q, k, v, mixings, decayed, [&](const auto& stage, const Chunk& chunk) {
        const auto& mixing = stage.mixing;
        const Scales& scales = mixing.scales;
        const i64 record = chunk.record(sizes, strip.head);

        Sums recalled[BLOCKS] = {}, out[BLOCKS] = {};
        UNROLL for (int c = 0; c < KEY_TILES; c++) {
            const Tile s = rounded(state.tiles[c]);
            if (!SUMMARY) states[record].tiles[strip.tile()][c] = s;
            UNROLL for (int i = 0; i < BLOCKS; i++) {
                if (DELTA) multiply(recalled[i], s, stage.keys.k_in().get(i, c));
                if (!SUMMARY) multiply(out[i], s, stage.keys.q_in().get(i, c));
            }
        }
        state.carry_over(scales);

        Tile r[BLOCKS], u[BLOCKS];
        UNROLL for (int i = 0; i < BLOCKS; i++) {
            const Sums value = widened(strip.has_values() ? stage.values.get_transposed(i, warp()) : Tile{});
            const Sums known = times_columns(recalled[i], scales.k_in + i * TILE);
            r[i] = rounded(generate([&](int e, int, int) { return DELTA ? value[e] - known[e] : value[e]; }));
            Sums written = {};
            UNROLL for (int part = SPLIT; part >= 0; part--) {
                UNROLL for (int j = DELTA ? 0 : i; j <= i; j++) multiply(written, r[j], mixing.a_transposed[part](i, j).get_transposed());
            }
            if constexpr (!SUMMARY) {
                writes[record].tiles[strip.tile()][i] = u[i] = rounded(written);
                out[i] = times_columns(out[i], scales.q_in + i * TILE);
                UNROLL for (int j = 0; j <= i; j++) multiply(out[i], u[j], mixing.p(i, j).get());
                strip.store(o, chunk, i, out[i]);
            }
            const Tile kept = rounded(times_columns(written, scales.k_out + i * TILE));
            UNROLL for (int c = 0; c < KEY_TILES; c++) multiply(state.tiles[c], kept, stage.keys.k_out().get_transposed(i, c));
        }
    });
    if (leaving) state.store(sizes, strip, leaving);
}
