// The second half of the LM head's softmax, after `hopper_epilogue_softmax.cu`: a block finishes each row.
// Contract: `spans` is [spans of a row, rows], and a span has BLOCK_N columns. A row has the `vocab` classes from
//           `first` on.
#include "fp8.cuh"
#include "hopper_softmax_span.cuh"

constexpr int VECTOR = 8;
// The target's entry is divided by the objective's derivative by the log-sum-exp, which a z-loss can bring to zero.
constexpr float LEAST_SLOPE = 1e-6f;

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

// Sets each row's log-sum-exp. If there are `targets`, the spans lack their logits.
KERNEL(DEFAULT_THREADS) lse_of_spans(const Span* spans, int rows, int count, int vocab, int first, const int* targets,
                                     const float* target_logits, float* lse) {
    const auto [shift, sum] = RowSpans{spans, rows, count}.total();
    if (threadIdx.x > 0) return;
    const bool held = targets && u32(targets[blockIdx.x] - first) < u32(vocab);
    const float target = held ? target_logits[blockIdx.x] * LOG2_E : NEGLIGIBLE;
    const float most = fmaxf(shift, target);
    lse[blockIdx.x] = (log2f(sum * exp2f(shift - most) + exp2f(target - most)) + most) * (1 / LOG2_E);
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

// Two E5M2 bytes, each times a power of two. They are the upper halves of two f16.
u32 rescale_pair(u32 word, int pair, float factor) {
    float low, high;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(low), "=f"(high)
        : "r"(__byte_perm(word, 0, pair ? 0x3424 : 0x1404)));
    return pack_fp8<FRACTION_BITS>(low * factor, high * factor) << 16 * pair;
}

// Turns a row of FP8 exponentials into the logits' gradient under one scale for all rows, short of a factor from 1/2
// to 1. Each span is only multiplied by a power of two, so nothing is rounded twice. Sets the row's losses, that
// factor, and the gradient's entry at its target. A target counts if it is below `classes`.
KERNEL(DEFAULT_THREADS)
gradient_of_spans(const Span* all_spans, int rows, int count, Matrix<u8> exponentials, int cols, int vocab, int first,
                  int classes, const int* targets, const float* target_logits, Matrix<const float> part_lse, int parts,
                  float scale, float weight, float z_loss, const float* bound, float* tensor_scale,
                  Matrix<float> losses, float* factors, float* at_targets) {
    constexpr int BYTES = sizeof(uint4);
    constexpr int IN_FLIGHT = 4;
    const int row = blockIdx.x;
    const bool is_counted = u32(targets[row]) < u32(classes);
    const bool held = is_counted && u32(targets[row] - first) < u32(vocab);
    const TokenLoss loss = {scale, weight, z_loss, lse_of_parts(part_lse, parts, row), held ? target_logits[row] : 0,
                            held};
    // Without its factor an entry is up to twice as large.
    const float unit = scale_value(scale_for(2 * *bound));
    const bool is_zero = !is_counted || loss.factor() == 0;
    const float exponent = log2f(fabsf(loss.factor()) / unit) - loss.lse;
    const float whole = ceilf(exponent);
    if (threadIdx.x == 0) {
        loss.write(losses[row]);
        at_targets[row] = loss.at_target();
        factors[row] = is_zero ? 0 : copysignf(exp2f(exponent - whole), loss.factor());
        if (row == 0) *tensor_scale = unit;
    }

    const RowSpans spans = {all_spans, rows, count};
    uint4* vectors = reinterpret_cast<uint4*>(exponentials[row]);
    const int last = cols / BYTES - 1;
    for (int start = threadIdx.x; start <= last; start += IN_FLIGHT * DEFAULT_THREADS) {
        uint4 loaded[IN_FLIGHT];
        float shifts[IN_FLIGHT];
        UNROLL for (int n = 0; n < IN_FLIGHT; n++) {
            const int vector = lesser(start + n * DEFAULT_THREADS, last);
            loaded[n] = start + n * DEFAULT_THREADS <= last ? vectors[vector] : uint4{};
            shifts[n] = spans[vector * BYTES / BLOCK_N].shift;
        }
        UNROLL for (int n = 0; n < IN_FLIGHT; n++) {
            const float factor = is_zero ? 0 : with_exponent(fminf(fmaxf(shifts[n] + whole + 127, 0), 254));
            const auto rescale = [&](u32 word) {
                return rescale_pair(word, 0, factor) | rescale_pair(word, 1, factor);
            };
            const uint4 result = {rescale(loaded[n].x), rescale(loaded[n].y), rescale(loaded[n].z),
                                  rescale(loaded[n].w)};
            if (start + n * DEFAULT_THREADS <= last) st_global(vectors + start + n * DEFAULT_THREADS, result);
        }
    }
}
