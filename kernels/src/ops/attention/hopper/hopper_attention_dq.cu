// dQ = scale · (W∘(dO Vᵀ - Δ)) K, with W the softmax. Also fills `stats`, which has `tiles` entries per sequence and
// head.
// Contract: outputs alias no input. With ACCUMULATE, dq is f32, and is added to. The work tiles cover every tile of
//           `stats`.
// Layout:   as in hopper_attention.cu. dO comes both as a tensor map and as a matrix, for Δ.
// Tiling:   see hopper_attention_producer.cuh and hopper_attention_consumer.cuh; a work tile owns queries.
// Why:      a kernel of its own repeats two GEMMs, but no sum then needs atomics, nor any block another's result.
#include "attention_queries.cuh"
#include "hopper_attention_consumer.cuh"

KERNEL(THREADS, 1) hopper_attention_dq(MAP_PARAMETER q, MAP_PARAMETER k, MAP_PARAMETER v, MAP_PARAMETER d_o_map,
                                       TileScheduler scheduler, TileCounter* tile_counter, Sizes sizes,
                                       const int* positions, Matrix<const bf16> o, Matrix<const float> all_lse,
                                       Matrix<const bf16> d_o, Matrix<Result> dq, QueryStats* stats, int tiles,
                                       float scale) {
    for_each_work_tile(
        {q, d_o_map, k, v, scheduler, tile_counter, sizes, positions}, [&](Consumer& consumer, const WorkTile& work) {
            const Queries queries = {
                work.sequence, work.head, consumer.first_of_warp(work), {sizes, positions, work.sequence}};
            const BackwardSoftmax softmax(queries, o, all_lse, d_o);
            softmax.store(queries, stats, tiles);
            Accumulator acc[1][KEY_TILES] = {};
            Scores weights, gradients;
            Rounded dscores;

            const auto score = [&](auto step) {
                step.start_scores(weights);
                step.start_weight_gradients(gradients);
            };
            const auto weigh = [&](auto step) {
                step.finish_scores(weights);
                queries.apply_mask(weights, step.token);
                softmax.weigh(weights, scale);
                if (!OVERLAP) step.fence_softmax(weights);
                step.finish_weight_gradients(gradients);
                step.release_valued();
                softmax.backward(gradients, weights);
                if (OVERLAP) step.fence_softmax(gradients);
            };
            const auto round = [&] { dscores = gradients; };
            const auto add = [&](auto step) { step.start_adding_keyed(acc, dscores); };
            const auto end = [&](auto step) {
                wgmma_wait_for<0>(acc);
                step.release_keyed();
            };
            consumer.mainloop(work, consumer.steps_for_queries(work, queries.mask), score, weigh, round, add, end);
            store_gradient(queries.part(dq, KEY_DIM), acc, scale, queries.valid());
        });
}
