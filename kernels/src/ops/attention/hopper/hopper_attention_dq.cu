// dQ = scale · (W∘(dO Vᵀ - Δ)) K, with W the softmax. Also fills `stats`, which has `tiles` entries per sequence and
// head.
// Contract: outputs alias no input. With ACCUMULATE, dq is f32, and is added to. The jobs cover every tile of `stats`.
// Layout:   as in hopper_attention.cu. dO comes both as a map and as a matrix, for Δ.
// Tiling:   see hopper_attention_producer.cuh and hopper_attention_consumer.cuh; a job owns queries.
// Why:      a kernel of its own repeats two products, but no sum then needs atomics, nor any block another's result.
#include "attention_queries.cuh"
#include "hopper_attention_consumer.cuh"

KERNEL(THREADS, 1) hopper_attention_dq(MAP_PARAMETER q, MAP_PARAMETER k, MAP_PARAMETER v, MAP_PARAMETER d_o_map,
                                       Schedule schedule, u32* tickets, Sizes sizes, const int* positions,
                                       Matrix<const bf16> o, Matrix<const float> log_sums, Matrix<const bf16> d_o,
                                       Matrix<Result> dq, QueryStats* stats, int tiles, float scale) {
    for_each_job({q, d_o_map, k, v, schedule, tickets, sizes, positions}, [&](Consumer& consumer, const Job& job) {
        const Queries queries = {job.sequence, job.head, consumer.first_of_warp(job), {sizes, positions, job.sequence}};
        const KnownSoftmax softmax(queries, o, log_sums, d_o);
        softmax.store(queries, stats, tiles);
        Accumulator sums[1][KEY_TILES] = {};
        Scores weights, gradients;
        Rounded dscores;

        const auto score = [&](auto step) { step.start_scores(weights), step.start_weight_gradients(gradients); };
        const auto weigh = [&](auto step) {
            step.finish_scores(weights);
            queries.hide(weights, step.token);
            softmax.weigh(weights, scale);
            if (!OVERLAP) step.settle(weights);
            step.finish_weight_gradients(gradients), step.release_valued();
            softmax.backward(gradients, weights);
            if (OVERLAP) step.settle(gradients);
        };
        const auto round = [&] { dscores = gradients; };
        const auto add = [&](auto step) { step.start_adding_keyed(sums, dscores); };
        const auto end = [&](auto step) { wgmma_wait_for<0>(sums), step.release_keyed(); };
        consumer.walk(job, consumer.steps_for_queries(job, queries.mask), score, weigh, round, add, end);
        store_gradient(queries.part(dq, KEY_DIM), sums, scale, queries.valid());
    });
}
