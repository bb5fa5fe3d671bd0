// How the Hopper tier's warpgroups walk through a job. Each owns 64 of its tokens.
//
// A step has three parts: products that make scores, arithmetic on those, and products that add to the sums. The tensor
// cores stay busy because one warpgroup multiplies while another does its arithmetic, and with OVERLAP also within a
// warpgroup.
#pragma once
#include "hopper_attention_producer.cuh"

constexpr int THREADS = (1 + GROUPS) * WARPGROUP;
// The producer's warpgroup gives the others nearly all of its registers.
constexpr int PRODUCER_REGISTERS = GROUPS == 2 ? 24 : 32, GROUP_REGISTERS = (512 - PRODUCER_REGISTERS) / GROUPS / 8 * 8;
static_assert(!(OVERLAP && DK && DV), "only one product may lag behind the scores");

// Scores as a product's left operand.
struct Rounded {
    Tile tiles[STEP_TILES];

    void operator=(const Scores& scores) {
        UNROLL for (int n = 0; n < STEP_TILES; n++) tiles[n] = rounded(scores[0][n]);
    }
};

// The block's nth step, from `token` on, as one warpgroup sees it. At least BEHIND batches were started after those of
// its scores.
template <int BEHIND, class Memory = Shared> struct Step {
    Memory& s;
    u32 job, n;
    int group, token;

    void start_scores(Scores& scores) const {
        wgmma_ss(scores[0], s.own_keyed[job % JOB_SLOTS], group, s.keyed[n % STAGES]);
    }
    void start_weight_gradients(Scores& gradients) const {
        s.valued_pipeline.consumer_wait(n);
        wgmma_ss(gradients[0], s.own_valued[job % JOB_SLOTS], group, s.valued[n % STAGES]);
    }
    void finish_scores(Scores& scores) const { wgmma_wait_for<BEHIND + OWNS_VALUED>(scores); }
    void finish_weight_gradients(Scores& gradients) const { wgmma_wait_for<BEHIND>(gradients); }

    void start_adding_keyed(Accumulator (&sums)[1][KEY_TILES], Rounded& left) const {
        wgmma_rs(sums[0], left.tiles, s.keyed[n % STAGES]);
    }
    void start_adding_valued(Accumulator (&sums)[1][VALUE_TILES], Rounded& left) const {
        if (!OWNS_VALUED) s.valued_pipeline.consumer_wait(n);
        wgmma_rs(sums[0], left.tiles, s.valued[n % STAGES]);
    }

    const auto& stats() const { return s.stats[n % STAGES]; }
    void release_keyed() const { s.keyed_pipeline.consumer_release(n); }
    void release_valued() const { s.valued_pipeline.consumer_release(n); }

    // Keeps the arithmetic on `scores` ahead of the next wait for a product, which the assembler would move before it.
    // It moves nothing over a branch, so this awaits the job again, which has long come.
    void settle(Scores& scores) const { fence_operand(scores), s.job_pipeline.consumer_wait(job); }
};

struct Consumer {
    Shared& s;
    int warp, group = warp / WARPGROUP_WARPS;
    u32 jobs = 0, steps = 0;  // Done so far.

    int first_of_warp(const Job& job) const { return job.first + warp * TILE; }
    int first_of_group(const Job& job) const { return job.first + group * WGMMA_M; }
    // The steps that this warpgroup needs, of a job that owns queries, or keys. The others lie beyond the causal edge.
    Range steps_for_queries(const Job& job, const Mask& mask) const {
        return {0, Range{job.start, mask.keys_for(first_of_group(job), WGMMA_M).end}.steps()};
    }
    Range steps_for_keys(const Job& job, const Mask& mask) const {
        return {lesser((mask.first_query(first_of_group(job)) - job.start) / STEP * SHARING, job.steps), job.steps};
    }

