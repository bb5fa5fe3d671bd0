// The kernels of attention in which a block owns queries, of one head, and streams the keys that they see.
// Contract: outputs alias no input. With ACCUMULATE they are f32, and are extended rather than overwritten.
// Tiling:   see attention.cuh. Steps that a warp cannot see are skipped, and only those on the mask's edge are masked.
// Why:      the scores never leave the registers. dQ has a kernel of its own so that no sum needs atomics.
#include "attention.cuh"

struct Shared {
    Either<BACKWARD, Pair<BLOCK_TOKENS>, Rows<BLOCK_TOKENS, KEY_DIM>> own;
    Pair<STEP> stages[2];
};

// The queries of this block and warp. Blocks with the most keys come first, so that the grid ends evenly.
struct Queries {
    int head, blocks, sequence, block_first, warp = uniform_warp(), first = block_first + warp * WARP_TOKENS;
    Mask mask;

    Queries(const Sizes& sizes, const int* positions)
        : head(blockIdx.x % HEADS),
          blocks((sizes.queries + BLOCK_TOKENS - 1) / BLOCK_TOKENS),
          sequence(blockIdx.x / HEADS / blocks),
          block_first((blocks - 1 - blockIdx.x / HEADS % blocks) * BLOCK_TOKENS),
          mask{sizes, positions + i64(sequence) * sizes.queries} {}

    i64 token(int query) const { return i64(sequence) * mask.sizes.queries + query; }
    int left_from(int query) const { return mask.sizes.queries - query; }
};

// Calls `use(scores, keys and values)` for each step that this warp sees, with hidden scores at -∞ and none scaled yet.
template <class Use>
void for_each_step(Shared& s, const Queries& queries, const Rows<BLOCK_TOKENS, KEY_DIM>& q, Matrix<const bf16> k, Matrix<const bf16> v, Use use) {
    const Mask& mask = queries.mask;
    const int start = greater(mask.first(queries.block_first), 0) / STEP * STEP, end = mask.last(queries.block_first + BLOCK_TOKENS - 1) + 1;
    const int last_query = queries.first + WARP_TOKENS - 1, some_see_from = mask.first(queries.first), all_see_from = mask.first(last_query);
    const auto fetch = [&](int step) {
        const int key = start + step * STEP;
        s.stages[step % 2].fetch(k, v, i64(queries.sequence) * mask.sizes.keys + key, queries.head / SHARING, mask.sizes.keys - key);
    };
    pipeline<2>((end - start + STEP - 1) / STEP, fetch, [&](int step) {
        const int key = start + step * STEP;
        if (key > mask.last(last_query) || key + STEP <= some_see_from) return;
        Scores scores;
        score(scores, q, queries.warp, s.stages[step % 2].keyed);
        if (key < all_see_from || key + STEP - 1 > mask.last(queries.first)) {
            for_each_score([&](int m, int n, int e, int i, int j) {
                if (key + j < mask.first(queries.first + i) || key + j > mask.last(queries.first + i)) scores[m][n][e] = -infinity();
            });
        }
        use(scores, s.stages[step % 2]);
    });
}

#if !BACKWARD

// The online softmax of a tile of queries: its weights are relative to the greatest score so far.
struct Softmax {
    PerRow most, sum;  // `sum` is this lane's share.

    // Turns scores into weights, and returns the factor by which the earlier ones shrink.
    PerRow update(Sums (&scores)[STEP_TILES], float scale) {
        PerRow top = {{-infinity(), -infinity()}}, base, shrink;
        UNROLL for (int n = 0; n < STEP_TILES; n++) top.combine(scores[n], Max{});
        top = top.across_lanes(Max{});
        for_each_row([&](int e, int) {
            const float now = fmaxf(most[e], top[e] * scale);
            base[e] = now == -infinity() ? 0 : now;
            shrink[e] = power_of_two(most[e] - base[e]);
            most[e] = now, sum[e] *= shrink[e];
        });
        UNROLL for (int n = 0; n < STEP_TILES; n++) {
            for_each([&](int e, int, int) { sum[e] += scores[n][e] = power_of_two(scores[n][e] * scale - base[e]); });
        }
        return shrink;
    }
};

