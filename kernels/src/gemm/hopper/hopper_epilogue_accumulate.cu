// The GEMM that adds its result to an f32 matrix, or stores it there: a weight's gradient.
// Contract: one thread adds to an element at a time, and the splits of K add in order, so the bits repeat.
//           With TRANSPOSES_OUT the result is added to the transpose of `out`. Expert e's part starts at row e × pitch.
// Why:      a reduction in L2 needs no load, so the consumers do not wait for memory, and the stages get all of shared
//           memory.
#include "hopper_gemm.cuh"

struct Accumulate {
    static constexpr int WARPGROUPS = 0;
    static constexpr int PRODUCER_REGISTERS = 24;
    static constexpr int CONSUMER_REGISTERS = 240;
    static constexpr int BUFFER_BYTES = 0;
    static constexpr bool ORDERS_SPLITS = GROUPS == DENSE;
    // A lane's accumulators lie in two rows, this far apart.
    static constexpr int ROWS_APART = A_IN_REGISTERS ? 1 : 8;

    struct Shared {
        Mbarrier may_write, written;  // Each has a phase for each tile of a split K.

        void init() { may_write.init(1), written.init(MMA_WARPS * WARP); }
    };

    const Problem& problem;
    Matrix<float> out;
    int pitch;
    int* semaphores;  // For each tile: the split that may add to it. They start and end at zero.

    bool is_split() const { return ORDERS_SPLITS && problem.groups > 1; }

    // Takes and releases each tile's semaphore. The release waits until the sums have reached L2, and the consumers
    // meanwhile go on.
    void order_splits(Shared& shared, TileScheduler& scheduler) const {
        for (u32 count = 0;; count++) {
            const WorkTile tile = scheduler.next_in_thread(count);
            if (tile.steps == 0) return;
            if (!is_split()) continue;
            int* semaphore = semaphores + tile.m / BLOCK_M * ceil_div(problem.n, BLOCK_N) + tile.n / BLOCK_N;
            while (ld_acquire(semaphore) != tile.group) __nanosleep(100);
            shared.may_write.arrive(true);
            shared.written.wait(count);
            st_release(semaphore, (tile.group + 1) % problem.groups);
        }
    }

    void take(Shared& shared, const Accumulator (&acc)[N_TILES], const WorkTile& tile, u32 count, int warp) const {
        if (is_split()) shared.may_write.wait(count);
        const int first_row = tile.m + warp * TILE;
        if (problem.adds || (is_split() && tile.group > 0)) {
            write(acc, tile, first_row, [](float* to, auto values) { red_add(to, values); });
        } else {
            write(acc, tile, first_row,
                  [](float* to, auto values) { assign(reinterpret_cast<decltype(values)*>(to), values); });
        }
        shared.written.arrive(is_split());
    }

    // `put(address, values)` stores or adds neighbouring floats.
    template <class Put>
    void write(const Accumulator (&acc)[N_TILES], const WorkTile& tile, int first_row, Put put) const {
        if (first_row >= problem.m) return;
        const Matrix<float> own = out.from(GROUPS == GROUPED_K ? i64(tile.group) * pitch : 0, 0);
        const int row = first_row + lane() / 4 * (A_IN_REGISTERS ? 2 : 1);
        UNROLL for (int t = 0; t < N_TILES; t++) {
            if (tile.n + t * TILE >= problem.n) break;
            if constexpr (TRANSPOSES_OUT) write_transposed(acc[t], own.from(tile.n + t * TILE, row), put);
            else write_plain(acc[t], own.from(row, tile.n + t * TILE), put);
        }
    }

    // Adjacent lanes swap pairs by shuffle, so that each has four columns.
    template <class Put> static void write_plain(const Accumulator& acc, Matrix<float> to, Put put) {
        const bool right = lane() % 2;
        UNROLL for (int e = 0; e < 4; e += 2) {
            const float x = shuffle_xor(right ? acc[e] : acc[e + 4], 1);
            const float y = shuffle_xor(right ? acc[e + 1] : acc[e + 5], 1);
            put(to[e / 2 * ROWS_APART] + lane() % 4 / 2 * 4 + right * 8,
                right ? float4{x, y, acc[e + 4], acc[e + 5]} : float4{acc[e], acc[e + 1], x, y});
        }
    }

    template <class Put> static void write_transposed(const Accumulator& acc, Matrix<float> to, Put put) {
        static_assert(ROWS_APART == 1 || !TRANSPOSES_OUT);
        UNROLL for (int i = 0; i < 4; i++) {
            const int e = i / 2 * 4 + i % 2;
            put(to[lane() % 4 * 2 + i / 2 * 8 + i % 2], float2{acc[e], acc[e + 2]});
        }
    }
};

CLUSTER_KERNEL(THREADS) gemm_accumulate(GEMM_PARAMETERS, Matrix<float> out, int pitch) {
    run_gemm(GEMM_ARGUMENTS, Accumulate{problem, out, pitch, reinterpret_cast<int*>(counter + 1)});
}
