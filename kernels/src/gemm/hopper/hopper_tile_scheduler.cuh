// The GEMM's persistent tile scheduler. One thread of each cluster takes work tiles from an atomic counter, and
// publishes them to the other warps of its blocks. Which cluster takes a tile changes no bit of the result.
#pragma once
#include "groups.cuh"
#include "hopper_warpgroup.cuh"

// The axis that is divided among the experts: none, M (the rows of A and of the result), or K.
enum Grouping { DENSE, GROUPED_M, GROUPED_K };
constexpr Grouping GROUPS = Grouping(GROUPING);

constexpr int BLOCK_M = 128;
constexpr int BLOCK_K = FP8 ? 128 : 64;  // One row of the 128-byte swizzle.
// A cluster's blocks take tiles below one another, and share B by multicast.
constexpr int CLUSTER_M = CLUSTER_BLOCKS * BLOCK_M;
// B may stack B_PARTS matrices, such as `gate` and `up`. A tile then has the same TILE_N columns of each.
constexpr int TILE_N = BLOCK_N / B_PARTS;

int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }

// The GEMM's sizes and tiling: `problem` in `launch.rs`.
struct Problem {
    int m, n, k;
    int groups;   // Experts, or in a dense GEMM the splits of K.
    int split_k;  // The terms of a split: a multiple of BLOCK_K.
    int raster;   // How many tile rows to walk before the next column, so that their part of A stays in L2.
    int tiles;    // Cluster tiles, with the idle ones of a grouped GEMM.
    int quota;    // A cluster exits after so many tiles, which lets a collective's kernel in.
    int adds;     // Whether the result is added to the output, so that an empty sum needs no tile.
};

struct alignas(16) WorkTile {
    int m, n;   // The block's first row and column.
    int m_end;  // Rows from here on belong to another expert, or to none.
    int group;  // The expert, or the split.
    int k_begin, k_end;
    int steps;  // Of BLOCK_K terms. Zero ends the kernel.

    // TMA reads FP8's K-major rows from multiples of 16 bytes, so an expert's sum may start with terms to be masked.
    int k_first() const { return FP8 ? k_begin / 16 * 16 : k_begin; }
};

// Maps a work tile's index to the tile of the cluster's first block, by grouped rasterization. An idle tile has no
// steps.
WorkTile decode_tile(int index, const Problem& problem, const int* offsets) {
    const int tiles_n = ceil_div(problem.n, TILE_N);
    const int tiles_m = GROUPS == GROUPED_M ? problem.tiles / tiles_n : ceil_div(problem.m, CLUSTER_M);
    const int group = index / (tiles_m * tiles_n);
    index %= tiles_m * tiles_n;
    const int first_m = index / (problem.raster * tiles_n) * problem.raster;
    const int height = lesser(problem.raster, tiles_m - first_m);
    index -= first_m * tiles_n;
    const int tile_m = first_m + index % height;

    WorkTile tile = {tile_m * CLUSTER_M, index / height * TILE_N, problem.m, group, 0, problem.k};
    if constexpr (GROUPS == GROUPED_M) {
        const GroupTile found = find_group_tile<CLUSTER_M>(tile_m, offsets, problem.groups);
        tile.group = found.group;
        tile.m = found.row;
        tile.m_end = offsets[found.group + 1];
    } else {
        tile.k_begin = GROUPS == GROUPED_K ? offsets[group] : group * problem.split_k;
        tile.k_end = GROUPS == GROUPED_K ? offsets[group + 1] : lesser(tile.k_begin + problem.split_k, problem.k);
    }
    const bool is_idle = tile.m >= tile.m_end || (problem.adds && tile.k_begin == tile.k_end);
    // An expert without tokens takes one step, whose rows are all out of bounds or masked.
    tile.steps = is_idle ? 0 : greater(ceil_div(tile.k_end - tile.k_first(), BLOCK_K), 1);
    return tile;
}

// The queue of work tiles, in shared memory. Only the cluster's first block runs the scheduler, so only that block's
// `empty` and `requested` are used.
struct TileScheduler {
    static constexpr int SLOTS = 4;

    WorkTile tiles[SLOTS];
    Mbarrier full[SLOTS], empty[SLOTS];
    Mbarrier requested;

    void init(int reader_warps) {
        UNROLL for (int slot = 0; slot < SLOTS; slot++) {
            full[slot].init(1);
            empty[slot].init(CLUSTER_BLOCKS * reader_warps);
        }
        requested.init(1);
    }

    // The loop of the scheduler's thread.
    void run(const Problem& problem, const int* offsets, TileCounter* counter) {
        for (u32 count = 0;; count++) {
            requested.wait(count - 1);
            WorkTile tile = {};
            while (tile.steps == 0 && count < problem.quota) {
                const int index = counter->take();
                if (index >= problem.tiles) break;
                tile = decode_tile(index, problem, offsets);
            }
            const int slot = count % SLOTS;
            empty[slot].wait(count / SLOTS - 1);
            UNROLL for (int block = 0; block < CLUSTER_BLOCKS; block++, tile.m += BLOCK_M) {
                st_cluster(block, tiles[slot], tile);
                full[slot].arrive_release_cluster(block);
            }
            if (tile.steps == 0) return counter->finish(gridDim.x / CLUSTER_BLOCKS);
        }
    }

    // The TMA producer asks for each next tile shortly before it needs it, so that no tile waits behind a long one.
    void request_next() { requested.arrive(true); }

    // Waits for the block's `count`th work tile, and returns it. A single thread calls this.
    WorkTile next_in_thread(u32 count) {
        full[count % SLOTS].wait_acquire_cluster(count / SLOTS);
        const WorkTile tile = tiles[count % SLOTS];
        empty[count % SLOTS].arrive_cluster(0, tile.steps > 0);
        return tile;
    }

    // As `next_in_thread`, called by a whole warp.
    WorkTile next_in_warp(u32 count) {
        full[count % SLOTS].wait_acquire_cluster(count / SLOTS);
        const WorkTile own = lane() == 0 ? tiles[count % SLOTS] : WorkTile{};
        const WorkTile tile = {uniform(own.m),       uniform(own.n),     uniform(own.m_end), uniform(own.group),
                               uniform(own.k_begin), uniform(own.k_end), uniform(own.steps)};
        empty[count % SLOTS].arrive_cluster(0, lane() == 0 && tile.steps > 0);
        return tile;
    }
};
