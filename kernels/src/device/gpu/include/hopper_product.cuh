// The loop of a plain matrix product on Hopper. A job is 128 x 256 results, the most whose sums fit the registers.
// Each of two warpgroups makes 64 of its rows, with all their terms in order.
#pragma once
#include "hopper_warpgroup.cuh"

constexpr int GROUPS = JOB_ROWS / WGMMA_M, WARPS = GROUPS * WARPGROUP_WARPS, DEPTH = PANEL, TILES = JOB_COLS / TILE;

// A step's operands, in boxes. Those of b, side by side or one below another, make one operand.
using Box = Swizzled<PANEL, PANEL>;
struct Stage {
    Box a[GROUPS], b[JOB_COLS / PANEL];
};

// A warp's rows of the result, on their way out. Its 16-byte pieces lie as in `Swizzled`.
template <int PIECES> struct alignas(1024) Slab {
    uint4 pieces[TILE][PIECES];

    void* at(int row, int piece) { return &pieces[row][piece ^ row % 8]; }
    void put(int tile, const Accumulator& sums) {
        stmatrix(at(lane() % TILE, 2 * tile + lane() / TILE), rounded(sums).quarters);
    }
};

// Adds up a job's steps, the first of which is the block's nth, and calls `meanwhile(step)` while each runs.
// The terms of an operand run along its rows, or DOWN them.
template <bool A_DOWN, bool B_DOWN, int STAGES, class StagePipeline, class Meanwhile>
void gemm_mainloop(Accumulator (&sums)[TILES], const Stage (&stages)[STAGES], StagePipeline& stage_pipeline, u32 n,
                   int steps, int group, Meanwhile meanwhile) {
    mark_undefined(sums);
    UNROLL_BY(1) for (int step = 0; step < steps; step++, n++) {
        const Stage& stage = stages[n % STAGES];
        stage_pipeline.consumer_wait(n);
        wgmma_fence();
        UNROLL for (int term = 0; term < DEPTH; term += TILE) {
            const u64 a = A_DOWN ? stage.a[group].descriptor(term, 0) : stage.a[group].descriptor(0, term);
            wgmma_m64n256k16<A_DOWN, B_DOWN>(
                sums, a, B_DOWN ? stage.b[0].descriptor(term, 0) : stage.b[0].descriptor(0, term), step + term > 0);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (step > 0) stage_pipeline.consumer_release(n - 1);
        meanwhile(step);
    }
    wgmma_wait_for<0>(sums);
    stage_pipeline.consumer_release(n - 1);
}
