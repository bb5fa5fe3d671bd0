// `grouped.cu` for Hopper: the products of all experts in one launch, by `wgmma` and the copy engine.
// Contract: PASS is 0 for out = a bᵀ and 1 for out = a b, where b is stacked, and 2 for out += aᵀ b, where out is.
//           One copy adds to each element of that out, so there is no order to vary.
// Layout:   the maps are those of `ragged_tensor_map` and `stacked_tensor_map`, so no copy reaches another expert's
//           rows.
// Tiling:   a job of `hopper_product.cuh` lies within one expert. Blocks draw jobs from a counter, as in
//           `hopper_attention_producer.cuh`. Neighbouring jobs share an expert, and so the cache.
// Why:      only wgmma reaches the tensor cores' full rate.
#include "grouped.cuh"
#include "hopper_product.cuh"

constexpr bool STACKS_OUT = PASS == 2, A_DOWN = STACKS_OUT, B_DOWN = PASS > 0;

// Where a box starts among a map's rows.
struct Place {
    int y, z, w;
};

// From `row` on, in a run that ends at `end`, as `ragged_tensor_map` explains.
Place in_run(int row, int end) { return {(1 << 30) - (end - row), end, 1 << 30}; }
Place in_stack(int row, int expert) { return {row, expert, 0}; }

struct Job {
    int expert, first, end;  // Whose rows.
    int top, left;           // The corner in `out`.
    int steps;               // With none, the job is idle.

    bool exists() const { return steps >= 0; }
    bool reaches(int row, const Sizes& sizes) const { return top + row < (STACKS_OUT ? sizes.a_cols : end); }
    Place out_at(int row) const { return STACKS_OUT ? in_stack(top + row, expert) : in_run(top + row, end); }
};

Job job_of(u32 ticket, const int* offsets, const Sizes& sizes) {
    const Corner corner = corner_of<JOB_COLS>(ticket, sizes);
    const Band band = STACKS_OUT ? band_of_stack<JOB_ROWS>(corner.band, sizes)
                                 : band_of_rows<JOB_ROWS>(corner.band, offsets, sizes.experts);
    const int first = offsets[band.expert], end = offsets[band.expert + 1];
    const int depth = STACKS_OUT ? end - first : band.row < end ? sizes.a_cols : 0;
    return {band.expert, first, end, band.row, corner.col, (depth + DEPTH - 1) / DEPTH};
}

constexpr int STAGES = 4, JOB_SLOTS = 2, SLABS = 2, SLAB_TILES = STACKS_OUT ? 2 : 4;
using OutBox = Slab<8>;

struct Shared {
    Stage stages[STAGES];
    OutBox slabs[WARPS][SLABS];
    Job jobs[JOB_SLOTS];
    Pipeline<STAGES, false> stage_pipeline;
    Pipeline<JOB_SLOTS, true> job_pipeline;
};

// ---- The producer: one thread, which runs ahead.

void fetch(Stage& stage, const TensorMap& a, const TensorMap& b, const Job& job, int term, Mbarrier& barrier) {
    const auto copy = [&](Box& box, const TensorMap& map, int col, Place at) {
        tma_load(&box, map, col, at.y, at.z, at.w, barrier);
    };
    const Place terms = STACKS_OUT ? in_run(job.first + term, job.end) : in_stack(term, job.expert);
    UNROLL for (int i = 0; i < GROUPS; i++) {
        const int row = job.top + i * WGMMA_M;
        copy(stage.a[i], a, A_DOWN ? row : term, A_DOWN ? terms : in_run(row, job.end));
    }
    UNROLL for (int i = 0; i < JOB_COLS / PANEL; i++) {
        const int col = job.left + i * PANEL;
        copy(stage.b[i], b, B_DOWN ? col : term, B_DOWN ? terms : in_stack(col, job.expert));
    }
}

