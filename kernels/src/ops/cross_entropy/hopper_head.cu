// The head's product with its cross-entropy. The logits' gradient is left as `powers`, times a factor for each row.
// Contract: of `sizes.cols` classes, the first `vocab` count. A span is a job's part of a row, and has a record in
//           `spans`.
// Why:      a factor can wait for the products that follow, so no pass over the logits has to wait for their sum.
//
// A span holds 2^(logit log₂e − shift). Its shift is the multiple of STRIDE that brings its largest exponent below
// HIGHEST, so nothing overflows. That is 0 for logits from −22 to 44, and a row whose spans agree is not read again.
#include "hopper_fused.cuh"

// Both the powers and their row's factor then stay well inside bf16's range.
constexpr float STRIDE = 96, HIGHEST = 64;
constexpr float NEGLIGIBLE = -1e30f, UNIT_BITS = 23;

float not_a_number() { return __uint_as_float(0x7fffffff); }

struct alignas(8) Span {
    float shift, sum;
};

struct Powers {
    static constexpr bool B_DOWN = false;
    static constexpr int PARTS = 1;

    Sizes sizes;
    int vocab;
    const int* targets;
    Matrix<bf16> powers;
    Span* spans;
    float* target_logits;

    int read(int row, int) const { return targets[lesser(row, sizes.rows - 1)]; }
    void expect(int, int) const {}
    void write(const Vector (&logits)[PARTS], int target, int row, int col) const {
        Floats<VECTOR> values;
        UNROLL for (int i = 0; i < VECTOR; i++) values[i] = logits[0][i];
        if (col + VECTOR > vocab || u32(target) - u32(col) < VECTOR) {
            UNROLL for (int i = 0; i < VECTOR; i++) {
                if (col + i >= vocab) values[i] = NEGLIGIBLE;
                else if (col + i == target && row < sizes.rows) target_logits[row] = values[i];
            }
        }
        float most = NEGLIGIBLE, sum = 0;
        UNROLL for (int i = 0; i < VECTOR; i++) most = fmaxf(most, values[i]);
        const float top = warp_max(__float2int_ru(most * LOG2_E)),
                    shift = STRIDE * ceilf((top - HIGHEST) * (1 / STRIDE));
        UNROLL for (int i = 0; i < VECTOR; i++) sum += values[i] = ex2_approx(values[i] * LOG2_E - shift);
        // No power is above 2^(top − shift), so the span's 256 add up to at most 2³¹ units. An integer cannot be NaN,
        // so that goes apart.
        const bool is_finite = __all_sync(~0u, sum < infinity());
        const u32 units = warp_sum(__float2uint_rn(sum * ex2_approx(shift - top + UNIT_BITS)));
        sum = is_finite ? units * ex2_approx(top - shift - UNIT_BITS) : not_a_number();
        if (!sizes.has(row, col)) return;
        store_once(powers[row] + col, Vector::from(values));
        if (lane() == 0) spans[i64(row) * sizes.across(JOB_COLS) + col / JOB_COLS] = {shift, sum};
    }
};

CLUSTER_KERNEL(THREADS) head_powers(FUSED_PARAMETERS, int vocab, const int* targets, Matrix<bf16> powers, Span* spans,
                                    float* target_logits) {
    Fused<Powers>{a, b, sizes, {sizes, vocab, targets, powers, spans, target_logits}, quota, counter}.run();
}

// A block brings a row's spans to one shift, takes their sum from the target's power, and sets the row's loss and
// factor.
KERNEL(DEFAULT_THREADS) head_losses(Matrix<bf16> powers, int cols, int vocab, const Span* all_spans, const int* targets,
                                    const float* target_logits, float scale, float* losses, float* factors) {
    const int row = blockIdx.x, count = (cols + JOB_COLS - 1) / JOB_COLS, target = targets[row];
    if (target < 0 || target >= vocab) {
        if (threadIdx.x == 0) losses[row] = factors[row] = 0;
        return;
    }
    const Span* spans = all_spans + i64(row) * count;
    float shift = NEGLIGIBLE, least = -NEGLIGIBLE, sum = 0;
    for (int i = threadIdx.x; i < count; i += DEFAULT_THREADS)
        shift = fmaxf(shift, spans[i].shift), least = fminf(least, spans[i].shift);
    shift = reduce<DEFAULT_THREADS>(shift, Max{});
    // In two halves, since the whole factor may be too small for a float when the result is not.
    const auto lowered = [&](float value, int span) {
        const float half = ex2_approx((spans[span].shift - shift) / 2);
        return value * half * half;
    };
    for (int i = threadIdx.x; i < count; i += DEFAULT_THREADS) sum += lowered(spans[i].sum, i);
    sum = reduce<DEFAULT_THREADS>(sum, Add{});
    if (__syncthreads_or(least < shift)) {
        for (int col = threadIdx.x * VECTOR; col < cols; col += DEFAULT_THREADS * VECTOR) {
            Floats<VECTOR> values = load<VECTOR>(powers[row] + col);
            UNROLL for (int i = 0; i < VECTOR; i++) values[i] = lowered(values[i], col / JOB_COLS);
            store(powers[row] + col, values);
        }
        __syncthreads();
    }
    if (threadIdx.x > 0) return;
    const float exponent = target_logits[row] * LOG2_E - shift;
    powers[row][target] = to_bf16(ex2_approx(exponent) - sum);
    losses[row] = (log2f(sum) - exponent) * (1 / LOG2_E);
    factors[row] = scale / sum;
}
