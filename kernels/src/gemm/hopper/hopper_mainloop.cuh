// The GEMM's main loop: a producer thread loads A and B by TMA, and two consumer warpgroups multiply them by wgmma.
// Layout: an operand is K-major, or with A_M_MAJOR or B_N_MAJOR transposed. An FP8 B is always K-major.
// Tiling: a block's tile is BLOCK_M x BLOCK_N, and each consumer warpgroup has 64 of its rows, with all terms in order.
#pragma once
#include "hopper_gemm_wgmma.cuh"
#include "hopper_tile_scheduler.cuh"

constexpr int MMA_WARPS = BLOCK_M / TILE;
constexpr int N_TILES = BLOCK_N / TILE;
constexpr int WGMMAS_PER_STEP = 4;
// wgmma cannot transpose FP8 in shared memory, so such an A goes through registers. A weight's gradient thereby needs
// a transposed copy of only one of its operands.
constexpr bool A_IN_REGISTERS = FP8 && A_M_MAJOR;

// The box that one TMA load moves: 64 rows of 128 bytes. Several boxes, side by side or stacked, make one operand.
constexpr int BOX_ROWS = 64;
using Box = Swizzled<BOX_ROWS, PANEL>;

struct Stage {
    Box a[BLOCK_M / BOX_ROWS];
    Box b[BLOCK_N / BOX_ROWS];
};

// The wgmma descriptor of the `index`th 32 bytes of K, for an operand's rows from `row` on. Both are constants, so the
// descriptors of one operand differ by an immediate.
template <bool TRANSPOSED> u64 k_slice(const Box* boxes, int row, int index) {
    const int offset = row / BOX_ROWS * sizeof(Box) + index * TILE * (TRANSPOSED ? PANEL : 1) * sizeof(bf16);
    return smem_descriptor(shared_address(boxes), offset, Box::PANEL_BYTES);
}

// Where a box starts in a tensor map.
struct Coordinates {
    int x, y, z, w;
};

// The TMA coordinates of an operand whose rows run along K. In a grouped GEMM its map is ragged: rows from the expert's
// end on are zeros.
Coordinates along_k(const WorkTile& tile, int col, int k, int group) {
    if (GROUPS == GROUPED_K) return {col, (1 << 30) - (tile.k_end - k), tile.k_end, 1 << 30};
    return {col, k, 0, group};
}

// Turns a warp's 16 columns of an M-major FP8 A into wgmma's operand fragments. `ldmatrix` transposes pairs of bytes,
// and `prmt` parts the pairs. So the accumulator's rows g and g + 8 are the warp's rows 2 g and 2 g + 1.
struct Fp8Transposer {
    int offset;
    u32 even_bytes;

    explicit Fp8Transposer(int warp) {
        // A lane needs four terms in a row, two from each of two matrices. Half of the lanes take the later two
        // first, so that the rows of a matrix fall into different banks.
        const int row = lane() % 8;
        const int term = lane() / 16 * 16 + row / 2 * 4 + row % 2 + (lane() / 8 % 2 ^ row / 4) * 2;
        offset = term * 128 + (warp ^ term % 8) * 16;
        even_bytes = lane() % 4 < 2 ? 0x6420 : 0x2064;
    }

    Tile load(const Stage& stage, int index) const {
        u32 r[4];
        ldmatrix<true>(r, reinterpret_cast<const char*>(stage.a) + offset + index * 32 * 128);
        const u32 odd_bytes = even_bytes + 0x1111;
        return {{__byte_perm(r[0], r[1], even_bytes), __byte_perm(r[0], r[1], odd_bytes),
                 __byte_perm(r[2], r[3], even_bytes), __byte_perm(r[2], r[3], odd_bytes)}};
    }

    // Zeroes the fragment's first `terms` elements along K, which are fewer than 16.
    static void mask(Tile& fragment, int terms) {
        const int bytes = lesser(greater(terms - lane() % 4 * 4, 0), 4);
        const u32 kept = bytes == 4 ? 0 : ~0u << 8 * bytes;
        fragment.quarters[0] &= kept;
        fragment.quarters[1] &= kept;
    }
};

