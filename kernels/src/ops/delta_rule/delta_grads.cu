// The part of the backward that is independent for each chunk: dq, dk, dg and dβ of one chunk of one key head.
// Contract: dV and `dstates` come from `delta_scan_backward`; outputs are overwritten and alias no input.
// Tiling:   GROUPS x 4 warps. A warp owns one block of tokens and every GROUPS-th tile of key channels. All results are
//           linear in the value columns, so the block makes one pass per SLICE columns of each of its value heads.
// Why:      dq and dk stay in registers across the passes, so shared key heads add up in a fixed order. A block takes one
//           job after another, and loads each half of a pass's inputs while it works on the other.
#include "delta_gates.cuh"

constexpr int WARPS = THREADS / WARP, SLICE_TILES = SLICE / TILE, OWN_TILES = (KEY_TILES + GROUPS - 1) / GROUPS;

// The tiles whose products with the states a warp holds at once.
constexpr int BATCH = lesser(OWN_TILES, 2), SLICES = VALUE_DIM / SLICE;

// dO Sᵀ, dV Sᵀ and U dSᵀ.
struct StateProducts { Sums q_reads, k_reads, k_writes; };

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
    float by_token[4][GROUPS][CHUNK];  // Sets of sums over a group's channels.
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
    Chunk chunk;
    int key_head, head, slice;

    // A job is a chunk of a key head.
    Pass(const Sizes& sizes, int job, int step)
        : chunk(sizes, job / sizes.key_heads), key_head(job % sizes.key_heads), head(key_head * SHARING + step / SLICES), slice(step % SLICES) {}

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
    static bool exists(int tile) { return KEY_TILES % (GROUPS * BATCH) == 0 || tile < KEY_TILES; }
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

void multiply_states(const Shared& s, const Own& own, int first, StateProducts (&products)[BATCH]) {
    UNROLL for (int v = 0; v < SLICE_TILES; v++) {
        const Tile d_o = s.d_o.get(own.block, v), dv = DELTA ? s.dv.get(own.block, v) : Tile{}, u = s.u.get_transposed(v, own.block);
        UNROLL for (int n = 0; n < BATCH; n++) if (own.exists(own.tile(first + n))) {
            const Tile state = s.state.get_transposed(v, own.tile(first + n)), dstate = s.dstate.get_transposed(v, own.tile(first + n));
            multiply(products[n].q_reads, d_o, state);
            if (DELTA) multiply(products[n].k_reads, dv, state);
            multiply(products[n].k_writes, u, dstate);
        }
    }
}

