// The GEMM that adds its result to an f32 matrix: a weight's gradient.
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
    // A lane's accumulators lie in two rows, this far apart.
    static constexpr int ROWS_APART = A_IN_REGISTERS ? 1 : 8;

    struct Shared {
        void init() {}
    };

    const Problem& problem;
    Matrix<float> out;
    int pitch;
    int* semaphores;  // For each warp's part of each tile: the split that may add to it. They start and end at zero.

    void take(Shared&, const Accumulator (&acc)[N_TILES], const WorkTile& tile, u32, int warp) const {
        const int first_row = tile.m + warp * TILE;
        if (first_row >= problem.m) return;
        const bool is_split = GROUPS == DENSE && problem.groups > 1;
        int* semaphore = semaphores + first_row / TILE * ceil_div(problem.n, BLOCK_N) + tile.n / BLOCK_N;
        while (is_split && ld_acquire(semaphore) != tile.group) {}

        const Matrix<float> own = out.from(GROUPS == GROUPED_K ? i64(tile.group) * pitch : 0, 0);
        const int row = first_row + lane() / 4 * (A_IN_REGISTERS ? 2 : 1);
        UNROLL for (int t = 0; t < N_TILES; t++) {
            if (tile.n + t * TILE >= problem.n) break;
            if constexpr (TRANSPOSES_OUT) add_transposed(acc[t], own.from(tile.n + t * TILE, row));
            else add(acc[t], own.from(row, tile.n + t * TILE));
        }
        if (!is_split) return;
        __threadfence();
        __syncwarp();
        if (lane() == 0) st_release(semaphore, (tile.group + 1) % problem.groups);
    }

    // Adjacent lanes swap pairs by shuffle, so that each adds four columns at once.
    static void add(const Accumulator& acc, Matrix<float> to) {
        const bool right = lane() % 2;
        UNROLL for (int e = 0; e < 4; e += 2) {
            const float x = shuffle_xor(right ? acc[e] : acc[e + 4], 1);
            const float y = shuffle_xor(right ? acc[e + 1] : acc[e + 5], 1);
            red_add(to[e / 2 * ROWS_APART] + lane() % 4 / 2 * 4 + right * 8,
                    right ? float4{x, y, acc[e + 4], acc[e + 5]} : float4{acc[e], acc[e + 1], x, y});
        }
    }

    static void add_transposed(const Accumulator& acc, Matrix<float> to) {
        static_assert(ROWS_APART == 1 || !TRANSPOSES_OUT);
        UNROLL for (int i = 0; i < 4; i++) {
            const int e = i / 2 * 4 + i % 2;
            red_add(to[lane() % 4 * 2 + i / 2 * 8 + i % 2], float2{acc[e], acc[e + 2]});
        }
    }
};

CLUSTER_KERNEL(THREADS) gemm_accumulate(GEMM_PARAMETERS, Matrix<float> out, int pitch) {
    run_gemm(GEMM_ARGUMENTS, Accumulate{problem, out, pitch, reinterpret_cast<int*>(counter + 1)});
}
