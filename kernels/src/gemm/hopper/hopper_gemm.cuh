// The Hopper GEMM: bf16 or FP8, dense or grouped by expert, with an epilogue. It assigns the warps their roles.
// Contract: the same arguments give the same bits. Only a split of K waits for another cluster, and that one is
//           running.
// Tiling:   warpgroup 0 has the TMA producer and the tile scheduler; 1 and 2 run wgmma; any others run the epilogue.
//
// An `Output` takes the consumers' accumulators. It has:
//   WARPGROUPS                              how many warpgroups of its own it runs
//   PRODUCER_REGISTERS, CONSUMER_REGISTERS  what those leave each thread of the other warpgroups
//   Shared, BUFFER_BYTES                    its shared memory, with `init()`. The main loop's stages take the rest.
//   take(shared, acc, tile, count, warp)    for a consumer warp, whose `count`th tile is done
//   run(shared, scheduler, warp)            for each of its own warps
//   ORDERS_SPLITS, order_splits(shared, scheduler)  for one more thread, if it takes a split K
#pragma once
#include "hopper_mainloop.cuh"

// A GEMM kernel's first parameters, as `launch.rs` gives them. An FP8 operand's values are its bytes times its
// scale.
#define GEMM_PARAMETERS                                                                            \
    MAP_PARAMETER a, MAP_PARAMETER b, const __grid_constant__ Problem problem, const int *offsets, \
        TileCounter *counter, const float *a_scale, const float *b_scale
#define GEMM_ARGUMENTS a, b, problem, offsets, counter, a_scale, b_scale

constexpr int BARRIER_BYTES = 2048;
constexpr int stages_beside(int buffer_bytes) { return (SHARED_BYTES - BARRIER_BYTES - buffer_bytes) / sizeof(Stage); }

template <class Output> struct GemmShared {
    Mainloop<stages_beside(Output::BUFFER_BYTES)> mainloop;
    typename Output::Shared output;
    TileScheduler scheduler;
};

template <class Output> void run_producer(GemmShared<Output>& shared, const TensorMap& a, const TensorMap& b) {
    constexpr int STEPS_TO_SCHEDULE = 8;  // About the time that the scheduler needs for a tile.
    for (u32 count = 0, first = 0;; count++) {
        const WorkTile tile = shared.scheduler.next_in_thread(count);
        if (tile.steps == 0) return;
        UNROLL_BY(1) for (int step = 0; step < tile.steps; step++) {
            if (step == greater(tile.steps - STEPS_TO_SCHEDULE, 0)) shared.scheduler.request_next();
            shared.mainloop.load(a, b, tile, tile.k_first() + step * BLOCK_K, first + step);
        }
        first += tile.steps;
    }
}

// A consumer reads its next tile before it hands over the present one. The scheduler can publish that, since it has
// slots for several, and the producer has asked for it.
template <class Output> void run_consumer(GemmShared<Output>& shared, const Output& output, float scale, int warp) {
    shared.mainloop.start_ping_pong(warp);
    WorkTile next = shared.scheduler.next_in_warp(0);
    for (u32 count = 0, first = 0; next.steps > 0; count++) {
        const WorkTile tile = next;
        Accumulator acc[N_TILES];
        shared.mainloop.mma(acc, tile, first, warp, [&] { next = shared.scheduler.next_in_warp(count + 1); });
        first += tile.steps;
        if constexpr (FP8) {
            UNROLL for (int t = 0; t < N_TILES; t++) acc[t] =
                generate([&](int e, int, int) { return acc[t][e] * scale; });
        }
        output.take(shared.output, acc, tile, count, warp);
    }
}

template <class Output> void run_gemm(const TensorMap& a, const TensorMap& b, const Problem& problem,
                                      const int* offsets, TileCounter* counter, const float* a_scale,
                                      const float* b_scale, const Output& output) {
    static_assert(THREADS == (3 + Output::WARPGROUPS) * WARPGROUP);
    auto& shared = swizzled_memory<GemmShared<Output>, SHARED_BYTES>();
    if (threadIdx.x == 0) {
        shared.mainloop.pipeline.init(MMA_WARPS);
        shared.scheduler.init(1 + Output::ORDERS_SPLITS + MMA_WARPS + Output::WARPGROUPS * WARPGROUP_WARPS);
        shared.output.init();
        fence_proxy_async();
    }
    cluster_sync();
    const int warp = uniform_warp();
    if (warp < WARPGROUP_WARPS) {
        setmaxnreg_dec<Output::PRODUCER_REGISTERS>();
        if (warp == 0 && elect_one()) run_producer(shared, a, b);
        if (warp == 1 && cluster_ctarank() == 0 && elect_one()) shared.scheduler.run(problem, offsets, counter);
        if constexpr (Output::ORDERS_SPLITS) {
            if (warp == 2 && elect_one()) output.order_splits(shared.output, shared.scheduler);
        }
    } else if (warp < WARPGROUP_WARPS + MMA_WARPS) {
        setmaxnreg_inc<Output::CONSUMER_REGISTERS>();
        run_consumer(shared, output, FP8 ? *a_scale * *b_scale : 1, warp - WARPGROUP_WARPS);
    } else if constexpr (Output::WARPGROUPS > 0) {
        output.run(shared.output, shared.scheduler, warp - WARPGROUP_WARPS - MMA_WARPS);
    }
    __syncwarp();
    cluster_sync();
}