// What reaches tile c of q and k through the states, and from each token's product with itself.
GateTerms add_state_grads(const Shared& s, const Own& own, int c, StateProducts products, Sums& dq, Sums& dk) {
    const int block = own.block, first = block * TILE;
    Sums &q_reads = products.q_reads, &k_reads = products.k_reads, &k_writes = products.k_writes;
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

// What reaches tile c of q and k through one level's pairs of tokens. Their blocks' indices differ by FIRST to LAST, in xor.
template <int FIRST, int LAST> void add_level_grads(const Shared& s, const Own& own, int level, int c, Sums& dq, Sums& dk, Sums& later) {
    const int block = own.block;
    const Sums as_later = s.gates.at_level(level, block, c, true), as_earlier = s.gates.at_level(level, block, c, false);
    const Tile own_k = s.k.get(block, c), later_q = with_factors(s.q.get(block, c), as_later);
    const Tile later_k = with_factors(own_k, as_later), earlier_k = with_factors(own_k, as_earlier);
    const auto of_level = [&](const Tile& pairs) { return masked(pairs, [&](int row, int col) { return LAST > 0 || level_has_tokens(level, row, col); }); };

    // GDN has no factors to apply afterwards, so its products go straight into the gradients.
    Sums apart[3] = {};
    Sums &q_reads = PER_CHANNEL ? apart[0] : dq, &k_reads = PER_CHANNEL ? apart[1] : dk, &k_is_read = PER_CHANNEL ? apart[2] : dk;
    UNROLL for (int n = FIRST; n <= LAST; n++) {
        const int other = block ^ n;
        const auto operand = [&](const ChunkRows<KEY_DIM>& rows, const Tile& mine, const Sums& factors) {
            return !PER_CHANNEL ? rows.get_transposed(other, c) : transposed(n == 0 ? mine : with_factors(rows.get(other, c), factors));
        };
        if (other <= block) {
            const Tile k = operand(s.k, earlier_k, s.gates.at_level(level, other, c, false));
            multiply(q_reads, of_level(s.dp(block, other).get()), k);
            if (DELTA) multiply(k_reads, of_level(s.dn(block, other).get()), k);
        }
        if (n == 0 || other > block) {
            const Sums theirs = s.gates.at_level(level, other, c, true);
            multiply(k_is_read, of_level(s.dp(other, block).get_transposed()), operand(s.q, later_q, theirs));
            if (DELTA) multiply(k_is_read, of_level(s.dn(other, block).get_transposed()), operand(s.k, later_k, theirs));
        }
    }
    if (!PER_CHANNEL) return;
    // A pair enters `later` at both its tokens, with opposite signs. Using the rounded operands makes those cancel exactly.
    const Sums q = widened(later_q), reader = widened(later_k), read = widened(earlier_k);
    for_each([&](int e, int, int) {
        dq[e] += as_later[e] * q_reads[e];
        dk[e] += as_later[e] * k_reads[e] + as_earlier[e] * k_is_read[e];
        later[e] += q[e] * q_reads[e] + reader[e] * k_reads[e] - read[e] * k_is_read[e];
    });
}

void add_pair_grads(const Shared& s, const Own& own, bool gentle, int c, Sums& dq, Sums& dk, Sums& later) {
    if (gentle) return add_level_grads<0, 3>(s, own, WHOLE, c, dq, dk, later);
    UNROLL_BY(1) for (int level = 0; level < LEVELS_IN_BLOCK; level++) add_level_grads<0, 0>(s, own, level, c, dq, dk, later);
    add_level_grads<1, 1>(s, own, LEVELS_IN_BLOCK, c, dq, dk, later);
    add_level_grads<2, 3>(s, own, LEVELS_IN_BLOCK + 1, c, dq, dk, later);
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
    const Sums rest = generate([&](int, int, int col) {
        float sum = s.state_share[c * TILE + col];
        UNROLL for (int n = 1; n < BLOCKS; n++) sum += s.by_block[(block ^ n) < block][block ^ n][c * TILE + col];
        return sum;
    });
    const Matrix<float> target = pass.chunk.of(dg, pass.head * KEY_DIM + c * TILE, block * TILE);
    const int valid = pass.chunk.valid - block * TILE;
    const Sums before = load_rows(target, SLICES > 1 && pass.slice > 0 ? valid : 0);
    const Sums sums = generate([&](int e, int, int) { return later[e] + earlier[e] + rest[e] + (SLICES > 1 ? before[e] : 0); });
    for_each([&](int e, int row, int col) {
        if (e % 2 == 0 && row < valid) store_word(reinterpret_cast<uint2*>(target[row] + col), uint2{__float_as_uint(sums[e]), __float_as_uint(sums[e + 1])});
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

// The L2 norm's backward removes the part of the gradient along x. A barrier must come between its two steps.
struct Normed {
    const ChunkRows<KEY_DIM>& x;
    const float* norms;
    const Sums (&dx)[OWN_TILES];
    int set;

    void measure(Shared& s, const Own& own) const {
        PerRow dots = {};
        UNROLL for (int n = 0; n < OWN_TILES; n++) if (DELTA && own.exists(own.tile(n))) dots.combine(widened(x.get(own.block, own.tile(n))) * dx[n], Add{});
        dots.store_sums(s.by_token[set][own.group] + own.block * TILE);
    }

    void store(const Shared& s, const Own& own, const Pass& pass, Matrix<bf16> out) const {
        const int first = own.block * TILE;
        const Sums along = generate([&](int, int row, int) { return s.token_total(set, first + row) * norms[first + row] * norms[first + row]; });
        UNROLL for (int n = 0; n < OWN_TILES; n++) if (own.exists(own.tile(n))) {
            const Sums values = widened(x.get(own.block, own.tile(n)));
            const Tile result = rounded(generate([&](int e, int, int) { return dx[n][e] - values[e] * along[e]; }));
            store_rows(pass.chunk.of(out, pass.key_head * KEY_DIM + own.tile(n) * TILE, first), result, pass.chunk.valid - first);
        }
    }
};

KERNEL(THREADS, RESIDENT)
delta_grads(Sizes sizes, Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const float> g, Matrix<const float> beta, const int* positions,
            Matrix<const bf16> d_o, Matrix<const bf16> dv, const Mixing* mixings, const Writes* writes, const State* states,
            const State* dstates, Matrix<bf16> dq_out, Matrix<bf16> dk_out, Matrix<float> dg, Matrix<float> dbeta, float scale, int jobs) {
    Shared& s = shared_memory<Shared, SHARED_BYTES>();
    const Own own;
    const auto fetch_values = [&](const Pass& pass) {
        const i64 record = pass.chunk.record(sizes, pass.head);
        const int col = pass.head * VALUE_DIM + pass.slice * SLICE, tile = pass.slice * SLICE_TILES;
        s.d_o.fetch(pass.chunk, d_o, col), s.dv.fetch(pass.chunk, dv, col);
        copy_object<THREADS>(s.u, writes[record].tiles[tile]);
        copy_object<THREADS>(s.state, states[record].tiles[tile]);
        copy_object<THREADS>(s.dstate, dstates[record].tiles[tile]);
    };

    fetch_values(Pass(sizes, blockIdx.x, 0));
    for (int job = blockIdx.x; job < jobs; job += gridDim.x) {
        Sums dq[OWN_TILES] = {}, dk[OWN_TILES] = {};
        UNROLL_BY(1) for (int step = 0; step < SHARING * SLICES; step++) {
            const Pass pass(sizes, job, step);
            const Chunk& chunk = pass.chunk;
            await_copies();
            __syncthreads();
            if (step == 0) s.q.fetch(chunk, q, pass.key_head * KEY_DIM), s.k.fetch(chunk, k, pass.key_head * KEY_DIM);
            copy_object<THREADS>(s.scales, &mixings[chunk.record(sizes, pass.head)].scales);
            const Gates::Fetched gates = s.gates.fetch(chunk, g, positions, pass.head);
            const float own_beta = chunk.beta(beta, pass.head, threadIdx.x);

            PerRow all_tiles[2] = {};
            UNROLL for (int first = 0; first < OWN_TILES; first += BATCH) {
                StateProducts products[BATCH] = {};
                multiply_states(s, own, first, products);
                if (first == 0) {
                    s.gates.settle(gates, chunk, own.warp);
                    await_copies();
                    __syncthreads();
                    find_state_share(s, own);
                    find_pair_grads(s, own, scale);
                    if (PER_CHANNEL) s.gates.accumulate();
                    else __syncthreads();
                    if (threadIdx.x < CHUNK) pass.add(dbeta, threadIdx.x, pass.head, s.dn_diagonal[threadIdx.x] / (own_beta * own_beta));
                }
                if (first + BATCH >= OWN_TILES) {
                    if (first > 0) __syncthreads();
                    const bool more = step + 1 < SHARING * SLICES;
                    if (more || job + gridDim.x < jobs) fetch_values(Pass(sizes, more ? job : job + gridDim.x, more ? step + 1 : 0));
                }
                const bool gentle = s.gates.gentle();
                UNROLL for (int n = first; n < lesser(first + BATCH, OWN_TILES); n++) {
                    const int c = own.tile(n);
                    GateTerms terms = {};
                    if (own.exists(c)) {
                        terms = add_state_grads(s, own, c, products[n - first], dq[n], dk[n]);
                        add_pair_grads(s, own, gentle, c, dq[n], dk[n], terms.later);
                    }
                    if (PER_CHANNEL) store_channel_gate_grads(s, own, pass, c, terms, dg);
                    else all_tiles[0].combine(terms.later, Add{}), all_tiles[1].combine(terms.earlier, Add{});
                }
            }
            if (!PER_CHANNEL) store_head_gate_grads(s, own, pass, all_tiles, dg);
        }
        const Normed normed_q = {s.q, s.scales.q_norm, dq, 2}, normed_k = {s.k, s.scales.k_norm, dk, 3};
        normed_q.measure(s, own), normed_k.measure(s, own);
        __syncthreads();
        normed_q.store(s, own, Pass(sizes, job, 0), dq_out), normed_k.store(s, own, Pass(sizes, job, 0), dk_out);
    }
}
