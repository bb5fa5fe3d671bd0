// dV = Wᵀ dO and dK = scale · (W∘(dO Vᵀ - Δ))ᵀ Q, with W the softmax, for some keys of one key-value head.
// Contract: `stats` comes from `attention_dq`; outputs alias no input. With ACCUMULATE they are f32, and are added to.
// Tiling:   see attention.cuh. The block streams the queries that see its keys, head after head of those that share them.
// Why:      each output has one writer. Where both gradients do not fit in registers, each gets a launch of its own.
#include "attention.cuh"

struct Stage {
    Pair<STEP> pair;
    QueryStats stats[STEP_TILES];
};

struct Shared {
    Pair<BLOCK_TOKENS> own;
    Stage stages[2];
};

// The first query, from `low` on, that sees no key up to `key`.
int first_query_past(const Mask& mask, int low, int key) {
    int high = mask.sizes.queries;
    if (mask.first(high - 1) <= key) return high;
    while (low < high) {
        const int middle = (low + high) / 2;
        if (mask.first(middle) <= key) low = middle + 1;
        else high = middle;
    }
    return low;
}

KERNEL(THREADS, RESIDENT) attention_dkv(Sizes sizes, Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const bf16> v, const int* positions,
                                        Matrix<const bf16> d_o, Matrix<Result> dk, Matrix<Result> dv, const QueryStats* stats, int tiles,
                                        float scale) {
    Shared& s = shared_memory<Shared, SHARED_BYTES>();
    const int kv_head = blockIdx.x % KV_HEADS, blocks = (sizes.keys + BLOCK_TOKENS - 1) / BLOCK_TOKENS, sequence = blockIdx.x / KV_HEADS / blocks;
    const int block_first = blockIdx.x / KV_HEADS % blocks * BLOCK_TOKENS, warp = uniform_warp(), first_key = block_first + warp * WARP_TOKENS;
    const i64 key_base = i64(sequence) * sizes.keys, query_base = i64(sequence) * sizes.queries;
    s.own.fetch(k, v, key_base + block_first, kv_head, sizes.keys - block_first);

    const int start = greater(block_first - sizes.offset, 0) / STEP * STEP;
    const int end = first_query_past({sizes, positions + query_base}, start, block_first + BLOCK_TOKENS - 1);
    const int per_head = greater(end - start + STEP - 1, 0) / STEP;
    const auto query_at = [&](int step) { return start + (SHARING == 1 ? step : step % per_head) * STEP; };
    const auto fetch = [&](int step) {
        const int query = query_at(step), head = kv_head * SHARING + (SHARING == 1 ? 0 : step / per_head);
        s.stages[step % 2].pair.fetch(q, d_o, query_base + query, head, sizes.queries - query);
        copy_object<THREADS>(s.stages[step % 2].stats, stats + stats_index(sequence, head, query / TILE, tiles));
    };

    Sums key_sums[OWN_TILES][KEY_TILES] = {}, value_sums[OWN_TILES][VALUE_TILES] = {};
    pipeline<2>(SHARING * per_head, fetch, [&](int step) {
        const Stage& stage = s.stages[step % 2];
        const int last_seen = sizes.offset + query_at(step), last_key = first_key + WARP_TOKENS - 1;  // By the step's first query.
        if (first_key >= last_seen + STEP || last_key < stage.stats[0].first[0]) return;

        Scores weights;
        score(weights, s.own.keyed, warp, stage.pair.keyed);
        for_each_score([&](int m, int n, int e, int, int i) {
            weights[m][n][e] = power_of_two(weights[m][n][e] * (scale * LOG2_E) - stage.stats[n].log_sum[i - n * TILE]);
        });
        if (last_key > last_seen || first_key < stage.stats[STEP_TILES - 1].first[TILE - 1]) {
            for_each_score([&](int m, int n, int e, int j, int i) {
                if (first_key + j > last_seen + i || first_key + j < stage.stats[n].first[i - n * TILE]) weights[m][n][e] = 0;
            });
        }
        if (DV) add_weighted(value_sums, weights, stage.pair.valued);
        if (!DK) return;
        Scores dweights;
        score(dweights, s.own.valued, warp, stage.pair.valued);
        for_each_score([&](int m, int n, int e, int, int i) { weights[m][n][e] *= dweights[m][n][e] - stage.stats[n].delta[i - n * TILE]; });
        add_weighted(key_sums, weights, stage.pair.keyed);
    });
    if (DK) store_gradient(dk.from(key_base + first_key, kv_head * KEY_DIM), key_sums, scale, sizes.keys - first_key);
    if (DV) store_gradient(dv.from(key_base + first_key, kv_head * VALUE_DIM), value_sums, 1, sizes.keys - first_key);
}
