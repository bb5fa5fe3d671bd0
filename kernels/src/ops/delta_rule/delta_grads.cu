// The part of the backward that is independent for each chunk: dq, dk, dg and dβ of one chunk of one key head.
// Contract: dV and `dstates` come from `delta_scan_backward`; outputs are overwritten and alias no input.
// Tiling:   GROUPS x 4 warps. A warp owns one block of tokens and every GROUPS-th tile of key channels. All results are
//           linear in the value columns, so the block makes one pass per SLICE columns of each of its value heads.
// Why:      dq and dk stay in registers across the passes, so shared key heads add up in a fixed order.
#include "delta_gates.cuh"

constexpr int WARPS = THREADS / WARP, SLICE_TILES = SLICE / TILE, OWN_TILES = (KEY_TILES + GROUPS - 1) / GROUPS;

// dg at token t is the sum of `later` over the tokens from t on, `earlier` over those before t, and the state's share.
struct GateTerms { Sums later, earlier; };

struct Shared {
    ChunkRows<KEY_DIM> q, k;
    ChunkRows<SLICE> d_o, dv;
    Tiles<SLICE_TILES, BLOCKS> u;
    Tiles<SLICE_TILES, KEY_TILES> state, dstate;
    Gates gates;
    Scales scales;
    Triangle<PackedTile> dp, dn;     // Strictly lower, with the norms and `pair_weight` in them.
    float dp_diagonal[CHUNK];        // Kept apart, since its two shares of dg cancel.
    float dn_diagonal[CHUNK];        // β² dβ.
    float state_share[KEY_DIM];      // γ∘rowsum(S∘dS).
    float by_token[2][GROUPS][CHUNK];  // Two sets of sums over a group's channels.
    // KDA: `later` and `earlier`, summed over each block's tokens. GDN: `later` from each pair of blocks.
    Either<PER_CHANNEL, float[2][BLOCKS][KEY_DIM], float[1][BLOCKS + 1][CHUNK]> by_block;

    float token_total(int set, int token) const {
        float total = 0;
        UNROLL for (int group = 0; group < GROUPS; group++) total += by_token[set][group][token];
        return total;
    }
};

// One slice of one value head.
struct Pass {
    const Chunk& chunk;
    int head, slice;

    // The first slice overwrites dg and dβ, and the same thread adds the others.
    void add(Matrix<float> tensor, int token, int col, float value) const {
        if (token >= chunk.valid) return;
        float& target = tensor[chunk.first_token + token][col];
        target = SLICE == VALUE_DIM || slice == 0 ? value : target + value;
    }
};

// This warp, its block of tokens, and its group of channels.
struct Own {
    int warp = uniform_warp(), block = warp % BLOCKS, group = GROUPS == 1 ? 0 : warp / BLOCKS;

    int tile(int n) const { return group + n * GROUPS; }
    static bool exists(int tile) { return KEY_TILES % GROUPS == 0 || tile < KEY_TILES; }
};

// GDN: a pair of tokens adds to `later` at the second, and takes from it at the first. With a repeated key the sum
// over pairs cancels almost wholly, so it is taken here, before dP and dN are rounded.
void store_pair_terms(Shared& s, int block, int other, const Sums& dp, const Sums& dn) {
    Sums qk = {}, kk = {};
    UNROLL for (int c = 0; c < KEY_TILES; c++) {
        const Tile k = s.k.get(other, c);
        multiply(qk, s.q.get(block, c), k);
        if (DELTA) multiply(kk, s.k.get(block, c), k);
    }
    const Sums terms = generate([&](int e, int, int) { return dp[e] * qk[e] + dn[e] * kk[e]; });
    PerRow rows = {};
    rows.combine(terms, Add{});
    rows.store_sums(s.by_block[0][other] + block * TILE);
    store_column_sums(terms, -1, s.by_block[0][block + 1] + other * TILE);
}

