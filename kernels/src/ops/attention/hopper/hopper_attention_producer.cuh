// The persistent tile scheduler and the producer of attention's Hopper tier.
//
// A block takes work tiles from an atomic counter. One thread, the producer, runs ahead: it plans each work tile, and
// fills shared memory by TMA for the consumer warpgroups. No block waits for another, and a tile's result does not
// depend on which block takes it, so any number of blocks may run at once, beside any other work.
#pragma once
#include "attention_keys.cuh"
#include "hopper_attention_ds.cuh"

constexpr int CONSUMERS = BLOCK_TOKENS / WGMMA_M;
constexpr bool OWNS_KEYS = DK || DV;
// A kernel that loads dS multiplies it by q or k, and loads nothing else.
constexpr bool OWNS_VALUED = (DQ || DK || STORES_DS) && !LOADS_DS;
constexpr bool STREAMS_STATS = OWNS_KEYS && !LOADS_DS;
// Where keys would give too few work tiles, the query heads that share them are split among HEAD_SPLITS tiles.
constexpr int OWN_HEADS = OWNS_KEYS ? KV_HEADS * HEAD_SPLITS : HEADS;
constexpr int STREAMED_HEADS = OWNS_KEYS ? GQA_RATIO / HEAD_SPLITS : 1;

// A block's unit of work: BLOCK_TOKENS tokens of one head, from `first` on, and the steps that they need of the other
// side, from token `start` on. Keys take each step of queries once for every head that shares them.
struct WorkTile {
    int sequence, head, first, start, steps;

    bool exists() const { return steps >= 0; }
    int token_at(u32 step) const { return start + step / STREAMED_HEADS * STEP; }
    int head_at(u32 step) const { return OWNS_KEYS ? head * STREAMED_HEADS + step % STREAMED_HEADS : head / GQA_RATIO; }
};

constexpr WorkTile NO_WORK = {0, 0, 0, 0, -1};

// The order of the work tiles. Heads run in small groups, so that what they stream stays in the L2 cache. A group's
// longest tiles come first, so that the launch ends evenly.
struct TileScheduler {
    u32 first_head;   // The launch's first head, counting through all sequences.
    u32 heads;        // The launch's heads.
    u32 per_head;     // The work tiles of one head.
    u32 group_heads;  // The heads in a full group.
    u32 quota;        // The most work tiles for one block.

    WorkTile work_tile(u32 index, const Sizes& sizes, const int* positions) const {
        if (index >= heads * per_head) return NO_WORK;
        // Counting from the end leaves the last heads a full group.
        const u32 later = heads * per_head - 1 - index;
        const u32 heads_before = later / (group_heads * per_head) * group_heads;
        const u32 heads_in_group = lesser(group_heads, heads - heads_before);
        const u32 place = later - heads_before * per_head;
        const u32 head = first_head + heads_before + place % heads_in_group;
        const u32 length_rank = place / heads_in_group;
        const int sequence = head / OWN_HEADS;
        const int first = (OWNS_KEYS ? per_head - 1 - length_rank : length_rank) * BLOCK_TOKENS;
        const Mask mask(sizes, positions, sequence);
        Range range = OWNS_KEYS ? mask.queries_for(first, BLOCK_TOKENS) : mask.keys_for(first, BLOCK_TOKENS);
        if (OWNS_KEYS || LOADS_DS) range = range.from_whole_step();
        if (STORES_DS) range.end = (range.end + WGMMA_M - 1) / WGMMA_M * WGMMA_M;
        return {sequence, int(head % OWN_HEADS), first, range.start, range.steps() * STREAMED_HEADS};
    }

    StoredDs stored_ds(DsBlock* blocks, const Sizes& sizes) const {
        return {blocks, int(first_head) * STREAMED_HEADS, sizes};
    }
};

// "Keyed" is q or k, and "valued" is dO or v. With LOADS_DS, each consumer's block of dS takes the place of that.
using Keyed = Swizzled<STEP, KEY_DIM>;
using Valued = Either<LOADS_DS, DsBlock[CONSUMERS], Swizzled<STEP, VALUE_DIM>>;
using OwnKeyed = Swizzled<BLOCK_TOKENS, KEY_DIM>;
using OwnValued = Swizzled<BLOCK_TOKENS, VALUE_DIM>;
struct Absent {};

constexpr int KEYED_BYTES = sizeof(Keyed) + STREAMS_STATS * sizeof(StepStats);
constexpr int OWN_BYTES = !LOADS_DS * sizeof(OwnKeyed) + OWNS_VALUED * sizeof(OwnValued);
constexpr int BOOKKEEPING_BYTES = 512;
constexpr int stages_beside(int slots) {
    return (SHARED_BYTES - BOOKKEEPING_BYTES - slots * OWN_BYTES) / int(KEYED_BYTES + sizeof(Valued));
}
// A second slot for the owned tokens hides the next work tile's start. It is left out where the steps would get too
// few.
constexpr int WORK_SLOTS = stages_beside(2) >= 2 + OVERLAP ? 2 : 1;
constexpr int STAGES = lesser(stages_beside(WORK_SLOTS), 4);
static_assert(STAGES >= 2);