    // For each `needed` step: `score` starts its first products, and `weigh` finishes them and does the arithmetic.
    // `round` makes the left operands, once the step before has no more use for them. `add` starts the other products,
    // and `end` finishes them. Between them, they must release the step's two matrices.
    template <class Score, class Weigh, class Round, class Add, class End>
    void walk(const Job& job, Range needed, Score score, Weigh weigh, Round round, Add add, End end) {
        const auto begin = [&](auto step, auto also) {
            s.keyed_pipeline.consumer_wait(step.n);
            take_turn(), score(step), also(), pass_turn();
            weigh(step);
        };
        skip(needed.start);
        if (!OVERLAP) {
            UNROLL_BY(1) for (int i = needed.start; i < needed.end; i++, steps++) {
                const auto step = step_at<0>(steps, job.token_at(i));
                begin(step, [] {}), round(), add(step), end(step);
            }
        } else if (needed.start < needed.end) {
            // A step's sums are added during the arithmetic of the next.
            begin(step_at<0>(steps++, job.token_at(needed.start)), [] {}), round();
            UNROLL_BY(1) for (int i = needed.start + 1; i < needed.end; i++, steps++) {
                const auto before = step_at<0>(steps - 1);
                begin(step_at<1>(steps, job.token_at(i)), [&] { add(before); });
                end(before), round();
            }
            add(step_at<0>(steps - 1)), end(step_at<0>(steps - 1));
        }
        s.job_pipeline.consumer_release(jobs++);
        skip(job.steps - needed.end);
    }

    template <int BEHIND> Step<BEHIND> step_at(u32 n, int token = 0) const { return {s, jobs, n, group, token}; }

    void skip(int count) {
        UNROLL_BY(1) for (int i = 0; i < count; i++, steps++) {
            s.keyed_pipeline.consumer_wait(steps), s.keyed_pipeline.consumer_release(steps);
            take_turn(), pass_turn();
            s.valued_pipeline.consumer_wait(steps), s.valued_pipeline.consumer_release(steps);
        }
    }

    // Two warpgroups start their scores in turn, or they would fall into step and leave the tensor cores idle together.
    // Three do better without.
    void take_turn() const {
        if (GROUPS == 2) bar_sync(1 + group, 2 * WARPGROUP);
    }
    void pass_turn() const {
        if (GROUPS == 2) bar_arrive(2 - group, 2 * WARPGROUP);
    }

    // The compiler must see that all lanes have the same job, to keep the addresses in the warp's common registers.
    Job next_job() const {
        s.job_pipeline.consumer_wait(jobs);
        const Job& job = s.jobs[jobs % JOB_SLOTS];
        return {uniform(job.sequence), uniform(job.head), uniform(job.first), uniform(job.start), uniform(job.steps)};
    }
};

// The whole of a kernel: every warpgroup but the first calls `work(consumer, job)`, which must call `walk` once.
template <class Work> void for_each_job(const Producer& producer, Work work) {
    Shared& s = swizzled_memory<Shared, SHARED_BYTES>();
    constexpr int WARPS = GROUPS * WARPGROUP_WARPS;
    if (threadIdx.x == 0)
        s.job_pipeline.init(WARPS), s.keyed_pipeline.init(WARPS), s.valued_pipeline.init(WARPS), fence_proxy_async();
    __syncthreads();
    const int warp = uniform_warp();
    if (warp < WARPGROUP_WARPS) {
        setmaxnreg_dec<PRODUCER_REGISTERS>();
        if (warp == 0 && elect_one()) producer.run(s);
    } else {
        setmaxnreg_inc<GROUP_REGISTERS>();
        Consumer consumer = {s, warp - WARPGROUP_WARPS};
        if (consumer.group == 1) consumer.pass_turn();
        for (;;) {
            const Job job = consumer.next_job();
            if (!job.exists()) break;
            work(consumer, job);
            __syncwarp();  // The compiler must see that the lanes meet again after their stores.
        }
        if (consumer.group == 0) consumer.take_turn();  // No barrier is left half full.
    }
}
