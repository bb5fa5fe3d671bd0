// S ← M S + B, over the summaries of one sequence's segments in turn, for one value head.
// Contract: S starts from `first`, or from [0 | I] if that is null. It goes to `entering` before each step and to
//           `last` at the end, unless those are null; `last` may be `first`. If S is as wide as a summary, the result
//           is one.
// Tiling:   a block takes 16 columns of S, and a warp makes 16 key channels of them.
// Why:      the steps are short and sequential, so each is spread widely. Operands in two parts keep 16 bits.
#include "delta.cuh"

struct Fold {
    int heads, tiles, steps, reverse;
};

KERNEL(THREADS) delta_fold(Fold fold, const float* summaries, const float* first, float* entering, float* last) {
    auto& parts = shared_memory<Tiles<2, KEY_TILES>[2], SHARED_BYTES>();
    const int tile = blockIdx.x % fold.tiles;
    const int record = blockIdx.x / fold.tiles;
    const int own = warp();
    const auto mine = [&](auto* states, i64 record, int tiles) {
        return transposed_state(states, record, tiles, tile).from(0, own * TILE);
    };

    const auto summary_at = [&](int step) {
        return (i64(record / fold.heads) * fold.steps + (fold.reverse ? fold.steps - 1 - step : step)) * fold.heads +
               record % fold.heads;
    };
    Accumulator kept[KEY_TILES], written;
    const auto fetch = [&](int step) {
        const Matrix<const float> m = transposed_state(summaries, summary_at(step), SUMMARY_TILES, VALUE_TILES);
        UNROLL for (int c = 0; c < KEY_TILES; c++) kept[c] =
            generate([&](int, int row, int col) { return m[c * TILE + col][own * TILE + row]; });
        written = load_rows(mine(summaries, summary_at(step), SUMMARY_TILES), tile < VALUE_TILES ? TILE : 0);
    };

    fetch(0);
    Accumulator state =
        first ? load_rows(mine(first, record, fold.tiles), TILE) : identity_tile(tile == VALUE_TILES + own);
    for (int step = 0; step < fold.steps; step++) {
        if (entering) store_rows(mine(entering, summary_at(step), fold.tiles), state, TILE);
        auto& shared = parts[step % 2];
        const SplitTile before = split(state);
        shared.tiles[0][own] = before.high;
        shared.tiles[1][own] = before.low;

        SplitTile m[KEY_TILES];
        UNROLL for (int c = 0; c < KEY_TILES; c++) m[c] = split(kept[c]);
        Accumulator acc[2] = {written};
        if (step + 1 < fold.steps) fetch(step + 1);
        __syncthreads();
        UNROLL for (int c = 0; c < KEY_TILES; c++) mma(acc[c % 2], SplitTile{shared.get(0, c), shared.get(1, c)}, m[c]);
        state = generate([&](int e, int, int) { return acc[0][e] + acc[1][e]; });
    }
    if (last) store_rows(mine(last, record, fold.tiles), state, TILE);
}