// dP = dO Uᵀ and dN = -dV Uᵀ, block by block.
void find_pair_grads(Shared& s, const Own& own, float scale) {
    for (int pair = own.warp; pair < s.dp.COUNT; pair += WARPS) {
        const int block = (pair > 0) + (pair > 2) + (pair > 5), other = pair - block * (block + 1) / 2;
        Sums dp = {}, dn = {};
        UNROLL for (int v = 0; v < SLICE_TILES; v++) {
            const Tile u = s.u.get_transposed(v, other);
            multiply(dp, s.d_o.get(block, v), u), multiply(dn, s.dv.get(block, v), u);
        }
        if (block == other) {
            for_diagonal(dp, [&](int row, float value) {
                const int i = block * TILE + row;
                s.dp_diagonal[i] = value * s.scales.q_norm[i] * scale * s.scales.k_norm[i];
            });
            for_diagonal(dn, [&](int row, float value) { s.dn_diagonal[block * TILE + row] = value; });
        }
        for_each([&](int e, int row, int col) {
            const int i = block * TILE + row, j = other * TILE + col;
            const float weight = i == j ? 0 : s.gates.pair_weight(i, j) * s.scales.k_norm[j];
            dp[e] *= weight * s.scales.q_norm[i] * scale, dn[e] *= -weight * s.scales.k_norm[i];
        });
        s.dp(block, other) = rounded(dp), s.dn(block, other) = rounded(dn);
        if (!PER_CHANNEL) store_pair_terms(s, block, other, dp, dn);
    }
}

void find_state_share(Shared& s, const Own& own) {
    for (int c = WARPS - 1 - own.warp; c < KEY_TILES; c += WARPS) {  // The last warps have the fewest pairs.
        Sums products = {};
        UNROLL for (int v = 0; v < SLICE_TILES; v++) multiply(products, s.state.get_transposed(v, c), s.dstate.get_transposed(v, c));
        for_diagonal(products, [&](int i, float value) { s.state_share[c * TILE + i] = value * s.scales.carry[(c * TILE + i) % GATES]; });
    }
}

// What reaches tile c of q and k through the states, and from each token's product with itself.
GateTerms add_state_grads(const Shared& s, const Own& own, int c, Sums& dq, Sums& dk) {
    const int block = own.block, first = block * TILE;
    Sums q_reads = {}, k_reads = {}, k_writes = {};
    UNROLL for (int v = 0; v < SLICE_TILES; v++) {
        const Tile state = s.state.get_transposed(v, c);
        multiply(q_reads, s.d_o.get(block, v), state);
        if (DELTA) multiply(k_reads, s.dv.get(block, v), state);
        multiply(k_writes, s.u.get_transposed(v, block), s.dstate.get_transposed(v, c));
    }
    const Sums in = s.gates.incoming(block, c), q = widened(s.q.get(block, c)), k = widened(s.k.get(block, c));
    q_reads = times_rows(q_reads, s.scales.q_in + first) * in;
    k_reads = times_rows(k_reads, s.scales.k_in + first) * in;
    k_writes = times_rows(k_writes, s.scales.k_out + first) * s.gates.outgoing(block, c);
    for_each([&](int e, int row, int) {
        dq[e] += q_reads[e] + s.dp_diagonal[first + row] * k[e];
        dk[e] += k_writes[e] - k_reads[e] + s.dp_diagonal[first + row] * q[e];
    });
    return {generate([&](int e, int, int) { return q[e] * q_reads[e] - k[e] * k_reads[e]; }), k * k_writes};
}

