// The LM head's GEMM with the first half of its softmax: each row's exponentials are summed span by span, where a span
// is a tile's part of a row. With STORES_EXPONENTIALS they are stored in place of the logits.
// Contract: of `problem.n` classes, the first `vocab` count. `spans` is [spans of a row, rows].
// Why:      the logits' gradient is the exponentials times a factor for each row. That factor can wait for the GEMMs
//           that follow, so no pass over the logits has to wait for their sum.
//
// A span holds 2^(logit log₂e − shift). Its shift is the multiple of STRIDE that brings its largest exponent below
// HIGHEST, so nothing overflows. That is 0 for logits from −22 to 44, and a row whose spans agree is not read again.
#include "hopper_epilogue.cuh"

static_assert(PASS_ROWS == 1);

// Both the exponentials and their row's factor then stay well inside bf16's range.
constexpr float STRIDE = 96;
constexpr float HIGHEST = 64;
constexpr float NEGLIGIBLE = -1e30f;
constexpr float UNIT_BITS = 23;
// The target's entry is divided by the objective's derivative by the log-sum-exp, which a z-loss can bring to zero.
constexpr float LEAST_SLOPE = 1e-6f;

struct alignas(8) Span {
    float shift, sum;
};

struct Softmax : EpilogueDefaults {
    int rows, vocab;
    const int* targets;
    Matrix<bf16> out;
    Span* spans;
    float* target_logits;
    Span span;  // Lane r keeps that of the warp's row r, so that the warp writes its 16 together.

    int load(int row, int) const { return STORES_EXPONENTIALS ? targets[row] : -1; }

    void apply(const Vector (&logits)[1], int target, int row, int col, bool inside) {
        Floats<VECTOR> values;
        UNROLL for (int i = 0; i < VECTOR; i++) values[i] = logits[0][i];
        if (col + VECTOR > vocab || (STORES_EXPONENTIALS && u32(target) - u32(col) < VECTOR)) {
            UNROLL for (int i = 0; i < VECTOR; i++) {
                if (col + i >= vocab) values[i] = NEGLIGIBLE;
                else if (col + i == target && inside) target_logits[row] = values[i];
            }
        }
        float most = values[0];
        UNROLL for (int i = 1; i < VECTOR; i++) most = fmaxf(most, values[i]);
        const float top = warp_max(__float2int_ru(most * LOG2_E));
        const float shift = STRIDE * ceilf((top - HIGHEST) * (1 / STRIDE));
        float sum = 0;
        UNROLL for (int i = 0; i < VECTOR; i++) sum += values[i] = ex2_approx(values[i] * LOG2_E - shift);
        // The warp sums in fixed point. No exponential is above 2^(top − shift), so the span's 256 add up to at most
        // 2³¹ units. An integer cannot be NaN, so that is checked separately.
        const bool is_finite = __all_sync(~0u, sum < infinity());
        const u32 units = warp_sum(__float2uint_rn(sum * ex2_approx(shift - top + UNIT_BITS)));
        sum = is_finite ? units * ex2_approx(top - shift - UNIT_BITS) : not_a_number();
        if (lane() == row % TILE) span = {shift, sum};
        if (inside) store_streaming(out.row(row) + col, STORES_EXPONENTIALS ? Vector::from(values) : logits[0]);
    }

    void end(const WorkTile& tile, int first_row) const {
        if (lane() < TILE && first_row + lane() < rows) spans[i64(tile.n / BLOCK_N) * rows + first_row + lane()] = span;
    }
};

CLUSTER_KERNEL(THREADS)
gemm_softmax(GEMM_PARAMETERS, int vocab, const int* targets, Matrix<bf16> out, Span* spans, float* target_logits) {
    run_gemm(GEMM_ARGUMENTS, Staged<Softmax>{problem, {{}, problem.m, vocab, targets, out, spans, target_logits}});
}

// One row's partial sums of exponentials: a span for each tile along N. A block works on each row.
struct RowSpans {
    const Span* spans;
    int rows, count;

    Span operator[](int index) const { return spans[i64(index) * rows + blockIdx.x]; }

    // A `value` of span `index`, under a larger `shift`. It is scaled in two halves, since the whole factor may be too
    // small for a float when the result is not.
    float rescaled(float value, int index, float shift) const {
        const float half = ex2_approx(((*this)[index].shift - shift) / 2);
        return value * half * half;
    }

    // Merges the row's spans into one shift and one sum.
    Span total() const {
        float shift = NEGLIGIBLE;
        float sum = 0;
        for (int i = threadIdx.x; i < count; i += DEFAULT_THREADS) shift = fmaxf(shift, (*this)[i].shift);
        shift = reduce<DEFAULT_THREADS>(shift, Max{});
        for (int i = threadIdx.x; i < count; i += DEFAULT_THREADS) sum += rescaled((*this)[i].sum, i, shift);
        return {shift, reduce<DEFAULT_THREADS>(sum, Add{})};
    }
};

// Sets each row's log-sum-exp, by merging the partial sums of exponentials (spans) that the GEMM's tiles left for it.
KERNEL(DEFAULT_THREADS) lse_of_spans(const Span* spans, int rows, int count, float* lse) {
    const Span total = RowSpans{spans, rows, count}.total();
    if (threadIdx.x == 0) lse[blockIdx.x] = (log2f(total.sum) + total.shift) * (1 / LOG2_E);
}

// Brings a row's exponentials to one shift, and takes their sum from the target's. Sets the row's losses, as
// `cross_entropy.cu` does, and the factor that turns the row into the logits' gradient.
KERNEL(DEFAULT_THREADS)
loss_of_spans(const Span* all_spans, int rows, int count, Matrix<bf16> exponentials, int cols, int vocab,
              const int* targets, const float* target_logits, float scale, float weight, float z_loss,
              Matrix<float> losses, float* factors) {
    const int row = blockIdx.x;
    const int target = targets[row];
    if (target < 0 || target >= vocab) {
        if (threadIdx.x == 0) losses[row][0] = factors[row] = 0;
        if (threadIdx.x == 0 && z_loss != 0) losses[row][1] = 0;
        return;
    }
    const RowSpans spans = {all_spans, rows, count};
    const auto [shift, sum] = spans.total();
    bool differs = false;
    for (int i = threadIdx.x; i < count; i += DEFAULT_THREADS) differs |= spans[i].shift < shift;
    if (__syncthreads_or(differs)) {
        for (int col = threadIdx.x * VECTOR; col < cols; col += DEFAULT_THREADS * VECTOR) {
            Floats<VECTOR> values = load<VECTOR>(exponentials[row] + col);
            UNROLL for (int i = 0; i < VECTOR; i++) values[i] = spans.rescaled(values[i], col / BLOCK_N, shift);
            store(exponentials[row] + col, values);
        }
        __syncthreads();
    }
    if (threadIdx.x > 0) return;
    const float exponent = target_logits[row] * LOG2_E - shift;
    const float lse = (log2f(sum) + shift) * (1 / LOG2_E);
    const float exact_slope = weight + 2 * z_loss * lse;
    const float slope = fabsf(exact_slope) < LEAST_SLOPE ? LEAST_SLOPE : exact_slope;
    exponentials[row][target] = to_bf16(ex2_approx(exponent) - sum * (weight / slope));
    losses[row][0] = (log2f(sum) - exponent) * (1 / LOG2_E);
    if (z_loss != 0) losses[row][1] = z_loss * lse * lse;
    factors[row] = scale * slope / sum;
}
