// dQ = scale · (W∘(dO Vᵀ - Δ)) K, with W the softmax. Also fills `stats`, which has `tiles` entries per sequence and
// head.
// Contract: outputs alias no input. With ACCUMULATE, dq is f32, and is added to.
// Tiling:   see attention.cuh and portable_attention_mainloop.cuh; a block owns queries.
// Why:      a kernel of its own repeats two GEMMs, but no sum then needs atomics.
#include "portable_attention_mainloop.cuh"

KERNEL(THREADS, RESIDENT) attention_dq(Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const bf16> v, Sizes sizes,
                                       const int* positions, Matrix<const bf16> o, Matrix<const float> all_lse,
                                       Matrix<const bf16> d_o, Matrix<Result> dq, QueryStats* stats, int tiles,
                                       float scale) {
    Memory<Pair<Owned>, Pair<Streamed>> s;
    const QueryBlock block({HEADS, sizes.queries}, sizes, positions);
    const Queries& queries = block.queries;
    s.own.fetch(q, d_o, block.token, queries.head, sizes.queries - block.first);
    const BackwardSoftmax softmax(queries, o, all_lse, d_o);
    softmax.store(queries, stats, tiles);

    Accumulator acc[OWN_TILES][KEY_TILES] = {};
    block.for_each_step(s.stages, s.own.keyed, k, v, [&](Scores& weights, const Pair<Streamed>& stage) {
        Scores gradients;
        score(gradients, s.own.valued, block.warp, stage.valued);
        softmax.weigh(weights, scale);
        softmax.backward(gradients, weights);
        add_weighted(acc, gradients, stage.keyed);
    });
    store_gradient(queries.part(dq, KEY_DIM), acc, scale, queries.valid());
}
