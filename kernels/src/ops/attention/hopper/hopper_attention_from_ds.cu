// dQ = scale · dS K, or with DK, dK = scale · dSᵀ Q, from the dS that `hopper_attention_dkv` has stored.
// Contract: `keyed` is k for dQ, and q for dK. The launch has the query heads of the one that stored dS, and with DK
//           its work tiles too.
// Layout:   as in hopper_attention.cu and hopper_attention_ds.cuh.
// Tiling:   see hopper_attention_producer.cuh and hopper_attention_consumer.cuh; a step is one block of dS.
// Why:      bandwidth-bound, at 2 bytes for each score. For wide heads, recomputing dS takes longer.
#include "hopper_attention_consumer.cuh"

static_assert(STEP == WGMMA_M);

KERNEL(THREADS, 1) hopper_attention_from_ds(MAP_PARAMETER keyed, TileScheduler scheduler, TileCounter* tile_counter,
                                            Sizes sizes, const int* positions, Matrix<Result> gradient, float scale,
                                            DsBlock* ds_blocks) {
    const TensorMap& unused = keyed;
    Producer producer = {unused, unused, keyed, unused, scheduler, tile_counter, sizes, positions};
    producer.ds_blocks = ds_blocks;
    for_each_work_tile(producer, [&](Consumer& consumer, const WorkTile& work) {
        const Mask mask(sizes, positions, work.sequence);
        const int own_tile = consumer.warp % WARPGROUP_WARPS;
        Accumulator acc[1][KEY_TILES] = {};
        Rounded dscores;

        const auto load = [&](auto step) {
            const DsBlock& block = step.ds();
            UNROLL for (int n = 0; n < STEP_TILES; n++) {
                dscores.tiles[n] = DK ? block.get(n, own_tile) : transposed(block.get(own_tile, n));
            }
        };
        const auto add = [&](auto step) { step.start_adding_keyed(acc, dscores); };
        const auto end = [&](auto step) {
            step.release_valued();
            wgmma_wait_for<0>(acc);
            step.release_keyed();
        };
        const Range needed = DK ? consumer.steps_for_keys(work, mask) : consumer.steps_for_queries(work, mask);
        consumer.mainloop(work, needed, [](auto) {}, load, [] {}, add, end);
        const int first = consumer.first_of_warp(work);
        store_gradient(gradient.from(i64(work.sequence) * sizes.queries + first, work.head * KEY_DIM), acc, scale,
                       sizes.queries - first);
    });
}
