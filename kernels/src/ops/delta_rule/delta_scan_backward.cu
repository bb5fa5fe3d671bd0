// dU = Pᵀ dO + (K∘Λ) dS      dV = Aᵀ dU      dS ← γ dS + (Q∘Γ)ᵀ dO - (K∘Γ)ᵀ dV.      Keeps the dS that leaves each chunk.
// Contract: see delta_scan.cuh. dS starts from `given`, which may be null. With SUMMARY it starts from zero, `given`
//           holds the forward's [B | M], and [Z | Mᵀ] goes to `summaries`.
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
delta_scan_backward(Sizes sizes, Segments segments, Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const bf16> d_o, const Mixing* mixings,
                    const Decayed* decayed, const float* given, float* summaries, Matrix<bf16> dv, State* dstates) {
    const Strip strip(sizes);
    Running dstate(sizes, strip, given);
    for_each_chunk<true>(sizes, segments, strip, q, k, d_o, mixings, decayed, [&](const Stage& stage, const Chunk& chunk) {
        const Mixing& mixing = stage.mixing;
        const Scales& scales = mixing.scales;

        Sums dwritten[BLOCKS] = {};
        UNROLL for (int c = 0; c < KEY_TILES; c++) {
            const Tile ds = rounded(dstate.tiles[c]);
            if (!SUMMARY) dstates[chunk.record(sizes, strip.head)].tiles[strip.tile()][c] = ds;
            UNROLL for (int j = 0; j < BLOCKS; j++) if (DELTA || !SUMMARY) multiply(dwritten[j], ds, stage.keys.k_out().get(j, c));
        }
        dstate.carry_over(scales);

        Tile dout[BLOCKS], du[BLOCKS];
        UNROLL for (int j = BLOCKS - 1; j >= 0; j--) {
            dout[j] = stage.values.get_transposed(j, warp());
            Sums dvalue = {};
            if (DELTA || !SUMMARY) {
                dwritten[j] = times_columns(dwritten[j], scales.k_out + j * TILE);
                UNROLL for (int i = j; i < BLOCKS; i++) multiply(dwritten[j], dout[i], mixing.p(i, j).get_transposed());
                du[j] = rounded(dwritten[j]);
                UNROLL for (int part = SPLIT; part >= 0; part--) {
                    UNROLL for (int i = j; i < (DELTA ? BLOCKS : j + 1); i++) multiply(dvalue, du[i], mixing.a_transposed[part](i, j).get());
                }
            }
            if (!SUMMARY) strip.store(dv, chunk, j, dvalue);

            const Tile by_q = rounded(times_columns(widened(dout[j]), scales.q_in + j * TILE));
            const Tile by_k = rounded(generate([&](int e, int, int col) { return -dvalue[e] * scales.k_in[j * TILE + col]; }));
            UNROLL for (int c = 0; c < KEY_TILES; c++) {
                multiply(dstate.tiles[c], by_q, stage.keys.q_in().get_transposed(j, c));
                if (DELTA) multiply(dstate.tiles[c], by_k, stage.keys.k_in().get_transposed(j, c));
            }
        }
    });
    if (SUMMARY) dstate.store(sizes, strip, summaries), transpose_kept(sizes, strip, given, summaries);
}
