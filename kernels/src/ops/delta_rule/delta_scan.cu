// The sequential part of the delta rule, forward and backward, for one sequence of one value head.
// Contract: `mixings` and `decayed` come from `delta_prepare`; outputs are overwritten and alias no input.
// Tiling:   a block takes SLICE value columns, and a warp 16 of them. It holds its part of the state transposed, in
//           f32 registers, so each product's result is the next one's left operand and warps exchange nothing.
// Why:      bandwidth-bound. With two STAGES, the next chunk loads while this one is computed.
#include "delta.cuh"

constexpr int SLICES = VALUE_DIM / SLICE;

// GDN's right operands are q and k themselves.
struct PlainKeys {
    ChunkRows<KEY_DIM> q, k;
    const auto& q_in() const { return q; }
    const auto& k_in() const { return k; }
    const auto& k_out() const { return k; }

    void fetch(const Chunk& chunk, Matrix<const bf16> qs, Matrix<const bf16> ks, int col, const Decayed*) {
        q.fetch(chunk, qs, col), k.fetch(chunk, ks, col);
    }
};

struct DecayedKeys {
    Decayed decayed;
    const auto& q_in() const { return decayed.q_in; }
    const auto& k_in() const { return decayed.k_in; }
    const auto& k_out() const { return decayed.k_out; }

    void fetch(const Chunk&, Matrix<const bf16>, Matrix<const bf16>, int, const Decayed* record) { copy_object<THREADS>(decayed, record); }
};

struct Stage {
    Either<PER_CHANNEL, DecayedKeys, PlainKeys> keys;
    ChunkRows<SLICE> values;  // V, or dO.
    Mixing mixing;
};

// What this warp works on.
struct Strip {
    int sequence, head, slice;

    explicit Strip(const Sizes& sizes)
        : sequence(blockIdx.x / SLICES / sizes.value_heads), head(blockIdx.x / SLICES % sizes.value_heads), slice(blockIdx.x % SLICES) {}
    // Its tile of value columns within the head.
    int tile() const { return slice * (SLICE / TILE) + warp(); }

    // Writes the transposed tile of one block of tokens to O or dV.
    void store(Matrix<bf16> tensor, const Chunk& chunk, int block, const Sums& sums) const {
        store_rows(chunk.of(tensor, head * VALUE_DIM + tile() * TILE, block * TILE), transposed(rounded(sums)), chunk.valid - block * TILE);
    }
};

// Calls `compute(stage, chunk)` for each chunk of the strip's sequence, once its inputs are in shared memory.
template <bool REVERSE, class Compute>
void for_each_chunk(const Sizes& sizes, const Strip& strip, Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const bf16> values,
                    const Mixing* mixings, const Decayed* decayed, Compute compute) {
    auto& stages = shared_memory<Stage[STAGES], SHARED_BYTES>();
    const int key_col = strip.head / (sizes.value_heads / sizes.key_heads) * KEY_DIM;
    const auto chunk_at = [&](int step) { return Chunk(sizes, strip.sequence, REVERSE ? sizes.chunks - 1 - step : step); };
    const auto fetch = [&](int step) {
        const Chunk chunk = chunk_at(step);
        Stage& stage = stages[step % STAGES];
        stage.keys.fetch(chunk, q, k, key_col, decayed + (PER_CHANNEL ? chunk.record(sizes, strip.head) : 0));
        stage.values.fetch(chunk, values, strip.head * VALUE_DIM + strip.slice * SLICE);
        copy_object<THREADS>(stage.mixing, mixings + chunk.record(sizes, strip.head));
    };
    pipeline<STAGES>(sizes.chunks, fetch, [&](int step) { compute(stages[step % STAGES], chunk_at(step)); });
}

void carry_over(Sums (&state)[KEY_TILES], const Scales& scales) {
    UNROLL for (int c = 0; c < KEY_TILES; c++) {
        for_each([&](int e, int, int col) { state[c][e] *= scales.carry[PER_CHANNEL ? c * TILE + col : 0]; });
    }
}

