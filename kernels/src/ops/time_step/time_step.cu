// beta = clamp(softplus(a + dt_bias), least, most) and g = -exp(A_log) beta.
// Tiling: one element per thread, as there are only a few per token. In the backward, that element of RUN tokens.
#include "common.cuh"

Curve step_size(float input, float least, float most) {
    const Curve step = softplus(input);
    return step.value < least ? Curve{least, 0} : step.value > most ? Curve{most, 0} : step;
}

KERNEL(DEFAULT_THREADS) time_step(Matrix<const bf16> a, const float* a_log, const float* dt_bias, Matrix<float> g,
                                  Matrix<float> beta, i64 tokens, i64 heads, float least, float most) {
    const auto [token, head] = own_cell(heads, 1);
    if (token >= tokens) return;
    const float step = step_size(to_float(a[token][head]) + dt_bias[head], least, most).value;
    beta[token][head] = step;
    g[token][head] = -expf(a_log[head]) * step;
}

// `partial` gets the gradients of A_log and dt_bias side by side, for each run.
KERNEL(DEFAULT_THREADS) time_step_backward(Matrix<const bf16> a, const float* a_log, const float* dt_bias,
                                           Matrix<const float> dg, Matrix<const float> dbeta, Matrix<bf16> da,
                                           Matrix<float> partial, i64 tokens, i64 cols, i64 heads, float least,
                                           float most) {
    const auto [run, col] = own_cell(cols, 1);
    if (run * RUN >= tokens) return;
    const i64 head = lesser(col, heads - 1);
    const float rate = -expf(a_log[head]);
    float inputs[RUN], dgs[RUN], dbetas[RUN];
    UNROLL for (int n = 0; n < RUN; n++) {
        const i64 token = lesser(run * RUN + n, tokens - 1);
        inputs[n] = to_float(a[token][head]) + dt_bias[head];
        dgs[n] = dg[token][head];
        dbetas[n] = dbeta[token][head];
    }
    float da_log = 0;
    float ddt_bias = 0;
    UNROLL for (int n = 0; n < RUN; n++) {
        if (run * RUN + n >= tokens) break;
        const Curve step = step_size(inputs[n], least, most);
        const float by_input = (dbetas[n] + rate * dgs[n]) * step.slope;
        ddt_bias += by_input;
        da_log += rate * dgs[n] * step.value;
        da[run * RUN + n][col] = to_bf16(col < heads ? by_input : 0);
    }
    if (col < heads) partial[run][head] = da_log, partial[run][heads + head] = ddt_bias;
}