KERNEL(THREADS, RESIDENT) attention(Sizes sizes, Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const bf16> v, const int* positions,
                                    Matrix<Result> o, Matrix<float> log_sum, float scale) {
    Shared& s = shared_memory<Shared, SHARED_BYTES>();
    const Queries queries(sizes, positions);
    copy_rows<THREADS, KEY_DIM>(s.own.values, q.from(queries.token(queries.block_first), queries.head * KEY_DIM), queries.left_from(queries.block_first));
    o = o.from(queries.token(queries.first), queries.head * VALUE_DIM), log_sum = log_sum.from(queries.token(queries.first), queries.head);

    Softmax softmax[OWN_TILES];
    Sums out[OWN_TILES][VALUE_TILES] = {};
    UNROLL for (int m = 0; m < OWN_TILES; m++) {
        const int valid = queries.left_from(queries.first + m * TILE);
        for_each_row([&](int e, int row) {
            softmax[m].most[e] = ACCUMULATE && row < valid ? log_sum[m * TILE + row][0] * LOG2_E : -infinity();
            softmax[m].sum[e] = 1.0f / PerRow::LANES_PER_ROW;
        });
        UNROLL for (int c = 0; c < VALUE_TILES; c++) if (ACCUMULATE) out[m][c] = load_rows(o.from(m * TILE, c * TILE), valid);
    }

    for_each_step(s, queries, s.own, k, v, [&](Scores& scores, const Pair<STEP>& stage) {
        UNROLL for (int m = 0; m < OWN_TILES; m++) {
            const PerRow shrink = softmax[m].update(scores[m], scale * LOG2_E);
            UNROLL for (int c = 0; c < VALUE_TILES; c++) out[m][c] = out[m][c] * shrink;
        }
        add_weighted(out, scores, stage.valued);
    });

    UNROLL for (int m = 0; m < OWN_TILES; m++) {
        const int valid = queries.left_from(queries.first + m * TILE);
        PerRow sum = softmax[m].sum.across_lanes(Add{}), inverse;
        for_each_row([&](int e, int row) {
            inverse[e] = sum[e] == 0 ? 0 : 1 / sum[e];
            if (PerRow::leads() && row < valid) log_sum[m * TILE + row][0] = (softmax[m].most[e] + log2f(sum[e])) * (1 / LOG2_E);
        });
        UNROLL for (int c = 0; c < VALUE_TILES; c++) store_rows(o.from(m * TILE, c * TILE), out[m][c] * inverse, valid);
    }
}

#else

// dQ = scale · (W∘(dO Vᵀ - Δ)) K, with W the softmax. Also fills `stats`, which has `tiles` entries per sequence and head.
KERNEL(THREADS, RESIDENT) attention_dq(Sizes sizes, Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const bf16> v, const int* positions,
                                       Matrix<const bf16> o, Matrix<const float> log_sums, Matrix<const bf16> d_o, Matrix<Result> dq,
                                       QueryStats* stats, int tiles, float scale) {
    Shared& s = shared_memory<Shared, SHARED_BYTES>();
    const Queries queries(sizes, positions);
    s.own.fetch(q, d_o, queries.token(queries.block_first), queries.head, queries.left_from(queries.block_first));

    PerRow log_sum[OWN_TILES], delta[OWN_TILES] = {};
    UNROLL for (int m = 0; m < OWN_TILES; m++) {
        const int first = queries.first + m * TILE, valid = queries.left_from(first);
        UNROLL for (int c = 0; c < VALUE_TILES; c++) {
            const int col = queries.head * VALUE_DIM + c * TILE;
            delta[m].combine(load_rows(o.from(queries.token(first), col), valid) * load_rows(d_o.from(queries.token(first), col), valid), Add{});
        }
        delta[m] = delta[m].across_lanes(Add{});
        for_each_row([&](int e, int row) {
            const float given = row < valid ? log_sums[queries.token(first + row)][queries.head] : infinity();
            log_sum[m][e] = given == -infinity() ? infinity() : given * LOG2_E;
            if (!PerRow::leads() || first / TILE >= tiles) return;
            QueryStats& tile = stats[stats_index(queries.sequence, queries.head, first / TILE, tiles)];
            tile.log_sum[row] = log_sum[m][e], tile.delta[row] = delta[m][e], tile.first[row] = queries.mask.first(first + row);
        });
    }

    Sums sums[OWN_TILES][KEY_TILES] = {};
    for_each_step(s, queries, s.own.keyed, k, v, [&](Scores& scores, const Pair<STEP>& stage) {
        Scores dweights;
        score(dweights, s.own.valued, queries.warp, stage.valued);
        for_each_score([&](int m, int n, int e, int, int) {
            scores[m][n][e] = power_of_two(scores[m][n][e] * (scale * LOG2_E) - log_sum[m][e]) * (dweights[m][n][e] - delta[m][e]);
        });
        add_weighted(sums, scores, stage.keyed);
    });
    store_gradient(dq.from(queries.token(queries.first), queries.head * KEY_DIM), sums, scale, queries.left_from(queries.first));
}

#endif
