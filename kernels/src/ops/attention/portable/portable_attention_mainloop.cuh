// The main loop of attention's portable tier. With two STAGES, all threads copy the next step while each warp works
// on this one.
#pragma once
#include "attention_queries.cuh"

template <int TOKENS, int DIM> struct Copied : Rows<TOKENS, DIM> {
    void fetch(Matrix<const bf16> from, int valid) { copy_rows<THREADS, DIM>(this->values, from, valid); }
};

template <int DIM> using Streamed = Copied<STEP, DIM>;

// `Owned` has the block's own rows, of which `tile` gives a warp's. `Memory` has those and the stages.
#if WIDE_WAVES
// AMD's GPUs have twice the registers and little shared memory, so each warp keeps its own rows in registers.
template <int DIM> struct Owned {
    Tile tiles[OWN_TILES][DIM / TILE];

    void fetch(Matrix<const bf16> from, int valid) {
        UNROLL for (int m = 0; m < OWN_TILES; m++) {
            const int first = warp() * WARP_TOKENS + m * TILE;
            UNROLL for (int c = 0; c < DIM / TILE; c++) {
                tiles[m][c] = rounded(load_rows(from.from(first, c * TILE), valid - first));
            }
        }
    }
    Tile tile(int, int m, int c) const { return tiles[m][c]; }
};

template <class Own, class Stage> struct Memory {
    Own own;
    Stage (&stages)[STAGES] = shared_memory<Stage[STAGES], SHARED_BYTES>();
};
#else
template <int DIM> struct Owned : Copied<BLOCK_TOKENS, DIM> {
    Tile tile(int warp, int m, int c) const { return this->get(warp * OWN_TILES + m, c); }
};

template <class Own, class Stage> struct Memory {
    struct Shared {
        Own own;
        Stage stages[STAGES];
    };
    Own& own = shared_memory<Shared, SHARED_BYTES>().own;
    Stage (&stages)[STAGES] = shared_memory<Shared, SHARED_BYTES>().stages;
};
#endif

// Rows of q and dO, or of k and v.
template <template <int> class Side> struct Pair {
    Side<KEY_DIM> keyed;
    Side<VALUE_DIM> valued;

    void fetch(Matrix<const bf16> keyed_from, Matrix<const bf16> valued_from, i64 token, int head, int valid) {
        keyed.fetch(keyed_from.from(token, head * KEY_DIM), valid);
        valued.fetch(valued_from.from(token, head * VALUE_DIM), valid);
    }
};

// scores = (this warp's rows of `own`) streamedᵀ.
template <int DIM> void score(Scores& scores, const Owned<DIM>& own, int warp, const Rows<STEP, DIM>& streamed) {
    UNROLL for (int m = 0; m < OWN_TILES; m++) UNROLL for (int n = 0; n < STEP_TILES; n++) scores[m][n] = {};
    UNROLL for (int c = 0; c < DIM / TILE; c++) {
        Tile left[OWN_TILES];
        UNROLL for (int m = 0; m < OWN_TILES; m++) left[m] = own.tile(warp, m, c);
        UNROLL for (int n = 0; n < STEP_TILES; n++) {
            const Tile right = streamed.get(n, c);
            UNROLL for (int m = 0; m < OWN_TILES; m++) mma(scores[m][n], left[m], right);
        }
    }
}

// acc += weights × streamed, as in P V.
template <int DIM>
void add_weighted(Accumulator (&acc)[OWN_TILES][DIM / TILE], const Scores& weights, const Rows<STEP, DIM>& streamed) {
    UNROLL for (int n = 0; n < STEP_TILES; n++) {
        Tile left[OWN_TILES];
        UNROLL for (int m = 0; m < OWN_TILES; m++) left[m] = rounded(weights[m][n]);
        UNROLL for (int c = 0; c < DIM / TILE; c++) {
            const Tile right = streamed.get_transposed(n, c);
            UNROLL for (int m = 0; m < OWN_TILES; m++) mma(acc[m][c], left[m], right);
        }
    }
}

// The block's place in a grid with a block for every BLOCK_TOKENS of `length` tokens, sequence and head.
struct Place {
    int head, blocks, sequence, index;

    Place(int heads, int length)
        : head(blockIdx.x % heads),
          blocks((length + BLOCK_TOKENS - 1) / BLOCK_TOKENS),
          sequence(blockIdx.x / heads / blocks),
          index(blockIdx.x / heads % blocks) {}
};

// A block that owns queries, from `first` on. The blocks with the most keys come first, so that the grid ends evenly.
struct QueryBlock {
    int first;
    int warp = uniform_warp();
    i64 token;
    Queries queries;  // This warp's.

    QueryBlock(const Place& place, const Sizes& sizes, const int* positions)
        : first((place.blocks - 1 - place.index) * BLOCK_TOKENS),
          token(i64(place.sequence) * sizes.queries + first),
          queries{place.sequence, place.head, first + warp * WARP_TOKENS, {sizes, positions, place.sequence}} {}

    // Calls `use(scores, keys and values)` for each step that this warp sees, with masked scores at -∞ and none scaled
    // yet.
    template <class Use> void for_each_step(Pair<Streamed> (&stages)[STAGES], const Owned<KEY_DIM>& q,
                                            Matrix<const bf16> k, Matrix<const bf16> v, Use use) const {
        const Mask& mask = queries.mask;
        const Range all = mask.keys_for(first, BLOCK_TOKENS).from_whole_step();
        const Range seen = mask.keys_for(queries.first, WARP_TOKENS);
        const auto fetch = [&](int step) {
            const int key = all.start + step * STEP;
            stages[step % STAGES].fetch(k, v, i64(queries.sequence) * mask.sizes.keys + key, queries.head / GQA_RATIO,
                                        mask.sizes.keys - key);
        };
        pipeline<STAGES>(all.steps(), fetch, [&](int step) {
            const int key = all.start + step * STEP;
            if (key >= seen.end || key + STEP <= seen.start) return;
            Scores scores;
            score(scores, q, warp, stages[step % STAGES].keyed);
            queries.apply_mask(scores, key);
            use(scores, stages[step % STAGES]);
        });
    }
};
