// dV = Wᵀ dO and dK = scale · dSᵀ Q, with W the softmax and dS = W∘(dO Vᵀ - Δ). With STORES_DS it also stores dS.
// Contract: `stats` comes from `hopper_attention_dq` or `attention_stats`; outputs alias no input. With ACCUMULATE they
//           are f32, and are added to.
// Layout:   as in hopper_attention.cu.
// Tiling:   see hopper_attention_producer.cuh and hopper_attention_consumer.cuh; a work tile owns keys, and streams the
//           queries of all heads that share them, or of one of HEAD_SPLITS parts of those.
// Why:      each output has one writer. Where both gradients do not fit in registers, each gets a launch of its own.
#include "hopper_attention_consumer.cuh"

constexpr bool DS = DK || STORES_DS;

KERNEL(THREADS, 1) hopper_attention_dkv(MAP_PARAMETER q, MAP_PARAMETER k, MAP_PARAMETER v, MAP_PARAMETER d_o,
                                        TileScheduler scheduler, TileCounter* tile_counter, Sizes sizes,
                                        const int* positions, Matrix<Result> dk, Matrix<Result> dv,
                                        const QueryStats* stats, int tiles, float scale, DsBlock* ds_blocks) {
    const Producer producer = {k, v, q, d_o, scheduler, tile_counter, sizes, positions, stats, tiles};
    for_each_work_tile(producer, [&](Consumer& consumer, const WorkTile& work) {
        const Keys keys = {work.sequence, work.head, consumer.first_of_warp(work), sizes};
        const StoredDs ds = scheduler.stored_ds(ds_blocks, sizes);
        Accumulator dk_acc[1][KEY_TILES] = {};
        Accumulator dv_acc[1][VALUE_TILES] = {};
        Scores weights, gradients;
        Rounded rounded_weights, dscores;
        int common_key;  // Read ahead of the GEMMs, beside which shared memory is slow to answer.

        const auto score = [&](auto step) {
            common_key = Keys::first_common_key(step.stats());
            step.start_scores(weights);
            if constexpr (DS) step.start_weight_gradients(gradients);
        };
        const auto weigh = [&](auto step) {
            step.finish_scores(weights);
            keys.apply_mask(weights, step.token, common_key, step.stats());
            Keys::weigh(weights, step.stats(), scale);
            step.fence_softmax(weights);
            if (DS) {
                step.finish_weight_gradients(gradients);
                if (!DV) step.release_valued();
                Keys::backward(gradients, weights, step.stats());
            }
            if (!DK) step.release_keyed();
        };
        const auto round = [&] {
            if (DV) rounded_weights = weights;
            if (DS) dscores = gradients;
        };
        const auto add = [&](auto step) {
            if (DV) step.start_adding_valued(dv_acc, rounded_weights);
            if (STORES_DS)
                ds.store(work.sequence, step.head, consumer.first_of_warpgroup(work), step.token, dscores.tiles);
            if (DK) step.start_adding_keyed(dk_acc, dscores);
        };
        const auto end = [&](auto step) {
            if (DV) {
                wgmma_wait_for<DK>(dv_acc);
                step.release_valued();
            }
            if (DK) {
                wgmma_wait_for<0>(dk_acc);
                step.release_keyed();
            }
        };
        consumer.mainloop(work, consumer.steps_for_keys(work, {sizes, positions, work.sequence}), score, weigh, round,
                          add, end);
        if (DK) keys.store(dk, dk_acc, scale);
        if (DV) keys.store(dv, dv_acc, 1);
    });
}
