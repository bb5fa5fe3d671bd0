// U = A (V - (K∘Γ) S)      O = (Q∘Γ) S + P U      S ← γ S + (K∘Λ)ᵀ U.      Keeps U, and the S that enters each chunk.
// Contract: see delta_scan.cuh. S starts from `entering` and ends in `leaving`, which may be the same, or null.
//           With SUMMARY, it goes from [0 | I] to [B | M]. Mamba2 keeps no U, and adds `skip` times V to O if that is
//           not null.
#include "delta_scan.cuh"

// A strip's columns of a chunk, as the A operands of its blocks of tokens.
struct Operands {
    Tile parts[1 + SPLIT_OPERANDS][BLOCKS];

    void set(int block, const Accumulator& values) {
        UNROLL for (int part = 0; part <= SPLIT_OPERANDS; part++) parts[part][block] = part_of(values, part);
    }
    void add_product(Accumulator& acc, int block, const Tile& other) const {
        UNROLL for (int part = SPLIT_OPERANDS; part >= 0; part--) mma(acc, parts[part][block], other);
    }
};

KERNEL(THREADS, RESIDENT)
delta_scan(Sizes sizes, Segments segments, ROWS_PARAMETER q, ROWS_PARAMETER k, ROWS_PARAMETER v,
           const Prepared* prepared, const Decayed* decayed, const float* entering, float* leaving, Matrix<bf16> o,
           Writes* writes, State* states, const float* skip) {
    const Strip strip(sizes);
    Running state(sizes, strip, entering);
    const float skip_weight = !DELTA && skip ? skip[strip.head] : 0;
    for_each_chunk<false>(
        sizes, segments, strip, q, k, v, prepared, decayed, [&](const auto& stage, const Chunk& chunk) {
            const auto& mixing = stage.mixing;
            const Scales& scales = mixing.scales;
            const i64 record = chunk.record(sizes, strip.head);
            const auto& keys = stage.keys;

            Accumulator recalled[BLOCKS], out[BLOCKS];
            const auto keep = [&](int c, const Tile& tile) {
                if (KEEPS_STATES) states[record].tiles[strip.tile()][c] = tile;
            };
            read_state<DELTA, QUERIES>(state.tiles, recalled, keys.k_in(), out, keys.q_in(), keep,
                                       [&] { state.carry_over(scales); });

            Operands u, kept;
#if DELTA
            Operands r;
#endif
            UNROLL for (int i = 0; i < BLOCKS; i++) {
                u.parts[0][i] = strip.has_values() ? stage.values.get_transposed(i, warp()) : Tile{};
                Accumulator written = widened(u.parts[0][i]);
#if DELTA
                r.set(i, generate([&](int e, int, int col) {
                          return written[e] - recalled[i][e] * scales.k_in[i * TILE + col];
                      }));
                written = {};
                UNROLL for (int part = SPLIT; part >= 0; part--) {
                    UNROLL for (int j = 0; j <= i; j++) {
                        r.add_product(written, j, right_transposed(mixing.a_transposed[part](i, j)));
                    }
                }
                u.set(i, written);
#endif
                kept.set(i, times_columns(written, scales.k_out + i * TILE));
            }

            auto& remainders = kept.parts[SPLIT_OPERANDS];
            add_to_state<SPLIT_OPERANDS>(state.tiles, kept.parts[0], keys.k_out(), remainders, keys.k_out(), [&] {
                if constexpr (QUERIES) {
                    UNROLL for (int i = 0; i < BLOCKS; i++) {
                        out[i] = times_columns(out[i], scales.q_in + i * TILE);
                        if (DELTA) writes[record].tiles[strip.tile()][i] = u.parts[0][i];
                        else add_multiple(out[i], skip_weight, u.parts[0][i]);
                        UNROLL for (int j = 0; j <= i; j++) u.add_product(out[i], j, right(mixing.p(i, j)));
                        strip.store(o, chunk, i, rounded(out[i]));
                    }
                }
            });
        });
    if (leaving) state.store(sizes, strip, leaving);
}