struct Shared {
    Keyed keyed[STAGES];
    Valued valued[STAGES];
    Either<LOADS_DS, Absent, OwnKeyed> own_keyed[WORK_SLOTS];
    Either<OWNS_VALUED, OwnValued, Absent> own_valued[WORK_SLOTS];
    Either<STREAMS_STATS, StepStats, Absent> stats[STAGES];  // Loaded and released with `keyed`.
    WorkTile work_tiles[WORK_SLOTS];
    Pipeline<WORK_SLOTS, true> work_pipeline;
    Pipeline<STAGES, STREAMS_STATS> keyed_pipeline;
    Pipeline<STAGES, LOADS_DS> valued_pipeline;
};

// The producer thread's view of the kernel's parameters.
struct Producer {
    const TensorMap &own_keyed, &own_valued, &keyed, &valued;
    const TileScheduler& scheduler;
    TileCounter* tile_counter;
    const Sizes& sizes;
    const int* positions;
    const QueryStats* stats;
    int tiles;
    DsBlock* ds_blocks;

    // A template, so that what is absent need not compile.
    template <class Memory> void run(Memory& s) const {
        constexpr int STEPS_TO_SCHEDULE = 2;  // About the time that the atomic takes.
        const auto take = [&](u32 work_count) { return work_count < scheduler.quota ? tile_counter->take() : ~0u; };
        for (u32 work_count = 0, steps = 0, index = take(0);; work_count++) {
            const WorkTile work = scheduler.work_tile(index, sizes, positions);
            const int slot = work_count % WORK_SLOTS;
            s.work_pipeline.producer_acquire(work_count);
            s.work_tiles[slot] = work;
            Mbarrier& barrier = s.work_pipeline.producer_expect_tx(work_count, work.exists() ? OWN_BYTES : 0);
            if (!work.exists()) return tile_counter->finish(gridDim.x);
            const int head = work.head / HEAD_SPLITS;
            if constexpr (!LOADS_DS)
                s.own_keyed[slot].tma_load_head(own_keyed, work.sequence, work.first, head, barrier);
            if constexpr (OWNS_VALUED)
                s.own_valued[slot].tma_load_head(own_valued, work.sequence, work.first, head, barrier);
            if (work.steps < STEPS_TO_SCHEDULE) index = take(work_count + 1);
            UNROLL_BY(1) for (int step = 0; step < work.steps; step++) {
                if (step + STEPS_TO_SCHEDULE == work.steps) index = take(work_count + 1);
                fetch_step(s, steps++, work, work.token_at(step), work.head_at(step));
            }
        }
    }

    template <class Memory> void fetch_step(Memory& s, u32 n, const WorkTile& work, int token, int head) const {
        const int sequence = work.sequence;
        s.keyed_pipeline.producer_acquire(n);
        Mbarrier& barrier = s.keyed_pipeline.producer_expect_tx(n, KEYED_BYTES);
        s.keyed[n % STAGES].tma_load_head(keyed, sequence, token, head, barrier);
        if (STREAMS_STATS) {
            cp_async_bulk(&s.stats[n % STAGES], stats + stats_index(sequence, head, token / TILE, tiles),
                          sizeof(StepStats), barrier);
        }
        s.valued_pipeline.producer_acquire(n);
        if constexpr (LOADS_DS) {
            fetch_ds(s, n, work, token / WGMMA_M, OWNS_KEYS ? head : work.head);
        } else {
            s.valued[n % STAGES].tma_load_head(valued, sequence, token, head,
                                               s.valued_pipeline.producer_expect_tx(n, sizeof(Valued)));
        }
    }

    template <class Memory> void fetch_ds(Memory& s, u32 n, const WorkTile& work, int streamed, int query_head) const {
        const StoredDs ds = scheduler.stored_ds(ds_blocks, sizes);
        const auto for_each_block = [&](auto visit) {
            UNROLL for (int consumer = 0; consumer < CONSUMERS; consumer++) {
                const int own = work.first / WGMMA_M + consumer;
                const int keys = OWNS_KEYS ? own : streamed;
                const int queries = OWNS_KEYS ? streamed : own;
                if (ds.has(keys, queries))
                    visit(consumer, ds.blocks + ds.index(work.sequence, query_head, keys, queries));
            }
        };
        int bytes = 0;
        for_each_block([&](int, const DsBlock*) { bytes += sizeof(DsBlock); });
        Mbarrier& barrier = s.valued_pipeline.producer_expect_tx(n, bytes);
        for_each_block([&](int consumer, const DsBlock* block) {
            cp_async_bulk(&s.valued[n % STAGES][consumer], block, sizeof(DsBlock), barrier);
        });
    }
};
