// The main loop of the consumer warpgroups in attention's Hopper tier. Each owns 64 of a work tile's tokens.
//
// A step has three parts: the GEMMs that make scores, the softmax, and the GEMMs that add to the accumulators. The
// tensor cores stay busy because one warpgroup runs wgmma while another does its softmax (ping-pong), and with OVERLAP
// the two also overlap within a warpgroup.
#pragma once
#include "hopper_attention_producer.cuh"

constexpr int THREADS = (1 + CONSUMERS) * WARPGROUP;
// The producer's warpgroup gives the others nearly all of its registers.
constexpr int LAUNCH_REGISTERS = 512 / (1 + CONSUMERS) / 8 * 8;
constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 && !LOADS_DS ? 24 : 32;
constexpr int CONSUMER_REGISTERS = ((1 + CONSUMERS) * LAUNCH_REGISTERS - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8;
static_assert(!(OVERLAP && DV && OWNS_VALUED), "only one GEMM may lag behind the scores");

// Scores rounded to bf16, as a wgmma's A operand.
struct Rounded {
    Tile tiles[STEP_TILES];

    void operator=(const Scores& scores) {
        UNROLL for (int n = 0; n < STEP_TILES; n++) tiles[n] = rounded(scores[0][n]);
    }
};

// The block's nth step, from `token` on in `head`, as one warpgroup sees it. At least BEHIND wgmma groups were
// committed after those of its scores.
template <int BEHIND, class Memory = Shared> struct Step {
    Memory& s;
    u32 work_index, n;
    int warpgroup, token, head;

    void start_scores(Scores& scores) const {
        wgmma_ss(scores[0], s.own_keyed[work_index % WORK_SLOTS], warpgroup, s.keyed[n % STAGES]);
    }
    void start_weight_gradients(Scores& gradients) const {
        s.valued_pipeline.consumer_wait(n);
        wgmma_ss(gradients[0], s.own_valued[work_index % WORK_SLOTS], warpgroup, s.valued[n % STAGES]);
    }
    void finish_scores(Scores& scores) const { wgmma_wait_for<BEHIND + OWNS_VALUED>(scores); }
    void finish_weight_gradients(Scores& gradients) const { wgmma_wait_for<BEHIND>(gradients); }

    void start_adding_keyed(Accumulator (&acc)[1][KEY_TILES], Rounded& left) const {
        wgmma_rs(acc[0], left.tiles, s.keyed[n % STAGES]);
    }
    void start_adding_valued(Accumulator (&acc)[1][VALUE_TILES], Rounded& left) const {
        if (!OWNS_VALUED) s.valued_pipeline.consumer_wait(n);
        wgmma_rs(acc[0], left.tiles, s.valued[n % STAGES]);
    }

    const DsBlock& ds() const {
        s.valued_pipeline.consumer_wait(n);
        return s.valued[n % STAGES][warpgroup];
    }
    const auto& stats() const { return s.stats[n % STAGES]; }
    void release_keyed() const { s.keyed_pipeline.consumer_release(n); }
    void release_valued() const { s.valued_pipeline.consumer_release(n); }

    // Keeps the softmax of `scores` ahead of the next wgmma wait, which ptxas would otherwise hoist above it. ptxas
    // moves nothing across a branch, so this waits for the work tile again, which returns at once.
    void fence_softmax(Scores& scores) const {
        fence_operand(scores);
        s.work_pipeline.consumer_wait(work_index);
    }
};

struct Consumer {
    Shared& s;
    int warp;
    int warpgroup = warp / WARPGROUP_WARPS;
    u32 work_count = 0;  // The work tiles done so far.
    u32 steps = 0;       // The steps done so far.

    int first_of_warp(const WorkTile& work) const { return work.first + warp * TILE; }
    int first_of_warpgroup(const WorkTile& work) const { return work.first + warpgroup * WGMMA_M; }
    // The steps that this warpgroup needs, of a work tile that owns queries, or keys. The others lie beyond the causal
    // edge.
    Range steps_for_queries(const WorkTile& work, const Mask& mask) const {
        const Range keys = mask.keys_for(first_of_warpgroup(work), WGMMA_M);
        const int end = Range{work.start, keys.end}.steps();
        // The blocks of dS that lie before a document or a window were not written.
        return {LOADS_DS ? lesser(uniform(keys.start - work.start) / STEP, end) : 0, end};
    }
    Range steps_for_keys(const WorkTile& work, const Mask& mask) const {
        return {lesser((mask.first_query(first_of_warpgroup(work)) - work.start) / STEP * STREAMED_HEADS, work.steps),
                work.steps};
    }

    // For each `needed` step: `score` starts its first GEMMs, and `weigh` waits for them and does the softmax.
    // `round` makes the A operands, once the step before has no more use for them. `add` starts the second GEMMs, and
    // `end` waits for them. Between them, they must release the step's two matrices.
    template <class Score, class Weigh, class Round, class Add, class End>
    void mainloop(const WorkTile& work, Range needed, Score score, Weigh weigh, Round round, Add add, End end) {
        const auto begin = [&](auto step, auto also) {
            s.keyed_pipeline.consumer_wait(step.n);
            pingpong_sync();
            score(step);
            also();
            pingpong_arrive();
            weigh(step);
        };
        skip(needed.start);
        if (!OVERLAP) {
            UNROLL_BY(1) for (int i = needed.start; i < needed.end; i++, steps++) {
                const auto step = step_at<0>(steps, work.token_at(i), work.head_at(i));
                begin(step, [] {});
                round();
                add(step);
                end(step);
            }
        } else if (needed.start < needed.end) {
            // A step's second GEMMs run during the softmax of the next.
            begin(step_at<0>(steps++, work.token_at(needed.start)), [] {});
            round();
            UNROLL_BY(1) for (int i = needed.start + 1; i < needed.end; i++, steps++) {
                const auto before = step_at<0>(steps - 1);
                begin(step_at<1>(steps, work.token_at(i)), [&] { add(before); });
                end(before);
                round();
            }
            add(step_at<0>(steps - 1));
            end(step_at<0>(steps - 1));
        }
        s.work_pipeline.consumer_release(work_count++);
        skip(work.steps - needed.end);
    }

    template <int BEHIND> Step<BEHIND> step_at(u32 n, int token = 0, int head = 0) const {
        return {s, work_count, n, warpgroup, token, head};
    }

    void skip(int count) {
        UNROLL_BY(1) for (int i = 0; i < count; i++, steps++) {
            s.keyed_pipeline.consumer_wait(steps);
            s.keyed_pipeline.consumer_release(steps);
            pingpong_sync();
            pingpong_arrive();
            s.valued_pipeline.consumer_wait(steps);
            s.valued_pipeline.consumer_release(steps);
        }
    }

    // Ping-pong scheduling: two warpgroups alternate in starting their scores, or they would fall into step and leave
    // the tensor cores idle together. Three do better without.
    void pingpong_sync() const {
        if (CONSUMERS == 2) bar_sync(1 + warpgroup, 2 * WARPGROUP);
    }
    void pingpong_arrive() const {
        if (CONSUMERS == 2) bar_arrive(2 - warpgroup, 2 * WARPGROUP);
    }

    // The compiler must see that all lanes have the same work tile, to keep the addresses in uniform registers.
    WorkTile next_work() const {
        s.work_pipeline.consumer_wait(work_count);
        const WorkTile& work = s.work_tiles[work_count % WORK_SLOTS];
        return {uniform(work.sequence), uniform(work.head), uniform(work.first), uniform(work.start),
                uniform(work.steps)};
    }
};

// The whole of a kernel: the first warpgroup is the producer's, and for each work tile the others call
// `body(consumer, work)`, which must call `mainloop` once.
template <class Body> void for_each_work_tile(const Producer& producer, Body body) {
    Shared& s = swizzled_memory<Shared, SHARED_BYTES>();
    constexpr int WARPS = CONSUMERS * WARPGROUP_WARPS;
    if (threadIdx.x == 0) {
        s.work_pipeline.init(WARPS);
        s.keyed_pipeline.init(WARPS);
        s.valued_pipeline.init(WARPS);
        fence_proxy_async();
    }
    __syncthreads();
    const int warp = uniform_warp();
    if (warp < WARPGROUP_WARPS) {
        setmaxnreg_dec<PRODUCER_REGISTERS>();
        if (warp == 0 && elect_one()) producer.run(s);
    } else {
        setmaxnreg_inc<CONSUMER_REGISTERS>();
        Consumer consumer = {s, warp - WARPGROUP_WARPS};
        if (consumer.warpgroup == 1) consumer.pingpong_arrive();
        for (;;) {
            const WorkTile work = consumer.next_work();
            if (!work.exists()) break;
            body(consumer, work);
            __syncwarp();  // The compiler must see that the lanes meet again after their stores.
        }
        if (consumer.warpgroup == 0) consumer.pingpong_sync();  // No barrier is left half full.
    }
}
