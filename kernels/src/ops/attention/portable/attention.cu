// o = softmax(scale q kᵀ) v, and each query's log-sum-exp.
// Contract: outputs alias no input. With ACCUMULATE, o is f32, and both hold a result that is extended to these keys.
// Tiling:   see attention.cuh and portable_attention_mainloop.cuh; a block owns queries.
// Why:      the scores never leave the registers, so memory is linear in the length.
#include "portable_attention_mainloop.cuh"

KERNEL(THREADS, RESIDENT) attention(Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const bf16> v, Sizes sizes,
                                    const int* positions, Matrix<Result> o, Matrix<float> lse, float scale) {
    Memory<Owned<KEY_DIM>, Pair<Streamed>> s;
    const QueryBlock block({HEADS, sizes.queries}, sizes, positions);
    s.own.fetch(q.from(block.token, block.queries.head * KEY_DIM), sizes.queries - block.first);

    OnlineSoftmax softmax(block.queries, o, lse);
    block.for_each_step(s.stages, s.own, k, v, [&](Scores& scores, const Pair<Streamed>& stage) {
        softmax.weigh(scores, scale);
        softmax.rescale_output();
        add_weighted(softmax.out, scores, stage.valued);
        if (SPLIT_WEIGHTS) {
            keep_remainders(scores);
            add_weighted(softmax.out, scores, stage.valued);
        }
    });
    softmax.store(block.queries, o, lse);
}
