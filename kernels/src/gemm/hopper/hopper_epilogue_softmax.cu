// The LM head's GEMM with the first half of its softmax: each row's exponentials are summed span by span, where a span
// is a tile's part of a row. It stores the logits, or their exponentials in bf16 or FP8.
// Contract: of `problem.n` classes, the first `vocab` count, and targets number them from `first` on. `spans` is
//           [spans of a row, rows].
// Why:      the logits' gradient is the exponentials times a factor for each row. That factor can wait for the GEMMs
//           that follow, so no pass over the logits has to wait for their sum.
//
// A span holds 2^(logit log₂e − shift). In bf16 its shift is the multiple of STRIDE that brings its largest exponent
// below HIGHEST, so nothing overflows. That is 0 for logits from −22 to 44, and a row whose spans agree is not read
// again. In FP8 the shift brings the largest exponent to the top of the range, and the target's entry is left out.
#include "fp8.cuh"
#include "hopper_epilogue.cuh"
#include "hopper_softmax_span.cuh"

enum Kept { LOGITS, BF16_EXPONENTIALS, FP8_EXPONENTIALS };
constexpr Kept STORED = Kept(STORES);
using Element = Either<STORED == FP8_EXPONENTIALS, u8, bf16>;

// Both the exponentials and their row's factor then stay well inside bf16's range.
constexpr float STRIDE = 96;
constexpr float HIGHEST = 64;
// The exponent of a span that has only padding.
constexpr float LOWEST = -1e9f;
constexpr u32 MINUS_INFINITY = 0xff80;  // In bf16.

// Four lanes share a row, so that a maximum or a sum takes two shuffles for each 64 logits. They are
// adjacent, since only eight adjacent lanes' stores of 16 bytes are coalesced.
struct Softmax : EpilogueDefaults {
    static constexpr bool TAKES_HALVES = true;
    static constexpr int LANES = WARP / HALF_ROWS;
    static constexpr int VECTORS = BLOCK_N / VECTOR / LANES;
    // The adjacent vectors that make one store of 16 bytes.
    static constexpr int GROUP = sizeof(bf16) / sizeof(Element);

    const Problem& problem;
    int vocab, first;
    const int* targets;
    Matrix<Element> out;
    Span* spans;
    float* target_logits;

    // Where a lane's `index`th vector lies in its row of the tile.
    static int place(int index) { return (index / GROUP * LANES + lane() % LANES) * GROUP + index % GROUP; }

    // `wait` returns the staged half that starts at `first_row`, and `release` gives it back.
    template <class Wait, class Release>
    void take_half(const WorkTile& tile, int first_row, Wait wait, Release release) const {
        // Eight adjacent lanes read two rows, which are chosen to lie in different banks.
        const int own_row = GROUP == 1 ? lane() / LANES % 2 * 4 + lane() / 8 : lane() / LANES;
        const int row = first_row + own_row;
        const bool inside = row < problem.m;
        const bool leads = inside && lane() % LANES == 0;
        const u32 target = STORED != LOGITS && leads ? u32(targets[row]) - u32(first + tile.n) : BLOCK_N;
        StagedRows& staged = wait();
        if (target < BLOCK_N) {
            bf16& logit = reinterpret_cast<bf16*>(staged[own_row])[target];
            target_logits[row] = to_float(logit);
            if (STORED == FP8_EXPONENTIALS) logit = {MINUS_INFINITY};
        }
        __syncwarp();
        Vector logits[VECTORS];
        UNROLL for (int i = 0; i < VECTORS; i++) logits[i] = staged[own_row][place(i)];
        release();

        Element* to = out.row(row) + tile.n;
        const int cols = inside ? problem.n - tile.n : 0;
        if constexpr (STORED == LOGITS) {
            UNROLL for (int i = 0; i < VECTORS; i++) store(to, cols, i, logits[i].pairs);
        }
        if (tile.n + BLOCK_N > vocab) mask(logits, vocab - tile.n);
        const float shift = shift_for(logits);
        float sum = 0;
        UNROLL for (int i = 0; i < VECTORS; i += GROUP) {
            u32 words[4];
            UNROLL for (int n = 0; n < GROUP; n++) sum += exponentials(logits[i + n], shift, words + 4 / GROUP * n);
            if constexpr (STORED != LOGITS) store(to, cols, i, words);
        }
        sum = reduce<LANES>(sum, Add{});
        if (leads) spans[i64(tile.n / BLOCK_N) * problem.m + row] = {shift, sum};
    }

    static void store(Element* row, int cols, int index, const u32 (&words)[4]) {
        st_global_cs(row + place(index) * VECTOR, words, place(index) * VECTOR < cols);
    }

    // Sets the logits from the tile's column `classes` on to minus infinity.
    static void mask(Vector (&logits)[VECTORS], int classes) {
        UNROLL for (int i = 0; i < VECTORS; i++) {
            const int kept = classes - place(i) * VECTOR;
            UNROLL for (int pair = 0; pair < VECTOR / 2; pair++) {
                u32& bits = logits[i].pairs[pair];
                if (2 * pair >= kept) bits = MINUS_INFINITY;
                if (2 * pair + 1 >= kept) bits = bits & 0xffff | MINUS_INFINITY << 16;
            }
        }
    }

    static float shift_for(const Vector (&logits)[VECTORS]) {
        u32 pairs[2] = {logits[0].pairs[0], logits[0].pairs[1]};
        UNROLL for (int i = 2; i < VECTORS * 4; i++) pairs[i % 2] =
            max_bf16x2(pairs[i % 2], logits[i / 4].pairs[i % 4]);
        const u32 pair = max_bf16x2(pairs[0], pairs[1]);
        const float most = reduce<LANES>(fmaxf(unpack_bf16(pair, 0), unpack_bf16(pair, 1)), Max{});
        const float top = ceilf(fmaxf(most * LOG2_E, LOWEST));
        return STORED == FP8_EXPONENTIALS ? top - TOP_EXPONENT : STRIDE * ceilf((top - HIGHEST) * (1 / STRIDE));
    }

    // Packs a vector's exponentials into `words`, and returns their sum.
    static float exponentials(const Vector& logits, float shift, u32* words) {
        float sums[2];
        UNROLL for (int half = 0; half < 2; half++) {
            Floats<4> e;
            UNROLL for (int i = 0; i < 4; i++) e[i] = ex2_approx(logits[4 * half + i] * LOG2_E - shift);
            sums[half] = (e[0] + e[1]) + (e[2] + e[3]);
            if constexpr (STORED == FP8_EXPONENTIALS) {
                words[half] = pack_fp8<FRACTION_BITS>(e[0], e[1]) | pack_fp8<FRACTION_BITS>(e[2], e[3]) << 16;
            } else {
                words[2 * half] = pack_bf16(e[0], e[1]);
                words[2 * half + 1] = pack_bf16(e[2], e[3]);
            }
        }
        return sums[0] + sums[1];
    }
};

CLUSTER_KERNEL(THREADS)
gemm_softmax(GEMM_PARAMETERS, int vocab, int first, const int* targets, Matrix<Element> out, Span* spans,
             float* target_logits) {
    run_gemm(GEMM_ARGUMENTS, Staged<Softmax>{problem, {{}, problem, vocab, first, targets, out, spans, target_logits}});
}
