// beta = clamp(softplus(a + dt_bias), least, most) and g = -exp(A_log) beta.
// Tiling: one element per thread, as there are only a few per token. The parameters' gradients are left per token.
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

KERNEL(DEFAULT_THREADS) time_step_backward(Matrix<const bf16> a, const float* a_log, const float* dt_bias,
                                           Matrix<const float> dg, Matrix<const float> dbeta, Matrix<bf16> da,
                                           Matrix<float> da_log, Matrix<float> ddt_bias, i64 tokens, i64 cols,
                                           i64 heads, float least, float most) {
    const auto [token, head] = own_cell(cols, 1);
    if (token >= tokens) return;
    float by_input = 0;
    if (head < heads) {
        const Curve step = step_size(to_float(a[token][head]) + dt_bias[head], least, most);
        const float through_decay = -expf(a_log[head]) * dg[token][head];
        ddt_bias[token][head] = by_input = (dbeta[token][head] + through_decay) * step.slope;
        da_log[token][head] = through_decay * step.value;
    }
    da[token][head] = to_bf16(by_input);
}