// U = A (V - (K∘Γ) S)      O = (Q∘Γ) S + P U      S ← γ S + (K∘Λ)ᵀ U.      Keeps U, and the S that enters each chunk.
// If `carried` is not null, S starts from it and ends in it.
KERNEL(THREADS, 1) delta_scan(Sizes sizes, Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const bf16> v, const Mixing* mixings,
                           const Decayed* decayed, Matrix<bf16> o, Writes* writes, State* states, Matrix<float> carried) {
    const Strip strip(sizes);
    const i64 carried_row = (i64(strip.sequence) * sizes.value_heads + strip.head) * VALUE_DIM + strip.tile() * TILE;
    Sums state[KEY_TILES] = {};
    UNROLL for (int c = 0; c < KEY_TILES; c++) if (carried.data) state[c] = load_rows(carried.from(carried_row, c * TILE), TILE);
    for_each_chunk<false>(sizes, strip, q, k, v, mixings, decayed, [&](const Stage& stage, const Chunk& chunk) {
        const Mixing& mixing = stage.mixing;
        const Scales& scales = mixing.scales;
        const i64 record = chunk.record(sizes, strip.head);

        Sums recalled[BLOCKS] = {}, out[BLOCKS] = {};
        UNROLL for (int c = 0; c < KEY_TILES; c++) {
            const Tile s = rounded(state[c]);
            states[record].tiles[strip.tile()][c] = s;
            UNROLL for (int i = 0; i < BLOCKS; i++) {
                if (DELTA) multiply(recalled[i], s, stage.keys.k_in().get(i, c));
                multiply(out[i], s, stage.keys.q_in().get(i, c));
            }
        }
        carry_over(state, scales);

        Tile r[BLOCKS], u[BLOCKS];
        UNROLL for (int i = 0; i < BLOCKS; i++) {
            const Sums value = widened(stage.values.get_transposed(i, warp())), known = times_columns(recalled[i], scales.k_in + i * TILE);
            r[i] = rounded(generate([&](int e, int, int) { return DELTA ? value[e] - known[e] : value[e]; }));
            Sums written = {};
            UNROLL for (int part = SPLIT; part >= 0; part--) {
                UNROLL for (int j = DELTA ? 0 : i; j <= i; j++) multiply(written, r[j], mixing.a_transposed[part](i, j).get_transposed());
            }
            writes[record].tiles[strip.tile()][i] = u[i] = rounded(written);

            out[i] = times_columns(out[i], scales.q_in + i * TILE);
            UNROLL for (int j = 0; j <= i; j++) multiply(out[i], u[j], mixing.p(i, j).get());
            strip.store(o, chunk, i, out[i]);

            const Tile leaving = rounded(times_columns(written, scales.k_out + i * TILE));
            UNROLL for (int c = 0; c < KEY_TILES; c++) multiply(state[c], leaving, stage.keys.k_out().get_transposed(i, c));
        }
    });
    UNROLL for (int c = 0; c < KEY_TILES; c++) if (carried.data) store_rows(carried.from(carried_row, c * TILE), state[c], TILE);
}

// dU = Pᵀ dO + (K∘Λ) dS      dV = Aᵀ dU      dS ← γ dS + (Q∘Γ)ᵀ dO - (K∘Γ)ᵀ dV.      Keeps the dS that leaves each chunk.
KERNEL(THREADS, 1) delta_scan_backward(Sizes sizes, Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const bf16> d_o,
                                    const Mixing* mixings, const Decayed* decayed, Matrix<bf16> dv, State* dstates) {
    const Strip strip(sizes);
    Sums dstate[KEY_TILES] = {};
    for_each_chunk<true>(sizes, strip, q, k, d_o, mixings, decayed, [&](const Stage& stage, const Chunk& chunk) {
        const Mixing& mixing = stage.mixing;
        const Scales& scales = mixing.scales;

        Sums dwritten[BLOCKS] = {};
        UNROLL for (int c = 0; c < KEY_TILES; c++) {
            const Tile ds = rounded(dstate[c]);
            dstates[chunk.record(sizes, strip.head)].tiles[strip.tile()][c] = ds;
            UNROLL for (int j = 0; j < BLOCKS; j++) multiply(dwritten[j], ds, stage.keys.k_out().get(j, c));
        }
        carry_over(dstate, scales);

        Tile dout[BLOCKS], du[BLOCKS];
        UNROLL for (int j = BLOCKS - 1; j >= 0; j--) {
            dout[j] = stage.values.get_transposed(j, warp());
            dwritten[j] = times_columns(dwritten[j], scales.k_out + j * TILE);
            UNROLL for (int i = j; i < BLOCKS; i++) multiply(dwritten[j], dout[i], mixing.p(i, j).get_transposed());
            du[j] = rounded(dwritten[j]);

            Sums dvalue = {};
            UNROLL for (int part = SPLIT; part >= 0; part--) {
                UNROLL for (int i = j; i < (DELTA ? BLOCKS : j + 1); i++) multiply(dvalue, du[i], mixing.a_transposed[part](i, j).get());
            }
            strip.store(dv, chunk, j, dvalue);

            const Tile by_q = rounded(times_columns(widened(dout[j]), scales.q_in + j * TILE));
            const Tile by_k = rounded(generate([&](int e, int, int col) { return -dvalue[e] * scales.k_in[j * TILE + col]; }));
            UNROLL for (int c = 0; c < KEY_TILES; c++) {
                multiply(dstate[c], by_q, stage.keys.q_in().get_transposed(j, c));
                if (DELTA) multiply(dstate[c], by_k, stage.keys.k_in().get_transposed(j, c));
            }
        }
    });
}
