// A product whose results, rounded to bf16, go to a `Finisher` and need never be stored.
//
// Each warp leaves its results in shared memory, and finishes them turn by turn while the tensor cores work on its next
// job. A cluster's blocks take rows below one another, so each fetches only its share of b. They wait for each other,
// but for no other cluster. Clusters draw jobs from a counter, and who draws a job changes no bit.
//
// A Finisher has:
//   B_DOWN                  whether the product is a b, and not a bᵀ
//   PARTS                   how many matrices are stacked in b. A job has the same columns of each.
//   read(row, col)          loads its other inputs for a vector, a turn before they are needed
//   expect(row, col)        learns of such a read some turns before
//   write(made, inputs, row, col)   gets a vector of each part. The whole warp calls it, also for places outside.
#pragma once
#include "hopper_product.cuh"

constexpr int STAGES = 3, JOB_SLOTS = 2, VECTOR = 8;
constexpr int AHEAD = 2;  // The turns from `expect` to `read`.

using Vector = Stored<bf16, VECTOR>;
using Results = Slab<JOB_COLS / VECTOR>;

// What passes through once should not push the factors out of the cache.
Vector fetch_once(const bf16* from) {
    Vector vector;
    ld_global_cs(vector.pairs, from);
    return vector;
}
void store_once(bf16* to, const Vector& vector) { st_global_cs(to, vector.pairs); }

struct alignas(8) Corner {
    int top, left;

    bool exists() const { return left >= 0; }
};

// A band is a cluster's rows. Jobs run down a party of `together` bands and then across, so those rows of a stay in the
// cache.
struct Sizes {
    int rows, cols, steps, together;

    bool has(int row, int col) const { return row < rows && col < cols; }
    u32 bands() const { return (rows + CLUSTER_BLOCKS * JOB_ROWS - 1) / (CLUSTER_BLOCKS * JOB_ROWS); }
    u32 across(int width) const { return (cols + width - 1) / width; }
    // That of the cluster's first block.
    Corner corner(u32 ticket, int width) const {
        if (ticket >= bands() * across(width)) return {0, -1};
        const u32 first = ticket / (together * across(width)) * together,
                  party = lesser(u32(together), bands() - first);
        const u32 place = ticket - first * across(width);
        return {int(first + place % party) * CLUSTER_BLOCKS * JOB_ROWS, int(place / party) * width};
    }
};

struct Shared {
    Stage stages[STAGES];
    Results results[WARPS];
    Corner corners[JOB_SLOTS];
    Pipeline<STAGES, false, CLUSTER_BLOCKS> stage_pipeline;
    Pipeline<JOB_SLOTS, false, CLUSTER_BLOCKS> job_pipeline;
};

