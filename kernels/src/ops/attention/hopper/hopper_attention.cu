// o = softmax(scale q kᵀ) v, and each query's log-sum-exp.
// Contract: outputs alias no input. With ACCUMULATE, o is f32, and both hold a result that is extended to these keys.
// Layout:   q, k and v come as maps of [sequence, token, head, channel], whose boxes are a job's or a step's tokens.
// Tiling:   see hopper_attention_producer.cuh and hopper_attention_consumer.cuh; a job owns queries.
// Why:      only wgmma reaches the tensor cores' full rate, and it reads k and v once for four warps.
#include "attention_queries.cuh"
#include "hopper_attention_consumer.cuh"

KERNEL(THREADS, 1) hopper_attention(MAP_PARAMETER q, MAP_PARAMETER k, MAP_PARAMETER v, Schedule schedule, u32* tickets,
                                    Sizes sizes, const int* positions, Matrix<Result> o, Matrix<float> log_sum,
                                    float scale) {
    for_each_job({q, q, k, v, schedule, tickets, sizes, positions}, [&](Consumer& consumer, const Job& job) {
        const Queries queries = {job.sequence, job.head, consumer.first_of_warp(job), {sizes, positions, job.sequence}};
        Softmax softmax(queries, o, log_sum);
        Scores scores;
        Rounded weights, remainders;

        const auto score = [&](auto step) { step.start_scores(scores); };
        const auto weigh = [&](auto step) {
            step.finish_scores(scores), step.release_keyed();
            queries.hide(scores, step.token);
            softmax.weigh(scores, scale);
            if (OVERLAP) step.settle(scores);
        };
        const auto round = [&] {
            weights = scores, softmax.shrink_output();
            if (SPLIT_WEIGHTS) keep_remainders(scores), remainders = scores;
        };
        const auto add = [&](auto step) {
            step.start_adding_valued(softmax.out, weights);
            if (SPLIT_WEIGHTS) step.start_adding_valued(softmax.out, remainders);
        };
        const auto end = [&](auto step) { wgmma_wait_for<0>(softmax.out), step.release_valued(); };
        consumer.walk(job, consumer.steps_for_queries(job, queries.mask), score, weigh, round, add, end);
        softmax.store(queries, o, log_sum);
    });
}
