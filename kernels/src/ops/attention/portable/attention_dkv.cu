// dV = Wᵀ dO and dK = scale · (W∘(dO Vᵀ - Δ))ᵀ Q, with W the softmax, for some keys of one key-value head.
// Contract: `stats` comes from `attention_dq`; outputs alias no input. With ACCUMULATE they are f32, and are added to.
// Tiling:   see attention.cuh. The block streams the queries that see its keys, head after head of those that share
//           them.
// Why:      each output has one writer. Where both gradients do not fit in registers, each gets a launch of its own.
#include "attention_keys.cuh"
#include "portable_attention_mainloop.cuh"

struct Stage {
    Pair<Streamed> pair;
    StepStats stats;
};

KERNEL(THREADS, RESIDENT) attention_dkv(Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const bf16> v,
                                        Matrix<const bf16> d_o, Sizes sizes, const int* positions, Matrix<Result> dk,
                                        Matrix<Result> dv, const QueryStats* stats, int tiles, float scale) {
    Memory<Pair<Owned>, Stage> s;
    const Place place(KV_HEADS, sizes.keys);
    const int first = place.index * BLOCK_TOKENS;
    const int warp = uniform_warp();
    const Keys keys = {place.sequence, place.head, first + warp * WARP_TOKENS, sizes};
    s.own.fetch(k, v, i64(keys.sequence) * sizes.keys + first, keys.head, sizes.keys - first);

    const Range all = Mask(sizes, positions, keys.sequence).queries_for(first, BLOCK_TOKENS).from_whole_step();
    const int per_head = all.steps();
    const auto query_at = [&](int step) { return all.start + (GQA_RATIO == 1 ? step : step % per_head) * STEP; };
    const auto fetch = [&](int step) {
        const int query = query_at(step);
        const int head = keys.head * GQA_RATIO + (GQA_RATIO == 1 ? 0 : step / per_head);
        s.stages[step % STAGES].pair.fetch(q, d_o, i64(keys.sequence) * sizes.queries + query, head,
                                           sizes.queries - query);
        copy_object<THREADS>(s.stages[step % STAGES].stats,
                             stats + stats_index(keys.sequence, head, query / TILE, tiles));
    };

    Accumulator dk_acc[OWN_TILES][KEY_TILES] = {};
    Accumulator dv_acc[OWN_TILES][VALUE_TILES] = {};
    pipeline<STAGES>(GQA_RATIO * per_head, fetch, [&](int step) {
        const Stage& stage = s.stages[step % STAGES];
        if (!keys.seen_by_step(query_at(step), stage.stats)) return;
        Scores weights, gradients;
        score(weights, s.own.keyed, warp, stage.pair.keyed);
        keys.apply_mask(weights, query_at(step), Keys::first_common_key(stage.stats), stage.stats);
        Keys::weigh(weights, stage.stats, scale);
        if (DV) add_weighted(dv_acc, weights, stage.pair.valued);
        if (!DK) return;
        score(gradients, s.own.valued, warp, stage.pair.valued);
        Keys::backward(gradients, weights, stage.stats);
        add_weighted(dk_acc, gradients, stage.pair.keyed);
    });
    if (DK) keys.store(dk, dk_acc, scale);
    if (DV) keys.store(dv, dv_acc, 1);
}