template <class Finisher> struct Fused {
    // A job's columns of each part. In a turn, each lane takes a vector of them.
    static constexpr int WIDTH = JOB_COLS / Finisher::PARTS, ROW_LANES = WIDTH / VECTOR, TURN_ROWS = WARP / ROW_LANES,
                         TURNS = TILE / TURN_ROWS;

    const TensorMap &a, &b;
    const Sizes& sizes;
    const Finisher& finisher;
    u32 quota;     // The most jobs for one cluster.
    u32* counter;  // Starts at zero.

    void run() const {
        Shared& s = swizzled_memory<Shared, SHARED_BYTES>();
        if (threadIdx.x == 0) s.stage_pipeline.init(WARPS), s.job_pipeline.init(WARPS), fence_proxy_async();
        cluster_sync();
        const int warp = uniform_warp();
        if (warp < WARPGROUP_WARPS) {
            setmaxnreg_dec<40>();
            if (warp == 0 && elect_one()) produce(s);
        } else {
            setmaxnreg_inc<232>();
            consume(s, warp - WARPGROUP_WARPS);
        }
        __syncwarp();
        cluster_sync();
    }

    void fetch(Stage& stage, Corner corner, int term, Mbarrier& barrier) const {
        constexpr int SHARE = JOB_COLS / PANEL / CLUSTER_BLOCKS;
        UNROLL for (int i = 0; i < GROUPS; i++) tma_load(&stage.a[i], a, term, corner.top + i * WGMMA_M, 0, 0, barrier);
        UNROLL for (int own = 0; own < SHARE; own++) {
            const int i = cluster_ctarank() * SHARE + own, col = corner.left + i * PANEL % WIDTH,
                      part = i * PANEL / WIDTH;
            tma_load_multicast<CLUSTER_BLOCKS>(&stage.b[i], b, Finisher::B_DOWN ? col : term,
                                               Finisher::B_DOWN ? term : col, part, 0, barrier);
        }
    }

    // One thread of each block. The first block's draws for all, a job ahead.
    void produce(Shared& s) const {
        const bool draws = cluster_ctarank() == 0;
        u32 ticket = draws ? atomicAdd(counter, 1) : 0;
        for (u32 drawn = 0, n = 0;; drawn++) {
            Corner* slot = &s.corners[drawn % JOB_SLOTS];
            s.job_pipeline.producer_acquire(drawn);
            Mbarrier& barrier = s.job_pipeline.producer_expect_tx(drawn, sizeof(Corner));
            if (draws) {
                const auto [top, left] = sizes.corner(ticket, WIDTH);
                UNROLL for (int block = 0; block < CLUSTER_BLOCKS; block++)
                    st_async(block, slot, top + block * JOB_ROWS, left, barrier);
                ticket = drawn + 1 < quota ? atomicAdd(counter, 1) : ~0u;
            }
            s.job_pipeline.consumer_wait(drawn);
            const Corner corner = *slot;
            if (!corner.exists()) return;
            UNROLL_BY(1) for (int step = 0; step < sizes.steps; step++, n++) {
                s.stage_pipeline.producer_acquire(n);
                fetch(s.stages[n % STAGES], corner, step * DEPTH,
                      s.stage_pipeline.producer_expect_tx(n, sizeof(Stage)));
            }
        }
    }

    // A lane's way down its warp's results.
    struct Turns {
        int done = TURNS, row = 0, col = 0;
        // Those of the next turn, loaded ahead.
        Vector made[Finisher::PARTS];
        decltype(Finisher().read(0, 0)) inputs;

        void begin(const Finisher& finisher, int top, int left) {
            done = 0, row = top + lane() / ROW_LANES, col = left + lane() % ROW_LANES * VECTOR;
            inputs = finisher.read(row, col);
            UNROLL for (int turn = 1; turn <= AHEAD; turn++) finisher.expect(row + turn * TURN_ROWS, col);
        }
        void pick_up(Results& results) {
            UNROLL for (int part = 0; part < Finisher::PARTS; part++) {
                made[part] =
                    *static_cast<const Vector*>(results.at(u32(row) % TILE, part * ROW_LANES + lane() % ROW_LANES));
            }
        }
        void take(const Finisher& finisher, Results& results) {
            finisher.write(made, inputs, row, col);
            done++, row += TURN_ROWS;
            if (done < TURNS) pick_up(results), inputs = finisher.read(row, col);
            if (done + AHEAD < TURNS) finisher.expect(row + AHEAD * TURN_ROWS, col);
        }
    };

    void consume(Shared& s, int warp) const {
        Results& results = s.results[warp];
        Turns turns;
        for (u32 drawn = 0, n = 0;; drawn++, n += sizes.steps) {
            s.job_pipeline.consumer_wait(drawn);
            const Corner read = lane() == 0 ? s.corners[drawn % JOB_SLOTS] : Corner{},
                         corner = {uniform(read.top), uniform(read.left)};
            if (!corner.exists()) break;
            Accumulator sums[TILES];
            gemm_mainloop<false, Finisher::B_DOWN>(
                sums, s.stages, s.stage_pipeline, n, sizes.steps, warp / WARPGROUP_WARPS, [&](int step) {
                    UNROLL_BY(1) while (turns.done * sizes.steps < (step + 1) * TURNS) turns.take(finisher, results);
                    if (step + 1 == sizes.steps) turns.begin(finisher, corner.top + warp * TILE, corner.left);
                });
            // Not sooner: only its steps show that the producer has read the corner too.
            s.job_pipeline.consumer_release(drawn);
            UNROLL for (int t = 0; t < TILES; t++) results.put(t, sums[t]);
            __syncwarp();
            turns.pick_up(results);
        }
        UNROLL_BY(1) while (turns.done < TURNS) turns.take(finisher, results);
    }
};

// Such a kernel's first parameters, as `fused.rs` gives them.
#define FUSED_PARAMETERS MAP_PARAMETER a, MAP_PARAMETER b, Sizes sizes, u32 quota, u32 *counter
