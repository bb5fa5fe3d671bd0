// dU = Pᵀ dO + (K∘Λ) dS      dV = Aᵀ dU      dS ← γ dS + (Q∘Γ)ᵀ dO - (K∘Γ)ᵀ dV.      Keeps the dS that leaves each
// chunk.
// Contract: see delta_scan.cuh. dS starts from `given`, which may be null. With SUMMARY it starts from zero, `given`
//           holds the forward's [B | M], and [Z | Mᵀ] goes to `summaries`. Mamba2's dV is dU, plus `skip` times
//           dO if that is not null.
#include "delta_scan.cuh"

void transpose_kept(const Sizes& sizes, const Strip& strip, const float* forward, float* backward) {
    const Matrix<const float> from = strip.in(forward, sizes, SUMMARY_TILES, VALUE_TILES);
    const Matrix<float> to = strip.in(backward, sizes, SUMMARY_TILES, VALUE_TILES);
    for (int row = strip.tile() * TILE; row < KEY_DIM; row += VALUE_DIM) {
        UNROLL_BY(4) for (int col = 0; col < KEY_DIM; col += TILE) {
            store_rows(to.from(row, col), generate([&](int, int i, int j) { return from[col + j][row + i]; }), TILE);
        }
    }
}

KERNEL(THREADS, RESIDENT)
delta_scan_backward(Sizes sizes, Segments segments, ROWS_PARAMETER q, ROWS_PARAMETER k, ROWS_PARAMETER d_o,
                    const Prepared* prepared, const Decayed* decayed, const float* given, float* summaries,
                    Matrix<bf16> dv, State* dstates, const float* skip) {
    const Strip strip(sizes);
    Running dstate(sizes, strip, given);
    const float skip_weight = !DELTA && skip ? skip[strip.head] : 0;
    for_each_chunk<true>(
        sizes, segments, strip, q, k, d_o, prepared, decayed, [&](const Stage& stage, const Chunk& chunk) {
            const Mixing& mixing = stage.mixing;
            const Scales& scales = mixing.scales;
            const auto& keys = stage.keys;
            constexpr bool SOLVES = DELTA || !SUMMARY;

            Accumulator dwritten[BLOCKS], unused[BLOCKS];
            const auto keep = [&](int c, const Tile& tile) {
                if (KEEPS_STATES) dstates[chunk.record(sizes, strip.head)].tiles[strip.tile()][c] = tile;
            };
            read_state<SOLVES, false>(dstate.tiles, dwritten, keys.k_out(), unused, keys.k_out(), keep,
                                      [&] { dstate.carry_over(scales); });

            Tile dout[BLOCKS], du[BLOCKS], dvalues[BLOCKS], by_q[BLOCKS], by_k[BLOCKS];
            UNROLL for (int j = BLOCKS - 1; j >= 0; j--) {
                dout[j] = stage.values.get_transposed(j, warp());
                by_q[j] = rounded(times_columns(widened(dout[j]), scales.q_in + j * TILE));
                if (!SOLVES) continue;
                dwritten[j] = times_columns(dwritten[j], scales.k_out + j * TILE);
                UNROLL for (int i = j; i < BLOCKS; i++) mma(dwritten[j], dout[i], right_transposed(mixing.p(i, j)));
#if DELTA
                du[j] = rounded(dwritten[j]);
                Accumulator dvalue = {};
                UNROLL for (int part = SPLIT; part >= 0; part--) {
                    UNROLL for (int i = j; i < BLOCKS; i++) {
                        mma(dvalue, du[i], right(mixing.a_transposed[part](i, j)));
                    }
                }
                dvalues[j] = rounded(dvalue);
                by_k[j] =
                    rounded(generate([&](int e, int, int col) { return -dvalue[e] * scales.k_in[j * TILE + col]; }));
#else
                add_multiple(dwritten[j], skip_weight, dout[j]);
                dvalues[j] = rounded(dwritten[j]);
#endif
            }

            add_to_state<DELTA>(dstate.tiles, by_q, keys.q_in(), by_k, keys.k_in(), [&] {
                if (!SUMMARY) UNROLL for (int j = 0; j < BLOCKS; j++) strip.store(dv, chunk, j, dvalues[j]);
            });
        });
    if (SUMMARY) {
        dstate.store(sizes, strip, summaries);
        transpose_kept(sizes, strip, given, summaries);
    }
}
