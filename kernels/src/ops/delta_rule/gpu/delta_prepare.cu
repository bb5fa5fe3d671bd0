// The part of the forward that needs no state: A, P and the per-token scales of one chunk of one value head.
// Contract: g <= 0 and beta <= 1, or with SPLIT beta <= 2; overwrites `mixing`, and for KDA `decayed`.
// Tiling:   four warps. Warp w makes block row w of P and L, inverts diagonal block w, then makes block column w of A.
// Why:      chunks are independent here, so the sequential scans are left with nothing but MMAs.
#include "delta_gates.cuh"

// Rows 24 floats apart are free of bank conflicts.
struct alignas(16) FloatBlock {
    float values[TILE][24];

    void operator=(const Accumulator& acc) {
        for_each([&](int e, int row, int col) { values[row][col] = acc[e]; });
    }
    Accumulator get() const {
        return generate([&](int, int row, int col) { return values[row][col]; });
    }
    Accumulator get_transposed() const {
        return generate([&](int, int row, int col) { return values[col][row]; });
    }
};

struct InputRows {
    ChunkRows<KEY_DIM> q, k;
};

// `lower` is L, until its diagonal blocks become T's. A barrier comes between it and what it overlays.
// `earlier_k` is KDA's, at the level WHOLE.
#if WIDE_WAVES || PER_CHANNEL
struct Operands {
    InputRows rows;
    union {
        Tiles<BLOCKS, PER_CHANNEL ? KEY_TILES : 1> earlier_k;
        Triangle<FloatBlock> lower;
    };
};
#else
struct Operands {
    union {
        InputRows rows;
        Triangle<FloatBlock> lower;
    };
};
#endif

struct Shared : Operands {
    Gates gates;
    float q_norm[CHUNK], k_norm[CHUNK];
};

// Finds this warp's tokens' norms, and returns its block of Q Kᵀ with no decay.
Accumulator measure(Shared& s, int block) {
    Accumulator qq = {};
    Accumulator kk = {};
    Accumulator qk = {};
    UNROLL for (int c = 0; c < KEY_TILES; c++) {
        const Tile q = s.rows.q.get(block, c);
        const Tile k = s.rows.k.get(block, c);
        mma(qq, q, q);
        mma(kk, k, k);
        if (PER_CHANNEL) mma(qk, q, k);
    }
    for_diagonal(qq, [&](int i, float squares) { s.q_norm[block * TILE + i] = rsqrtf(squares + 1e-6f); });
    for_diagonal(kk, [&](int i, float squares) { s.k_norm[block * TILE + i] = rsqrtf(squares + 1e-6f); });
    return qk;
}

void store_decayed(const Shared& s, Decayed& decayed, int block) {
    UNROLL_BY(2) for (int c = 0; c < KEY_TILES; c++) {
        const Accumulator in = s.gates.incoming(block, c);
        const Accumulator out = s.gates.outgoing(block, c);
        const Tile q = s.rows.q.get(block, c);
        const Tile k = s.rows.k.get(block, c);
        decayed.q_in.set(block, c, with_factors(q, in));
        decayed.k_in.set(block, c, with_factors(k, in));
        decayed.k_out.set(block, c, with_factors(k, out));
    }
}

// This warp's block row of Q Kᵀ and K Kᵀ, at the level WHOLE. The whole block must call it.
template <class Memory>
void multiply_whole(Memory& s, int block, Accumulator (&qk)[BLOCKS], Accumulator (&kk)[BLOCKS]) {
    if constexpr (PER_CHANNEL) {
        UNROLL_BY(2) for (int c = 0; c < KEY_TILES; c++) {
            s.earlier_k.tiles[block][c] =
                with_factors(s.rows.k.get(block, c), s.gates.at_level(WHOLE, block, c, false));
        }
        __syncthreads();
    }
    const auto& earlier_k = [&]() -> auto& {
        if constexpr (PER_CHANNEL) return s.earlier_k;
        else return s.rows.k;
    }();
    for_row(block, [&](auto count) {
        UNROLL_BY(2) for (int c = 0; c < KEY_TILES; c++) {
            const Accumulator own = s.gates.at_level(WHOLE, block, c, true);
            const Tile q = with_factors(s.rows.q.get(block, c), own);
            const Tile k = with_factors(s.rows.k.get(block, c), own);
            UNROLL for (int other = 0; other < count.VALUE; other++) {
                const Tile other_k = right(earlier_k, other, c);
                mma(qk[other], q, other_k);
                mma(kk[other], k, other_k);
            }
        }
    });
}

// KDA: adds one level's pairs to a block of Q Kᵀ and of K Kᵀ.
void add_level(const Shared& s, int level, int block, int other, Accumulator& qk, Accumulator& kk) {
    Accumulator level_qk = {};
    Accumulator level_kk = {};
    UNROLL_BY(4) for (int c = 0; c < KEY_TILES; c++) {
        const Accumulator own = s.gates.at_level(level, block, c, true);
        const bool same = level < LEVELS_IN_BLOCK;
        const Accumulator theirs = same ? own : s.gates.at_level(level, other, c, false);
        const Tile k = s.rows.k.get(block, c);
        const Tile other_k = same ? k : s.rows.k.get(other, c);
        mma(level_qk, with_factors(s.rows.q.get(block, c), own), with_factors(other_k, theirs));
        if (SPLIT) {  // Near beta = 2, the inverse magnifies the rounding of K Kᵀ.
            mma(level_kk, split(widened(k) * own), split(widened(other_k) * theirs));
        } else {
            mma(level_kk, with_factors(k, own), with_factors(other_k, theirs));
        }
    }
    for_each([&](int e, int row, int col) {
        if (level_has_tokens(level, row, col)) {
            qk[e] = level_qk[e];
            kk[e] = level_kk[e];
        }
    });
}

