// y = w * x / sqrt(mean(x²) + eps) * gate(z), for each of a token's HEADS heads.
// Contract: nothing aliases; a head has WIDTH channels, stored as STORED with zeros; w is aligned to 16 bytes.
// Tiling:   LANES threads share a head, and hold it in registers as ITEMS vectors each.
// Why:      bandwidth-bound, so the residual sum and the gate are fused, and the backward redoes the mean.
#include "common.cuh"

constexpr int VECTOR = 8, ITEMS = (STORED / VECTOR + LANES - 1) / LANES, GROUPS = THREADS / LANES;
using Vector = Floats<VECTOR>;

Curve gate(float z) { return GATE == 0 ? Curve{1, 0} : GATE == 1 ? silu(z) : sigmoid(z); }

int column(int item) { return (item * LANES + threadIdx.x % LANES) * VECTOR; }

// One head of one token, as this thread sees it. What lies outside the tensor reads as zeros and is not written.
struct Head {
    i64 token;
    int start;
    bool exists;

    Head(i64 block, i64 tokens) {
        const i64 index = block * GROUPS + threadIdx.x / LANES;
        token = index / HEADS, start = index % HEADS * STORED, exists = token < tokens;
    }
    bool has(int item) const { return exists && column(item) < STORED; }
    Stored<bf16, VECTOR> get(Matrix<const bf16> from, int item) const {
        return has(item) ? fetch<VECTOR>(from[token] + start + column(item)) : Stored<bf16, VECTOR>{};
    }
    void put(Matrix<bf16> to, int item, const Vector& values) const {
        if (has(item)) store(to[token] + start + column(item), values);
    }
};

Vector weights(const float* w, int item) { return column(item) < STORED ? load<VECTOR>(w + column(item)) : Vector{}; }

float mean(float sum) { return reduce<LANES>(sum, Add{}) * (1.0f / WIDTH); }

KERNEL(THREADS) rms_norm(Matrix<const bf16> x, Matrix<const bf16> addend, Matrix<const bf16> z, const float* w,
                         Matrix<bf16> sum, Matrix<bf16> y, i64 tokens, float eps) {
    const Head head(blockIdx.x, tokens);
    Stored<bf16, VECTOR> xs[ITEMS], addends[ITEMS] = {}, zs[ITEMS] = {};
    UNROLL for (int n = 0; n < ITEMS; n++) {
        xs[n] = head.get(x, n);
        if (RESIDUAL) addends[n] = head.get(addend, n);
        if (GATE) zs[n] = head.get(z, n);
    }
    float squares = 0;
    UNROLL for (int n = 0; n < ITEMS; n++) {
        if (RESIDUAL) {  // The rounded sum is normalised, since that is what the backward sees.
            Vector total;
            UNROLL for (int i = 0; i < VECTOR; i++) total[i] = xs[n][i] + addends[n][i];
            head.put(sum, n, total);
            xs[n] = Stored<bf16, VECTOR>::from(total);
        }
        UNROLL for (int i = 0; i < VECTOR; i++) squares += xs[n][i] * xs[n][i];
    }
    const float scale = rsqrtf(mean(squares) + eps);
    UNROLL for (int n = 0; n < ITEMS; n++) {
        Vector out = weights(w, n);
        UNROLL for (int i = 0; i < VECTOR; i++) out[i] *= xs[n][i] * scale * gate(zs[n][i]).value;
        head.put(y, n, out);
    }
}

// Writes the sum of the groups' dw to this block's row of `partial`.
void store_partial(const Vector (&dw)[ITEMS], float* partial) {
    float* row = partial + i64(blockIdx.x) * STORED;
    if constexpr (GROUPS == 1) {
        UNROLL for (int n = 0; n < ITEMS; n++) if (column(n) < STORED) store(row + column(n), dw[n]);
    } else {
        __shared__ Vector groups[GROUPS][ITEMS * LANES];
        UNROLL for (int n = 0; n < ITEMS; n++) groups[threadIdx.x / LANES][column(n) / VECTOR] = dw[n];
        __syncthreads();
        for (int col = threadIdx.x; col < STORED; col += THREADS) {
            float sum = 0;
            for (int group = 0; group < GROUPS; group++) sum += groups[group][col / VECTOR][col % VECTOR];
            row[col] = sum;
        }
    }
}

KERNEL(THREADS) rms_norm_backward(Matrix<const bf16> x, Matrix<const bf16> z, const float* w, Matrix<const bf16> dy,
                                  Matrix<const bf16> bypass, Matrix<bf16> dx, Matrix<bf16> dz, float* partial,
                                  i64 tokens, float eps) {
    Vector dw[ITEMS] = {};
    for (i64 block = blockIdx.x; block * GROUPS < tokens * HEADS; block += gridDim.x) {
        const Head head(block, tokens);
        Stored<bf16, VECTOR> xs[ITEMS], dys[ITEMS], bypasses[ITEMS] = {}, zs[ITEMS] = {};
        UNROLL for (int n = 0; n < ITEMS; n++) {
            xs[n] = head.get(x, n), dys[n] = head.get(dy, n);
            if (RESIDUAL) bypasses[n] = head.get(bypass, n);
            if (GATE) zs[n] = head.get(z, n);
        }
        float squares = 0, along_x = 0;
        UNROLL for (int n = 0; n < ITEMS; n++) {
            const Vector weight = weights(w, n);
            UNROLL for (int i = 0; i < VECTOR; i++) {
                squares += xs[n][i] * xs[n][i];
                along_x += dys[n][i] * gate(zs[n][i]).value * weight[i] * xs[n][i];
            }
        }
        const float scale = rsqrtf(mean(squares) + eps), shrink = mean(along_x) * scale;
        UNROLL for (int n = 0; n < ITEMS; n++) {
            const Vector weight = weights(w, n);
            Vector dxs, dzs;
            UNROLL for (int i = 0; i < VECTOR; i++) {
                const Curve gated = gate(zs[n][i]);
                const float normed = xs[n][i] * scale, d = dys[n][i] * gated.value;
                dxs[i] = (d * weight[i] - normed * shrink) * scale + bypasses[n][i];
                dzs[i] = dys[n][i] * weight[i] * normed * gated.slope;
                if (head.exists) dw[n][i] += d * normed;
            }
            head.put(dx, n, dxs);
            if (GATE) head.put(dz, n, dzs);
        }
    }
    store_partial(dw, partial);
}
