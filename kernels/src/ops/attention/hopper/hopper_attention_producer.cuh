// How the Hopper tier's blocks get their work and their operands.
//
// A block draws jobs from a counter. One thread, the producer, runs ahead: it plans each job and has the copy engine
// fill shared memory for the warpgroups. No block waits for another, and a job's result does not depend on who draws
// it, so any number of blocks may run at once, beside any other work.
#pragma once
#include "attention_keys.cuh"
#include "hopper_warpgroup.cuh"

constexpr int GROUPS = BLOCK_TOKENS / WGMMA_M;
constexpr bool OWNS_KEYS = DK || DV, OWNS_VALUED = DQ || DK;
constexpr int OWN_HEADS = OWNS_KEYS ? KV_HEADS : HEADS, STREAMED_HEADS = OWNS_KEYS ? SHARING : 1;

// BLOCK_TOKENS tokens of one head, from `first` on, and the steps that they need of the other side, from token `start`
// on. Keys take each step of queries once for every head that shares them.
struct Job {
    int sequence, head, first, start, steps;

    bool exists() const { return steps >= 0; }
    int token_at(u32 step) const { return start + step / STREAMED_HEADS * STEP; }
    int head_at(u32 step) const { return OWNS_KEYS ? head * SHARING + step % SHARING : head / SHARING; }
};

constexpr Job NO_JOB = {0, 0, 0, 0, -1};

// The order of the jobs. Heads run in small parties, so that what they stream stays in the L2 cache. A party's longest
// jobs come first, so that the launch ends evenly.
struct Schedule {
    u32 heads;     // Over all sequences.
    u32 per_head;  // Jobs.
    u32 together;  // Heads in a full party.
    u32 quota;     // The most jobs for one block.

    Job job(u32 ticket, const Sizes& sizes, const int* positions) const {
        if (ticket >= heads * per_head) return NO_JOB;
        // Counting from the end leaves the last heads a full party.
        const u32 later = heads * per_head - 1 - ticket, first_head = later / (together * per_head) * together;
        const u32 party = lesser(together, heads - first_head), place = later - first_head * per_head;
        const u32 head = first_head + place % party, length_rank = place / party;
        const int sequence = head / OWN_HEADS,
                  first = (OWNS_KEYS ? per_head - 1 - length_rank : length_rank) * BLOCK_TOKENS;
        const Mask mask(sizes, positions, sequence);
        const Range range =
            OWNS_KEYS ? mask.queries_for(first, BLOCK_TOKENS).from_whole_step() : mask.keys_for(first, BLOCK_TOKENS);
        return {sequence, int(head % OWN_HEADS), first, range.start, range.steps() * STREAMED_HEADS};
    }
};

// "Keyed" is q or k, and "valued" is dO or v.
using Keyed = Swizzled<STEP, KEY_DIM>;
using Valued = Swizzled<STEP, VALUE_DIM>;
using OwnKeyed = Swizzled<BLOCK_TOKENS, KEY_DIM>;
using OwnValued = Swizzled<BLOCK_TOKENS, VALUE_DIM>;
struct Absent {};

constexpr int KEYED_BYTES = sizeof(Keyed) + OWNS_KEYS * sizeof(StepStats),
              OWN_BYTES = sizeof(OwnKeyed) + OWNS_VALUED * sizeof(OwnValued);
constexpr int BOOKKEEPING_BYTES = 512;
constexpr int stages_beside(int slots) {
    return (SHARED_BYTES - BOOKKEEPING_BYTES - slots * OWN_BYTES) / int(KEYED_BYTES + sizeof(Valued));
}
// A second slot for the owned tokens hides the next job's start. It is left out where the steps would get too few.
constexpr int JOB_SLOTS = stages_beside(2) >= 2 + OVERLAP ? 2 : 1, STAGES = lesser(stages_beside(JOB_SLOTS), 4);
static_assert(STAGES >= 2);

struct Shared {
    Keyed keyed[STAGES];
    Valued valued[STAGES];
    OwnKeyed own_keyed[JOB_SLOTS];
    Either<OWNS_VALUED, OwnValued, Absent> own_valued[JOB_SLOTS];
    Either<OWNS_KEYS, StepStats, Absent> stats[STAGES];  // They come and go with `keyed`.
    Job jobs[JOB_SLOTS];
    Pipeline<JOB_SLOTS, true> job_pipeline;
    Pipeline<STAGES, OWNS_KEYS> keyed_pipeline;
    Pipeline<STAGES, false> valued_pipeline;
};

struct Producer {
    const TensorMap &own_keyed, &own_valued, &keyed, &valued;
    const Schedule& schedule;
    u32* tickets;  // Starts at zero.
    const Sizes& sizes;
    const int* positions;
    const QueryStats* stats;
    int tiles;

    // A template, so that what is absent need not compile.
    template <class Memory> void run(Memory& s) const {
        for (u32 jobs = 0, steps = 0;; jobs++) {
            const Job job = jobs < schedule.quota ? schedule.job(atomicAdd(tickets, 1), sizes, positions) : NO_JOB;
            const int slot = jobs % JOB_SLOTS;
            s.job_pipeline.producer_acquire(jobs);
            s.jobs[slot] = job;
            Mbarrier& barrier = s.job_pipeline.producer_expect_tx(jobs, job.exists() ? OWN_BYTES : 0);
            if (!job.exists()) return;
            s.own_keyed[slot].tma_load_head(own_keyed, job.sequence, job.first, job.head, barrier);
            if constexpr (OWNS_VALUED)
                s.own_valued[slot].tma_load_head(own_valued, job.sequence, job.first, job.head, barrier);
            UNROLL_BY(1)
            for (int step = 0; step < job.steps; step++)
                fetch_step(s, steps++, job.sequence, job.token_at(step), job.head_at(step));
        }
    }

    void fetch_step(Shared& s, u32 n, int sequence, int token, int head) const {
        s.keyed_pipeline.producer_acquire(n);
        Mbarrier& barrier = s.keyed_pipeline.producer_expect_tx(n, KEYED_BYTES);
        s.keyed[n % STAGES].tma_load_head(keyed, sequence, token, head, barrier);
        if (OWNS_KEYS)
            cp_async_bulk(&s.stats[n % STAGES], stats + stats_index(sequence, head, token / TILE, tiles),
                          sizeof(StepStats), barrier);
        s.valued_pipeline.producer_acquire(n);
        s.valued[n % STAGES].tma_load_head(valued, sequence, token, head,
                                           s.valued_pipeline.producer_expect_tx(n, sizeof(Valued)));
    }
};
