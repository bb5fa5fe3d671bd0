// How a block that owns queries, of one head, streams the keys that they see.
// Steps that a warp cannot see are skipped, and only those on the mask's edge are masked.
#pragma once
#include "attention.cuh"

// The queries of this block and warp. Blocks with the most keys come first, so that the grid ends evenly.
struct Queries {
    int head, blocks, sequence, block_first, warp = uniform_warp(), first = block_first + warp * WARP_TOKENS;
    Mask mask;

    Queries(const Sizes& sizes, const int* positions)
        : head(blockIdx.x % HEADS),
          blocks((sizes.queries + BLOCK_TOKENS - 1) / BLOCK_TOKENS),
          sequence(blockIdx.x / HEADS / blocks),
          block_first((blocks - 1 - blockIdx.x / HEADS % blocks) * BLOCK_TOKENS),
          mask{sizes, positions + i64(sequence) * sizes.queries} {}

    i64 token(int query) const { return i64(sequence) * mask.sizes.queries + query; }
    int left_from(int query) const { return mask.sizes.queries - query; }
};

// Calls `use(scores, keys and values)` for each step that this warp sees, with hidden scores at -∞ and none scaled yet.
template <class Use>
void for_each_step(Pair<STEP> (&stages)[2], const Queries& queries, const Rows<BLOCK_TOKENS, KEY_DIM>& q, Matrix<const bf16> k,
                   Matrix<const bf16> v, Use use) {
    const Mask& mask = queries.mask;
    const int start = greater(mask.first(queries.block_first), 0) / STEP * STEP, end = mask.last(queries.block_first + BLOCK_TOKENS - 1) + 1;
    const int last_query = queries.first + WARP_TOKENS - 1, some_see_from = mask.first(queries.first), all_see_from = mask.first(last_query);
    const auto fetch = [&](int step) {
        const int key = start + step * STEP;
        stages[step % 2].fetch(k, v, i64(queries.sequence) * mask.sizes.keys + key, queries.head / SHARING, mask.sizes.keys - key);
    };
    pipeline<2>((end - start + STEP - 1) / STEP, fetch, [&](int step) {
        const int key = start + step * STEP;
        if (key > mask.last(last_query) || key + STEP <= some_see_from) return;
        Scores scores;
        score(scores, q, queries.warp, stages[step % 2].keyed);
        if (key < all_see_from || key + STEP - 1 > mask.last(queries.first)) {
            for_each_score([&](int m, int n, int e, int i, int j) {
                if (key + j < mask.first(queries.first + i) || key + j > mask.last(queries.first + i)) scores[m][n][e] = -infinity();
            });
        }
        use(scores, stages[step % 2]);
    });
}