// What reaches tile c of q and k through one level's pairs of tokens.
template <bool IN_BLOCK> void add_level_grads(const Shared& s, const Own& own, int level, int c, Sums& dq, Sums& dk, Sums& later) {
    const int block = own.block;
    const Sums factors = s.gates.at_level(level, block, c);
    const Tile own_q = with_factors(s.q.get(block, c), factors), own_k = with_factors(s.k.get(block, c), factors);
    const auto of_level = [&](const Tile& pairs) { return masked(pairs, [&](int row, int col) { return !IN_BLOCK || level_has_tokens(level, row, col); }); };

    // GDN has no factors to apply afterwards, so its products go straight into the gradients.
    Sums apart[3] = {};
    Sums &q_reads = PER_CHANNEL ? apart[0] : dq, &k_reads = PER_CHANNEL ? apart[1] : dk, &k_is_read = PER_CHANNEL ? apart[2] : dk;
    UNROLL for (int n = 0; n < (IN_BLOCK ? 1 : BLOCKS); n++) {
        const int other = IN_BLOCK ? block : n;
        if (!IN_BLOCK && !level_has_blocks(level, block, other)) continue;
        const Sums theirs = s.gates.at_level(level, other, c);
        const auto operand = [&](const ChunkRows<KEY_DIM>& rows, const Tile& mine) {
            return !PER_CHANNEL ? rows.get_transposed(other, c) : transposed(IN_BLOCK ? mine : with_factors(rows.get(other, c), theirs));
        };
        const Tile k = operand(s.k, own_k);
        if (other <= block) {
            multiply(q_reads, of_level(s.dp(block, other).get()), k);
            if (DELTA) multiply(k_reads, of_level(s.dn(block, other).get()), k);
        }
        if (other >= block) {
            multiply(k_is_read, of_level(s.dp(other, block).get_transposed()), operand(s.q, own_q));
            if (DELTA) multiply(k_is_read, of_level(s.dn(other, block).get_transposed()), k);
        }
    }
    if (!PER_CHANNEL) return;
    // A pair enters `later` at both its tokens, with opposite signs. Using the rounded operands makes those cancel exactly.
    const Sums q = widened(own_q), k = widened(own_k);
    for_each([&](int e, int, int) {
        dq[e] += factors[e] * q_reads[e];
        dk[e] += factors[e] * (k_reads[e] + k_is_read[e]);
        later[e] += q[e] * q_reads[e] + k[e] * (k_reads[e] - k_is_read[e]);
    });
}

// KDA: dg of tile c, which may lie past the last. The whole block must call it.
void store_channel_gate_grads(Shared& s, const Own& own, const Pass& pass, int c, const GateTerms& terms, Matrix<float> dg) {
    const int block = own.block;
    Sums later, earlier;
    if (own.exists(c)) {
        later = running_sums<false>(terms.later, s.by_block[0][block] + c * TILE);
        earlier = running_sums<true>(terms.earlier, s.by_block[PER_CHANNEL][block] + c * TILE);
    }
    __syncthreads();
    if (!own.exists(c)) return;
    for_each([&](int e, int row, int col) {
        const int channel = c * TILE + col;
        float rest = s.state_share[channel];
        UNROLL for (int other = 0; other < BLOCKS; other++) if (other != block) rest += s.by_block[other < block][other][channel];
        pass.add(dg, block * TILE + row, pass.head * KEY_DIM + channel, later[e] + earlier[e] + rest);
    });
}

// GDN: dg from the terms of all of this warp's tiles. The whole block must call it.
void store_head_gate_grads(Shared& s, const Own& own, const Pass& pass, const PerRow (&terms)[2], Matrix<float> dg) {
    UNROLL for (int set = 0; set < 2; set++) terms[set].store_sums(s.by_token[set][own.group] + own.block * TILE);
    __syncthreads();
    if (own.warp > 0) return;
    float state_share = 0;
    for (int channel = lane(); channel < KEY_DIM; channel += WARP) state_share += s.state_share[channel];
    state_share = reduce<WARP>(state_share, Add{});

    // Each lane has two tokens.
    const int even = 2 * lane(), odd = even + 1;
    float later_even = s.token_total(0, even), later_odd = s.token_total(0, odd);
    for (const auto& pairs : s.by_block[0]) later_even += pairs[even], later_odd += pairs[odd];
    const float later = warp_running_sum<true>(later_even + later_odd);
    const float earlier = warp_running_sum(even == 0 ? 0 : s.token_total(1, even - 2) + s.token_total(1, even - 1));
    const float after = shuffle(later, (lane() + 1) % WARP);
    pass.add(dg, even, pass.head, later + earlier + state_share);
    pass.add(dg, odd, pass.head, later_odd + (odd < CHUNK - 1 ? after : 0) + earlier + s.token_total(1, even) + state_share);
}

// The L2 norm's backward, which removes the part of the gradient along x. The whole block must call it.
void store_normed_grads(Shared& s, const Own& own, int set, const ChunkRows<KEY_DIM>& x, const float* norms, const Sums (&dx)[OWN_TILES],
                        Matrix<bf16> out, int valid) {
    const int block = own.block, first = block * TILE;
    PerRow dots = {};
    UNROLL for (int n = 0; n < OWN_TILES; n++) if (DELTA && own.exists(own.tile(n))) dots.combine(widened(x.get(block, own.tile(n))) * dx[n], Add{});
    dots.store_sums(s.by_token[set][own.group] + first);
    __syncthreads();
    const Sums along = generate([&](int, int row, int) { return s.token_total(set, first + row) * norms[first + row] * norms[first + row]; });
    UNROLL for (int n = 0; n < OWN_TILES; n++) {
        const int c = own.tile(n);
        if (!own.exists(c)) break;
        const Sums values = widened(x.get(block, c));
        const Tile result = rounded(generate([&](int e, int, int) { return dx[n][e] - values[e] * along[e]; }));
        store_rows(out.from(first, c * TILE), result, valid - first);
    }
}