void produce(Shared& s, const TensorMap& a, const TensorMap& b, const int* offsets, const Sizes& sizes, u32 jobs,
             u32 quota, u32* tickets) {
    for (u32 drawn = 0, n = 0;; drawn++) {
        const u32 ticket = drawn < quota ? atomicAdd(tickets, 1) : jobs;
        const Job job = ticket < jobs ? job_of(ticket, offsets, sizes) : Job{0, 0, 0, 0, 0, -1};
        s.job_pipeline.producer_acquire(drawn);
        s.jobs[drawn % JOB_SLOTS] = job;
        s.job_pipeline.producer_expect_tx(drawn, 0);
        if (!job.exists()) return;
        UNROLL_BY(1) for (int step = 0; step < job.steps; step++, n++) {
            s.stage_pipeline.producer_acquire(n);
            fetch(s.stages[n % STAGES], a, b, job, step * DEPTH, s.stage_pipeline.producer_expect_tx(n, sizeof(Stage)));
        }
    }
}

// ---- The warpgroups

void fill(OutBox& slab, const Accumulator* sums) {
    UNROLL for (int t = 0; t < SLAB_TILES; t++) {
        if constexpr (STACKS_OUT) {
            for_each([&](int e, int row, int col) {
                if (e % 2 == 0)
                    static_cast<float2*>(slab.at(row, 4 * t + col / 4))[col / 2 % 2] = {sums[t][e], sums[t][e + 1]};
            });
        } else {
            slab.put(t, sums[t]);
        }
    }
}

// A warp's rows go out slab by slab. The last ones travel during the next job.
void write(const Accumulator (&sums)[TILES], OutBox (&slabs)[SLABS], const TensorMap& out, int left, Place at) {
    static_assert(TILES / SLAB_TILES % SLABS == 0);
    UNROLL for (int t = 0; t < TILES; t += SLAB_TILES) {
        OutBox& slab = slabs[t / SLAB_TILES % SLABS];
        tma_store_wait<SLABS - 1>();
        __syncwarp();
        fill(slab, sums + t), fence_proxy_async();
        __syncwarp();
        if (elect_one()) tma_store<STACKS_OUT>(out, left + t * TILE, at.y, at.z, at.w, &slab);
    }
}

void consume(Shared& s, const TensorMap& out, const Sizes& sizes, int warp) {
    const int group = warp / WARPGROUP_WARPS;
    for (u32 drawn = 0, n = 0;; drawn++) {
        s.job_pipeline.consumer_wait(drawn);
        const Job& slot = s.jobs[drawn % JOB_SLOTS];
        const Job job = {uniform(slot.expert), 0, uniform(slot.end), uniform(slot.top), uniform(slot.left),
                         uniform(slot.steps)};
        s.job_pipeline.consumer_release(drawn);
        if (!job.exists()) return tma_store_wait<0>();
        if (job.steps > 0 && job.reaches(group * WGMMA_M, sizes)) {
            Accumulator sums[TILES];
            gemm_mainloop<A_DOWN, B_DOWN>(sums, s.stages, s.stage_pipeline, n, job.steps, group, [](int) {});
            write(sums, s.slabs[warp], out, job.left, job.out_at(warp * TILE));
        } else {
            UNROLL_BY(1)
            for (int step = 0; step < job.steps; step++)
                s.stage_pipeline.consumer_wait(n + step), s.stage_pipeline.consumer_release(n + step);
        }
        n += job.steps;
        __syncwarp();
    }
}

// A name for each pass, which profiles show.
#if PASS == 0
#define NAME grouped_linear
#elif PASS == 1
#define NAME grouped_input_grad
#else
#define NAME grouped_weight_grad
#endif

KERNEL((1 + GROUPS) * WARPGROUP, 1) NAME(MAP_PARAMETER a, MAP_PARAMETER b, MAP_PARAMETER out, const int* offsets,
                                         Sizes sizes, u32 jobs, u32 quota, u32* tickets) {
    Shared& s = swizzled_memory<Shared, SHARED_BYTES>();
    if (threadIdx.x == 0) s.stage_pipeline.init(WARPS), s.job_pipeline.init(WARPS), fence_proxy_async();
    __syncthreads();
    const int warp = uniform_warp();
    if (warp < WARPGROUP_WARPS) {
        setmaxnreg_dec<40>();
        if (warp == 0 && elect_one()) produce(s, a, b, offsets, sizes, jobs, quota, tickets);
    } else {
        setmaxnreg_inc<232>();
        consume(s, out, sizes, warp - WARPGROUP_WARPS);
    }
}
