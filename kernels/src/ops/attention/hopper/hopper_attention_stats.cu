// Fills `stats`, which has `tiles` entries per sequence and head, where dK and dV come before dQ.
// Tiling: a warp takes a tile of one head's queries, and adjacent warps take adjacent heads.
#include "attention_queries.cuh"

KERNEL(DEFAULT_THREADS, 2) attention_stats(Sizes sizes, const int* positions, Matrix<const bf16> o,
                                           Matrix<const float> all_lse, Matrix<const bf16> d_o, QueryStats* stats,
                                           int tiles, int sequences) {
    const Cell cell = own_cell(HEADS * WARP, 1);
    const int sequence = cell.row / tiles;
    if (sequence >= sequences) return;
    const Queries queries = {
        sequence, int(cell.col / WARP), int(cell.row % tiles) * TILE, {sizes, positions, sequence}};
    BackwardSoftmax(queries, o, all_lse, d_o).store(queries, stats, tiles);
}