// The main loop's stages and barriers, in shared memory. A step is one stage's slice of K. The producer and the
// consumers both count the block's steps over all its tiles, and `first` is the count at which a tile starts.
template <int STAGES> struct Mainloop {
    Stage stages[STAGES];
    Pipeline<STAGES, false, CLUSTER_BLOCKS> pipeline;

    // The producer: issues the TMA loads of the block's `count`th step, which starts at index `k` of K.
    void load(const TensorMap& a, const TensorMap& b, const WorkTile& tile, int k, u32 count) {
        Stage& stage = stages[count % STAGES];
        pipeline.producer_acquire(count);
        Mbarrier& barrier = pipeline.producer_expect_tx(count, sizeof(Stage));
        UNROLL for (int box = 0; box < BLOCK_M / BOX_ROWS; box++) {
            const int offset = box * BOX_ROWS;
            const Coordinates at = A_IN_REGISTERS ? along_k(tile, tile.m, k + offset, 0)
                                   : A_M_MAJOR    ? along_k(tile, tile.m + offset, k, 0)
                                                  : Coordinates{k, tile.m + offset, 0, 0};
            tma_load(&stage.a[box], a, at.x, at.y, at.z, at.w, barrier);
        }
        constexpr int OWN_BOXES = BLOCK_N / BOX_ROWS / CLUSTER_BLOCKS;
        UNROLL for (int own = 0; own < OWN_BOXES; own++) {
            const int box = (CLUSTER_BLOCKS > 1 ? cluster_ctarank() * OWN_BOXES : 0) + own;
            const int n = tile.n + box * BOX_ROWS % TILE_N;
            const int group = GROUPS == GROUPED_M ? tile.group : 0;
            const Coordinates at =
                B_N_MAJOR ? along_k(tile, n, k, group) : Coordinates{k, n, box * BOX_ROWS / TILE_N, group};
            if constexpr (CLUSTER_BLOCKS == 1) tma_load(&stage.b[box], b, at.x, at.y, at.z, at.w, barrier);
            else tma_load_multicast<CLUSTER_BLOCKS>(&stage.b[box], b, at.x, at.y, at.z, at.w, barrier);
        }
    }

    // Under promotion the two consumer warpgroups take turns to issue their wgmmas (ping-pong), by named barriers.
    static void start_ping_pong(int warp) {
        if (PROMOTES && warp >= WARPGROUP_WARPS) pass_turn(warp);
    }
    static void wait_for_turn(int warp) { bar_sync(1 + warp / WARPGROUP_WARPS, 2 * WARPGROUP); }
    static void pass_turn(int warp) { bar_arrive(2 - warp / WARPGROUP_WARPS, 2 * WARPGROUP); }

    // A consumer warp: sums its 16 rows of the tile over all of K. It calls `meanwhile` once: during the last wgmmas
    // where possible, since the tensor cores idle through whatever it does after them.
    template <class Meanwhile>
    void mma(Accumulator (&acc)[N_TILES], const WorkTile& tile, u32 first, int warp, Meanwhile meanwhile) {
        const bool has_rows = tile.m + warp / WARPGROUP_WARPS * WGMMA_M < tile.m_end;
        if (!PROMOTES && has_rows) return mma_in_place(acc, first, tile.steps, warp, meanwhile);
        UNROLL for (int t = 0; t < N_TILES; t++) acc[t] = {};
        if constexpr (PROMOTES) mma_with_promotion(acc, tile, first, warp);
        else skip(first, tile.steps);
        meanwhile();
    }

    void skip(u32 first, int steps) {
        UNROLL_BY(1) for (u32 count = first; count != first + steps; count++) {
            pipeline.consumer_wait(count);
            pipeline.consumer_release(count);
        }
    }

    // Accumulates in the tensor cores alone. One step's wgmmas stay in flight while the next step's are issued.
    template <class Meanwhile>
    void mma_in_place(Accumulator (&acc)[N_TILES], u32 first, int steps, int warp, Meanwhile meanwhile) {
        const auto issue = [&](u32 count, bool accumulates) {
            const Stage& stage = stages[count % STAGES];
            pipeline.consumer_wait(count);
            wgmma_fence();
            UNROLL for (int i = 0; i < WGMMAS_PER_STEP; i++) {
                const u64 a = k_slice<A_M_MAJOR>(stage.a + warp / WARPGROUP_WARPS, 0, i);
                UNROLL for (int n = 0; n < BLOCK_N; n += WGMMA_N) {
                    gemm_wgmma(acc + n / TILE, a, k_slice<B_N_MAJOR>(stage.b, n, i), accumulates || i > 0);
                }
            }
            wgmma_commit();
        };
        // The first step is peeled. Only then does ptxas see that the previous tile's sums are dead, and not spill.
        mark_undefined(acc);
        issue(first, false);
        UNROLL_BY(1) for (u32 count = first + 1; count != first + steps; count++) {
            issue(count, true);
            wgmma_wait<1>();
            pipeline.consumer_release(count - 1);
        }
        meanwhile();
        wgmma_wait_for<0>(acc);
        pipeline.consumer_release(first + steps - 1);
    }

    // FP8 wgmma keeps only about 14 bits of its sums. So every two steps go into a fresh accumulator of 128 columns,
    // which the CUDA cores add to the f32 one while the other warpgroup has the tensor cores. One step would be too
    // short to hide that.
    void mma_with_promotion(Accumulator (&acc)[N_TILES], const WorkTile& tile, u32 first, int warp) {
        Accumulator partial[WGMMA_TILES] = {};
        const u32 end = first + tile.steps;
        int masked_terms = GROUPS == GROUPED_K ? tile.k_begin - tile.k_first() : 0;
        UNROLL_BY(1) for (; end - first >= 2; first += 2, masked_terms = 0) {
            mma_and_promote<2>(acc, partial, first, masked_terms, warp);
        }
        if (first != end) mma_and_promote<1>(acc, partial, first, masked_terms, warp);
    }

    template <int STEPS> void mma_and_promote(Accumulator (&acc)[N_TILES], Accumulator (&partial)[WGMMA_TILES],
                                              u32 first, int masked_terms, int warp) {
        const Fp8Transposer transposer(warp);
        Tile a[STEPS][WGMMAS_PER_STEP];
        UNROLL for (int n = 0; n < BLOCK_N; n += WGMMA_N) {
            fence_operand(partial);
            UNROLL for (int step = 0; step < STEPS; step++) {
                const Stage& stage = stages[(first + step) % STAGES];
                if (n == 0) pipeline.consumer_wait(first + step);
                if (n == 0 && A_IN_REGISTERS) {
                    UNROLL for (int i = 0; i < WGMMAS_PER_STEP; i++) a[step][i] = transposer.load(stage, i);
                    if (GROUPS == GROUPED_K && step == 0) Fp8Transposer::mask(a[0][0], masked_terms);
                    fence_operand(a[step]);
                }
                if (step == 0) wait_for_turn(warp);
                wgmma_fence();
                UNROLL for (int i = 0; i < WGMMAS_PER_STEP; i++) {
                    const u64 b = k_slice<false>(stage.b, n, i);
                    if constexpr (A_IN_REGISTERS) gemm_wgmma(partial, a[step][i], b, step + i > 0);
                    else gemm_wgmma(partial, k_slice<false>(stage.a + warp / WARPGROUP_WARPS, 0, i), b, step + i > 0);
                }
                wgmma_commit();
            }
            pass_turn(warp);
            const bool releases = n + WGMMA_N == BLOCK_N;
            if (releases && STEPS == 2) {
                wgmma_wait<1>();
                pipeline.consumer_release(first);
            }
            wgmma_wait_for<0>(partial);
            if constexpr (A_IN_REGISTERS) fence_operand(a);
            if (releases) pipeline.consumer_release(first + STEPS - 1);
            UNROLL for (int t = 0; t < WGMMA_TILES; t++) {
                UNROLL for (int e = 0; e < TILE_SHARE; e++) acc[n / TILE + t][e] += partial[t][e];
            }
        }
    }
};