KERNEL(THREADS, RESIDENT)
delta_grads(Sizes sizes, Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const float> g, Matrix<const float> beta, const int* positions,
            Matrix<const bf16> d_o, Matrix<const bf16> dv, const Mixing* mixings, const Writes* writes, const State* states,
            const State* dstates, Matrix<bf16> dq_out, Matrix<bf16> dk_out, Matrix<float> dg, Matrix<float> dbeta, float scale) {
    Shared& s = shared_memory<Shared, SHARED_BYTES>();
    const Chunk chunk(sizes, blockIdx.x / sizes.key_heads);
    const int key_head = blockIdx.x % sizes.key_heads, sharing = sizes.value_heads / sizes.key_heads;
    constexpr int SLICES = VALUE_DIM / SLICE;
    const Own own;

    Sums dq[OWN_TILES] = {}, dk[OWN_TILES] = {};
    s.q.fetch(chunk, q, key_head * KEY_DIM), s.k.fetch(chunk, k, key_head * KEY_DIM);
    for (int step = 0; step < sharing * SLICES; step++) {
        const Pass pass = {chunk, key_head * sharing + step / SLICES, step % SLICES};
        const i64 record = chunk.record(sizes, pass.head);
        const int value_col = pass.head * VALUE_DIM + pass.slice * SLICE, value_tile = pass.slice * SLICE_TILES;
        s.d_o.fetch(chunk, d_o, value_col), s.dv.fetch(chunk, dv, value_col);
        copy_object<THREADS>(s.u, writes[record].tiles[value_tile]);
        copy_object<THREADS>(s.state, states[record].tiles[value_tile]);
        copy_object<THREADS>(s.dstate, dstates[record].tiles[value_tile]);
        copy_object<THREADS>(s.scales, &mixings[record].scales);
        s.gates.fetch(chunk, g, positions, pass.head);
        const float own_beta = chunk.beta(beta, pass.head, threadIdx.x);
        await_copies();
        __syncthreads();
        s.gates.accumulate(own.warp);
        find_state_share(s, own);
        __syncthreads();
        find_pair_grads(s, own, scale);
        __syncthreads();
        if (threadIdx.x < CHUNK) pass.add(dbeta, threadIdx.x, pass.head, s.dn_diagonal[threadIdx.x] / (own_beta * own_beta));

        PerRow all_tiles[2] = {};
        UNROLL for (int n = 0; n < OWN_TILES; n++) {
            const int c = own.tile(n);
            GateTerms terms = {};
            if (own.exists(c)) {
                terms = add_state_grads(s, own, c, dq[n], dk[n]);
                constexpr int INNER = PER_CHANNEL ? LEVELS_IN_BLOCK : 0;
                UNROLL_BY(1) for (int level = 0; level < INNER; level++) add_level_grads<true>(s, own, level, c, dq[n], dk[n], terms.later);
                UNROLL_BY(1) for (int level = INNER; level < LEVELS; level++) add_level_grads<false>(s, own, level, c, dq[n], dk[n], terms.later);
            }
            if (PER_CHANNEL) store_channel_gate_grads(s, own, pass, c, terms, dg);
            else all_tiles[0].combine(terms.later, Add{}), all_tiles[1].combine(terms.earlier, Add{});
        }
        if (!PER_CHANNEL) store_head_gate_grads(s, own, pass, all_tiles, dg);
        __syncthreads();
    }
    store_normed_grads(s, own, 0, s.q, s.scales.q_norm, dq, chunk.of(dq_out, key_head * KEY_DIM), chunk.valid);
    store_normed_grads(s, own, 1, s.k, s.scales.k_norm, dk, chunk.of(dk_out, key_head * KEY_DIM), chunk.valid);
}
