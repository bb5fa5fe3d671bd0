// o = softmax(scale q kᵀ) v, and each query's log-sum-exp.
// Contract: outputs alias no input. With ACCUMULATE, o is f32, and both hold a result that is extended to these keys.
// Layout:   q, k and v come as tensor maps of [sequence, token, head, channel], whose boxes are a work tile's or a
//           step's tokens.
// Tiling:   see hopper_attention_producer.cuh and hopper_attention_consumer.cuh; a work tile owns queries.
// Why:      only wgmma reaches the tensor cores' full rate, and it reads k and v once for four warps.
#include "attention_queries.cuh"
#include "hopper_attention_consumer.cuh"

KERNEL(THREADS, 1) hopper_attention(MAP_PARAMETER q, MAP_PARAMETER k, MAP_PARAMETER v, TileScheduler scheduler,
                                    TileCounter* tile_counter, Sizes sizes, const int* positions, Matrix<Result> o,
                                    Matrix<float> lse, float scale) {
    for_each_work_tile(
        {q, q, k, v, scheduler, tile_counter, sizes, positions}, [&](Consumer& consumer, const WorkTile& work) {
            const Queries queries = {
                work.sequence, work.head, consumer.first_of_warp(work), {sizes, positions, work.sequence}};
            OnlineSoftmax softmax(queries, o, lse);
            Scores scores;
            Rounded weights, remainders;

            const auto score = [&](auto step) { step.start_scores(scores); };
            const auto weigh = [&](auto step) {
                step.finish_scores(scores);
                step.release_keyed();
                queries.apply_mask(scores, step.token);
                softmax.weigh(scores, scale);
                if (OVERLAP) step.fence_softmax(scores);
            };
            const auto round = [&] {
                weights = scores;
                softmax.rescale_output();
                if (SPLIT_WEIGHTS) {
                    keep_remainders(scores);
                    remainders = scores;
                }
            };
            const auto add = [&](auto step) {
                step.start_adding_valued(softmax.out, weights);
                if (SPLIT_WEIGHTS) step.start_adding_valued(softmax.out, remainders);
            };
            const auto end = [&](auto step) {
                wgmma_wait_for<0>(softmax.out);
                step.release_valued();
            };
            consumer.mainloop(work, consumer.steps_for_queries(work, queries.mask), score, weigh, round, add, end);
            softmax.store(queries, o, lse);
        });
}
