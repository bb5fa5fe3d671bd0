// The memory traffic of a collective: each move reads its source once, and fills its target with copies of it.
// Contract: a target overlaps no source, unless it is its own move's; a move without a source writes noise.
// Tiling:   blocks take turns at pieces of THREADS * DEPTH words; a word is 16 bytes where the move is aligned to that.
// Why:      `transfer` stands in for NCCL, whose few blocks each hold an SM from their own start until the links have
//           carried their share. DEPTH loads in flight let 16 SMs outrun NVLink, so the clock alone sets the pace.
#include "common.cuh"
#if CLUSTER_BLOCKS > 1
#include "hopper_instructions.cuh"
#else
#define CLUSTER_KERNEL KERNEL
#endif

constexpr int DEPTH = 4;

struct Move {
    i64 source, source_bytes, target, target_bytes;
};
struct Moves {
    Move moves[PER_ARGUMENT];
};

// Two bf16 values of either sign, between 2^-7 and 2^-5. As an f32 it is such a value too.
u32 noise(u32 index) {
    const u32 mixed = index * 0x9e3779b9u;
    return (mixed ^ mixed >> 15) * 0x85ebca6bu & 0x80ff80ffu | 0x3c003c00u;
}
void draw(uint4& word, u32 i) { word = {noise(4 * i), noise(4 * i + 1), noise(4 * i + 2), noise(4 * i + 3)}; }
void draw(unsigned char& word, u32 i) { word = noise(i / 4) >> i % 4 * 8; }

u32 digest(const uint4& word) { return word.x ^ word.y ^ word.z ^ word.w; }
u32 digest(unsigned char word) { return word; }

// Holds a block back to the links' rate.
struct Pace {
    i64 start;
    float nanoseconds_per_byte;
    // The bytes of the moves that are done.
    i64 done;
    // A digest of all that was read, which keeps the compiler from dropping the loads.
    u32 seen;

    void wait_for(i64 bytes) const {
        const i64 due = start + i64(nanoseconds_per_byte * float(done + bytes));
        while (nanoseconds_per_byte > 0 && nanoseconds() < due) {}
    }
};

template <class Word> void run(const Move& move, Pace& pace) {
    const Word* source = reinterpret_cast<const Word*>(move.source);
    Word* target = reinterpret_cast<Word*>(move.target);
    const i64 sources = move.source_bytes / i64(sizeof(Word));
    const i64 targets = move.target_bytes / i64(sizeof(Word));
    const i64 count = greater(sources, targets);
    for (i64 piece = i64(blockIdx.x) * THREADS * DEPTH; piece < count; piece += i64(gridDim.x) * THREADS * DEPTH) {
        pace.wait_for((piece - i64(blockIdx.x) * THREADS * DEPTH) * i64(sizeof(Word)));
        const i64 first = piece + threadIdx.x;
        const i64 from = sources ? first % sources : 0;
        Word words[DEPTH];
        UNROLL for (int i = 0; i < DEPTH; i++) {
            const i64 at = from + i * THREADS;
            if (sources) words[i] = source[at < sources ? at : at % sources];
            else draw(words[i], u32(first + i * THREADS));
        }
        UNROLL for (int i = 0; i < DEPTH; i++) {
            if (first + i * THREADS < targets) st_global(target + first + i * THREADS, words[i]);
            pace.seen ^= digest(words[i]);
        }
    }
    pace.done += count * i64(sizeof(Word));
}

void run(const Moves& moves, Pace& pace) {
    UNROLL_BY(1) for (int index = 0; index < PER_ARGUMENT; index++) {
        // Chosen without indexing, which would copy the argument to local memory.
        Move move = moves.moves[0];
        UNROLL for (int other = 1; other < PER_ARGUMENT; other++) move = other == index ? moves.moves[other] : move;
        if ((move.source | move.source_bytes | move.target | move.target_bytes) % 16 == 0) run<uint4>(move, pace);
        else run<unsigned char>(move, pace);
    }
}

CLUSTER_KERNEL(THREADS) transfer(Moves a, Moves b, Moves c, float nanoseconds_per_byte) {
    Pace pace = {nanoseconds(), nanoseconds_per_byte};
    run(a, pace), run(b, pace), run(c, pace);
    pace.wait_for(0);
    reinterpret_cast<volatile u32*>(dynamic_shared())[threadIdx.x] = pace.seen;
}

KERNEL(THREADS) fill(Moves a, Moves b, Moves c) {
    Pace pace = {};
    run(a, pace), run(b, pace), run(c, pace);
}
