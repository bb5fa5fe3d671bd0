// g = -exp(A_log) softplus(a + dt_bias), or with BOUNDED, bound * sigmoid(exp(A_log) (a + dt_bias)).
// Tiling: a thread walks RUN tokens of one gate, and in the backward leaves its own partial sums.
#include "common.cuh"

constexpr int GATES = HEADS * CHANNELS;
constexpr int BATCH = 8;

// The log decay, and its derivatives by the biased input and by A_log.
struct Decay {
    float value, by_input, by_a_log;
};

Decay log_decay(float input, float rate, float bound) {
    if (BOUNDED) {
        const Curve curve = sigmoid(rate * input);
        return {bound * curve.value, bound * curve.slope * rate, bound * curve.slope * rate * input};
    }
    const Curve curve = softplus(input);
    return {-rate * curve.value, -rate * curve.slope, -rate * curve.value};
}

KERNEL(DEFAULT_THREADS) decay(Matrix<const bf16> a, const float* a_log, const float* dt_bias, Matrix<float> g,
                              i64 tokens, float bound) {
    const auto [run, gate] = own_cell(GATES, 1);
    const i64 end = lesser((run + 1) * RUN, tokens);
    const float rate = expf(a_log[gate / CHANNELS]);
    const float bias = dt_bias[gate];
    for (i64 base = run * RUN; base < end; base += BATCH) {
        float inputs[BATCH];
        UNROLL for (int n = 0; n < BATCH; n++) inputs[n] = to_float(a[lesser(base + n, end - 1)][gate]) + bias;
        UNROLL for (int n = 0; n < BATCH; n++) {
            if (base + n < end) {
                g[base + n][gate] = log_decay(inputs[n], rate, bound).value;
            }
        }
    }
}

// The partial sums are da_log [runs, CHANNELS, HEADS] and ddt_bias [runs, GATES].
KERNEL(DEFAULT_THREADS) decay_backward(Matrix<const bf16> a, const float* a_log, const float* dt_bias,
                                       Matrix<const float> dg, Matrix<bf16> da, float* da_log, float* ddt_bias,
                                       i64 tokens, i64 cols, float bound) {
    const auto [run, gate] = own_cell(cols, 1);
    const i64 first = run * RUN;
    const i64 end = lesser(first + RUN, tokens);
    if (first >= tokens || gate >= GATES) {
        for (i64 t = first; t < end; t++) da[t][gate] = to_bf16(0);
        return;
    }
    const float rate = expf(a_log[gate / CHANNELS]);
    const float bias = dt_bias[gate];
    float by_a_log = 0;
    float by_bias = 0;
    for (i64 base = first; base < end; base += BATCH) {
        float inputs[BATCH], upstream[BATCH];
        UNROLL for (int n = 0; n < BATCH; n++) {
            const i64 t = lesser(base + n, end - 1);
            inputs[n] = to_float(a[t][gate]) + bias;
            upstream[n] = dg[t][gate];
        }
        UNROLL for (int n = 0; n < BATCH; n++) {
            if (base + n >= end) break;
            const Decay decay = log_decay(inputs[n], rate, bound);
            da[base + n][gate] = to_bf16(upstream[n] * decay.by_input);
            by_a_log += upstream[n] * decay.by_a_log;
            by_bias += upstream[n] * decay.by_input;
        }
    }
    da_log[(run * CHANNELS + gate % CHANNELS) * HEADS + gate / CHANNELS] = by_a_log;
    ddt_bias[run * GATES + gate] = by_bias;
}
