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

static_assert(PASS_ROWS == 1);

// Both the exponentials and their row's factor then stay well inside bf16's range.
constexpr float STRIDE = 96;
constexpr float HIGHEST = 64;
constexpr float UNIT_BITS = 23;

struct Softmax : EpilogueDefaults {
    int rows, vocab, first;
    const int* targets;
    Matrix<Element> out;
    Span* spans;
    float* target_logits;
    Span span;  // Lane r keeps that of the warp's row r, so that the warp writes its 16 together.

    int load(int row, int) const { return STORED == LOGITS ? -1 : targets[row]; }

    void apply(const Vector (&logits)[1], int target, int row, int col, bool inside) {
        Floats<VECTOR> values;
        UNROLL for (int i = 0; i < VECTOR; i++) values[i] = logits[0][i];
        // Counted from this vector's first column.
        const int classes = vocab - col;
        const u32 own_target = u32(target) - u32(first + col);
        if (classes < VECTOR || (STORED != LOGITS && own_target < VECTOR)) {
            float target_logit = 0;
            UNROLL for (int i = 0; i < VECTOR; i++) {
                if (i == own_target) target_logit = values[i];
                if (i >= classes || (STORED == FP8_EXPONENTIALS && i == own_target)) values[i] = NEGLIGIBLE;
            }
            if (STORED != LOGITS && own_target < VECTOR && inside) target_logits[row] = target_logit;
        }
        float most = values[0];
        UNROLL for (int i = 1; i < VECTOR; i++) most = fmaxf(most, values[i]);
        const float top = warp_max(__float2int_ru(most * LOG2_E));
        const float shift =
            STORED == FP8_EXPONENTIALS ? top - TOP_EXPONENT : STRIDE * ceilf((top - HIGHEST) * (1 / STRIDE));
        float sum = 0;
        UNROLL for (int i = 0; i < VECTOR; i++) sum += values[i] = ex2_approx(values[i] * LOG2_E - shift);
        // The warp sums in fixed point. No exponential is above 2^(top − shift), so the span's 256 add up to at most
        // 2³¹ units. An integer cannot be NaN, so that is checked separately.
        const bool is_finite = __all_sync(~0u, sum < infinity());
        const u32 units = warp_sum(__float2uint_rn(sum * ex2_approx(shift - top + UNIT_BITS)));
        sum = is_finite ? units * ex2_approx(top - shift - UNIT_BITS) : not_a_number();
        if (lane() == row % TILE) span = {shift, sum};
        if (inside) store(out.row(row) + col, logits[0], values);
    }

    static void store(bf16* to, const Vector& logits, const Floats<VECTOR>& exponentials) {
        store_streaming(to, STORED == LOGITS ? logits : Vector::from(exponentials));
    }

    static void store(u8* to, const Vector&, const Floats<VECTOR>& exponentials) {
        const auto pair = [&](int i) { return pack_fp8<FRACTION_BITS>(exponentials[i], exponentials[i + 1]); };
        st_global(reinterpret_cast<uint2*>(to), uint2{pair(0) | pair(2) << 16, pair(4) | pair(6) << 16});
    }

    void end(const WorkTile& tile, int first_row) const {
        if (lane() < TILE && first_row + lane() < rows) spans[i64(tile.n / BLOCK_N) * rows + first_row + lane()] = span;
    }
};

CLUSTER_KERNEL(THREADS)
gemm_softmax(GEMM_PARAMETERS, int vocab, int first, const int* targets, Matrix<Element> out, Span* spans,
             float* target_logits) {
    run_gemm(GEMM_ARGUMENTS,
             Staged<Softmax>{problem, {{}, problem.m, vocab, first, targets, out, spans, target_logits}});
}