// Replaces a strictly lower block L with the inverse of I + L, by forward substitution: a lane per column.
void invert(FloatBlock& block) {
    const int col = lane() % TILE;
    float column[TILE];
    __syncwarp();
    UNROLL for (int i = 0; i < TILE; i++) {
        column[i] = i == col;
        UNROLL for (int j = 0; j < i; j++) column[i] -= block.values[i][j] * column[j];
    }
    __syncwarp();
    UNROLL for (int i = 0; i < TILE; i++) if (lane() < TILE) block.values[i][col] = column[i];
}

// Makes a block of P and of L from those of Q Kᵀ and K Kᵀ.
void store_pairs(Shared& s, Mixing& mixing, int block, int other, Accumulator qk, Accumulator kk,
                 const Accumulator& plain_qk, float scale) {
    for_each([&](int e, int row, int col) {
        const int i = block * TILE + row;
        const int j = other * TILE + col;
        const float weight = s.gates.pair_weight(i, j) * s.k_norm[j];
        // Above the diagonal, KDA's products may have overflowed.
        if (PER_CHANNEL && j >= i) {
            qk[e] = plain_qk[e];
            kk[e] = 0;
        }
        qk[e] *= weight * s.q_norm[i] * scale;
        kk[e] *= i == j ? 0 : weight * s.k_norm[i] * s.gates.beta[i];
    });
    mixing.p(block, other) = rounded(qk);
    s.lower(block, other) = kk;
}

void store_a(Mixing& mixing, int row, int col, const Accumulator& transposed_block) {
    const SplitTile a = split(transposed_block);
    mixing.a_transposed[0](row, col) = a.high;
    if (SPLIT) mixing.a_transposed[SPLIT](row, col) = a.low;
}

// Block column `col` of T, downwards by T_ic = -T_ii Σ_k L_ik T_kc, and A = T diag(β) from it.
// Everything is transposed, so that each result is the next MMA's A operand.
void store_inverse(const Shared& s, Mixing& mixing, int col) {
    SplitTile found[BLOCKS];
    UNROLL for (int i = 0; i < BLOCKS; i++) {
        if (i < col) continue;
        Accumulator t = {};
        if (i == col) {
            t = s.lower(i, i).get_transposed();
        } else {
            Accumulator inner = {};
            UNROLL for (int k = 0; k < i; k++) if (k >= col) mma(inner, found[k], split(s.lower(i, k).get()));
            mma(t, split(generate([&](int e, int, int) { return -inner[e]; })), split(s.lower(i, i).get()));
        }
        found[i] = split(t);
        store_a(mixing, i, col, times_rows(t, s.gates.beta + col * TILE));
    }
}

KERNEL(THREADS, RESIDENT) delta_prepare(Sizes sizes, Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const float> g,
                                        Matrix<const float> beta, const int* positions, Prepared* prepared,
                                        Decayed* decayed, float scale) {
    Shared& s = shared_memory<Shared, SHARED_BYTES>();
    const Chunk chunk(sizes, blockIdx.x / sizes.value_heads);
    const int head = blockIdx.x % sizes.value_heads;
    const int key_head = head / (sizes.value_heads / sizes.key_heads);
    const int block = uniform_warp();
    Prepared& mixing = prepared[chunk.record(sizes, head)];

    s.rows.q.fetch(chunk, q, key_head * KEY_DIM);
    s.rows.k.fetch(chunk, k, key_head * KEY_DIM);
    s.gates.fetch(chunk, g, beta, positions, head, block);
    cp_async_wait_all();
    __syncthreads();
    const Accumulator plain_qk = measure(s, block);
    if (PER_CHANNEL) s.gates.accumulate();

    if (PER_CHANNEL) store_decayed(s, decayed[chunk.record(sizes, head)], block);
    if (!(PER_CHANNEL && SPLIT) && s.gates.gentle()) {
        Accumulator qk[BLOCKS] = {};
        Accumulator kk[BLOCKS] = {};
        multiply_whole(s, block, qk, kk);
        __syncthreads();
        UNROLL for (int other = 0; other < BLOCKS; other++) {
            if (other <= block) {
                store_pairs(s, mixing, block, other, qk[other], kk[other], plain_qk, scale);
            }
        }
    } else {
        for (int other = 0; other <= block; other++) {
            Accumulator qk = {};
            Accumulator kk = {};
            UNROLL for (int level = 0; level < LEVELS; level++) {
                if (level_has_blocks(level, block, other)) {
                    add_level(s, level, block, other, qk, kk);
                }
            }
            store_pairs(s, mixing, block, other, qk, kk, plain_qk, scale);
        }
    }
    s.gates.store(mixing, s.q_norm[threadIdx.x % CHUNK], s.k_norm[threadIdx.x % CHUNK], scale);
    invert(s.lower(block, block));
    __syncthreads();
    store_inverse(s, mixing, block);
}
