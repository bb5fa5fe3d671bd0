// dV = Wᵀ dO and dK = scale · (W∘(dO Vᵀ - Δ))ᵀ Q, with W the softmax.
// Contract: `stats` comes from `hopper_attention_dq`; outputs alias no input. With ACCUMULATE they are f32, and are
//           added to.
// Layout:   as in hopper_attention.cu.
// Tiling:   see hopper_attention_producer.cuh and hopper_attention_consumer.cuh; a work tile owns keys, and streams the
//           queries of all heads that share them, or of one of HEAD_SPLITS parts of those.
// Why:      each output has one writer. Where both gradients do not fit in registers, each gets a launch of its own.
#include "hopper_attention_consumer.cuh"

KERNEL(THREADS, 1) hopper_attention_dkv(MAP_PARAMETER q, MAP_PARAMETER k, MAP_PARAMETER v, MAP_PARAMETER d_o,
                                        TileScheduler scheduler, TileCounter* tile_counter, Sizes sizes,
                                        const int* positions, Matrix<Result> dk, Matrix<Result> dv,
                                        const QueryStats* stats, int tiles, float scale) {
    for_each_work_tile({k, v, q, d_o, scheduler, tile_counter, sizes, positions, stats, tiles},
                       [&](Consumer& consumer, const WorkTile& work) {
                           const Keys keys = {work.sequence, work.head, consumer.first_of_warp(work), sizes};
                           Accumulator dk_acc[1][KEY_TILES] = {};
                           Accumulator dv_acc[1][VALUE_TILES] = {};
                           Scores weights, gradients;
                           Rounded rounded_weights, dscores;

                           const auto score = [&](auto step) {
                               step.start_scores(weights);
                               if constexpr (DK) step.start_weight_gradients(gradients);
                           };
                           const auto weigh = [&](auto step) {
                               step.finish_scores(weights);
                               keys.weigh(weights, step.token, step.stats(), scale);
                               step.fence_softmax(weights);
                               if (!DK) return step.release_keyed();
                               step.finish_weight_gradients(gradients);
                               if (!DV) step.release_valued();
                               keys.backward(gradients, weights, step.stats());
                           };
                           const auto round = [&] {
                               if (DV) rounded_weights = weights;
                               if (DK) dscores = gradients;
                           };
                           const auto add = [&](auto step) {
                               if (DV) step.start_adding_valued(dv_acc, rounded_weights);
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
                           consumer.mainloop(work, consumer.steps_for_keys(work, {sizes, positions, work.sequence}),
                                             score, weigh, round, add, end);
                           if (DK) keys.store(dk, dk_acc, scale);
                           if (DV) keys.store(dv, dv_acc, 1);
                       });
}
