// y = factor * (offset + w) * x / sqrt(mean(x²) + eps) * gate(z), for each of a token's HEADS heads. CENTERED makes it
// a LayerNorm, and GATE_INPUT moves the gate from y to x. RESIDUAL adds the addend to x, and ONTO adds it to y.
// ROTATES applies RoPE to y.
// Contract: nothing aliases; a head has WIDTH channels, stored as STORED with zeros; w has WEIGHTS rows, 1 or HEADS. If
//           SPLIT, WIDTH also counts channels on other ranks, and the sums over all of them are given, as [HEADS,
//           tokens].
// Tiling:   LANES threads share a head, and hold it in registers as ITEMS vectors each. A block keeps to one row of w.
//           Narrow heads are taken RUN adjacent ones at a time, which share their addresses, weights and angles.
// Why:      bandwidth-bound, so the residual sum and the gate are fused, and the backward redoes the mean.
#include "output.cuh"
#if ROTATES
#include "rope.cuh"
#endif

constexpr int VECTOR = 8;
constexpr int ITEMS = (STORED / VECTOR + LANES - 1) / LANES;
constexpr int GROUPS = THREADS / LANES;
using Vector = Floats<VECTOR>;

Curve output_gate(float z) { return GATE_INPUT ? Curve{1, 0} : activation<GATE>(z); }

// What is normalized: x, times its gate if GATE_INPUT.
Stored<bf16, VECTOR> gated_input(const Stored<bf16, VECTOR>& x, const Stored<bf16, VECTOR>& z) {
    if (!GATE_INPUT) return x;
    Vector gated;
    UNROLL for (int i = 0; i < VECTOR; i++) gated[i] = activation<GATE>(z[i]).value * x[i];
    return Stored<bf16, VECTOR>::from(gated);
}

int column(int item) { return (item * LANES + threadIdx.x % LANES) * VECTOR; }

// One head of one token, as this thread sees it. What lies outside the tensor reads as zeros and is not written.
struct Head {
    i64 token;
    int start;
    bool exists;

    // The first of this thread's RUN heads in a `block` of the work. Blocks go from the last token to the first:
    // the kernel before has left its last rows in L2, and the one after starts with the first.
    static Head first_of(i64 block, i64 tokens) {
        const i64 index = (block / WEIGHTS * GROUPS + threadIdx.x / LANES) * WEIGHTS + block % WEIGHTS;
        const i64 token = index / (HEADS / RUN);
        return {tokens - 1 - token, int(index % (HEADS / RUN)) * RUN * STORED, token < tokens};
    }
    Head operator+(int heads) const { return {token, start + heads * STORED, exists}; }
    i64 place_of_sum(i64 tokens) const { return start / STORED * tokens + token; }
    bool has(int item) const { return exists && column(item) < STORED; }
    Stored<bf16, VECTOR> get(Matrix<const bf16> from, int item) const {
        return has(item) ? fetch<VECTOR>(from[token] + start + column(item)) : Stored<bf16, VECTOR>{};
    }
    void prefetch(Matrix<const bf16> from, int item) const {
        if (has(item) && threadIdx.x % 2 == 0) prefetch_l2(from[token] + start + column(item));
    }
    void put(Matrix<bf16> to, int item, const Vector& values) const {
        if (has(item)) store(to[token] + start + column(item), values);
    }
    template <int INDEX> void put(Output<INDEX>& to, int item, const Vector& values) const {
        if (has(item)) to.put(token, start + column(item), values);
    }
};

Vector parameters(const float* w, int item, float offset = 0, float factor = 1) {
    Vector values = column(item) < STORED ? load<VECTOR>(w + blockIdx.x % WEIGHTS * STORED + column(item)) : Vector{};
    UNROLL for (int i = 0; i < VECTOR; i++) values[i] = factor * (values[i] + offset);
    return values;
}

// The weights of this thread's channels. Only a single vector stays in registers.
struct Weights {
    const float* w;
    float offset, factor;
    Vector first = parameters(w, 0, offset, factor);

    Vector operator[](int item) const { return ITEMS == 1 ? first : parameters(w, item, offset, factor); }
};

float mean(float sum) { return reduce<LANES>(sum, Add{}) * (1.0f / WIDTH); }

// The mean over a whole head: from the threads' `own` sums, or if SPLIT from the one that is given.
float mean(float own, const float* sums, const Head& head, i64 tokens) {
    if (!SPLIT) return mean(own);
    return head.exists ? sums[head.place_of_sum(tokens)] * (1.0f / WIDTH) : 0;
}

// Subtracts LayerNorm's mean from the channels that are not padding, if CENTERED.
struct Center {
    float value;

    float operator()(float x, int item, int i) const { return CENTERED && column(item) + i < WIDTH ? x - value : x; }
};

Center center_of(const Stored<bf16, VECTOR> (&xs)[ITEMS]) {
    float sum = 0;
    UNROLL for (int n = 0; n < ITEMS; n++) UNROLL for (int i = 0; i < VECTOR; i++) sum += xs[n][i];
    return {CENTERED ? mean(sum) : 0};
}

// RoPE on the heads of one token, if ROTATES.
struct HeadRotation {
#if ROTATES
    static_assert(ITEMS == 1 && PARTNERS_IN_VECTORS);
    Rotation rotation;

    HeadRotation(const Head& head, const float* frequencies, const int* positions, float sign, float scale)
        : rotation(frequencies, head.exists ? positions[head.token] : 0, sign, scale, column(0)) {}

    // Rotates values that are rounded as they would be if they were stored. The whole warp must call it.
    Vector operator()(const Stored<bf16, VECTOR>& own) const {
        auto other = own;
        if (!INTERLEAVED) {
            const int partner = lane() + (is_rotated(column(0)) ? to_partner(column(0)) / VECTOR : 0);
            UNROLL for (u32& pair : other.pairs) pair = __float_as_uint(shuffle(__uint_as_float(pair), partner));
        }
        Vector values, partners;
        UNROLL for (int i = 0; i < VECTOR; i++) values[i] = own[i], partners[i] = other[i ^ INTERLEAVED];
        return rotation(values, partners);
    }
#else
    HeadRotation(const Head&, const float*, const int*, float, float) {}
    Vector operator()(const Stored<bf16, VECTOR>&) const { return {}; }
#endif
};

// This thread's part of one head of each input. `added` is the addend, or in the backward the bypass.
struct Inputs {
    Stored<bf16, VECTOR> x[ITEMS], z[ITEMS], added[ITEMS], dy[ITEMS];
};

#define COMMON_PARAMETERS                                                                                           \
    Matrix<const bf16> x, Matrix<const bf16> z, const float *w, const float *all_squares, i64 tokens, float offset, \
        float factor, float eps, const float *frequencies, const int *positions, float rope_scale

// Each head's sum of x * x, or of x * dy * (offset + w) if there is a dy.
KERNEL(THREADS) norm_sums(Matrix<const bf16> x, Matrix<const bf16> dy, const float* w, float* sums, i64 tokens,
                          float offset) {
    static_assert(RUN == 1 || !SPLIT);
    const Head head = Head::first_of(blockIdx.x, tokens);
    Stored<bf16, VECTOR> xs[ITEMS];
    Stored<bf16, VECTOR> dys[ITEMS] = {};
    UNROLL for (int n = 0; n < ITEMS; n++) {
        xs[n] = head.get(x, n);
        if (dy.data) dys[n] = head.get(dy, n);
    }
    float sum = 0;
    UNROLL for (int n = 0; n < ITEMS; n++) {
        const Vector weight = dy.data ? parameters(w, n, offset) : Vector{};
        UNROLL for (int i = 0; i < VECTOR; i++) sum += xs[n][i] * (dy.data ? dys[n][i] * weight[i] : xs[n][i]);
    }
    sum = reduce<LANES>(sum, Add{});
    if (head.exists && threadIdx.x % LANES == 0) sums[head.place_of_sum(tokens)] = sum;
}

// The forward. If DEFERRED, it writes only each token's reciprocal RMS, and leaves y to the quantize kernel.
KERNEL(THREADS) norm_forward(COMMON_PARAMETERS, Matrix<const bf16> addend, const float* bias, Matrix<bf16> sum,
                             float* scales, OUTPUT_PARAMETERS(y)) {
    Output<0> y = {OUTPUT_ARGUMENTS(y)};
    const Head first = Head::first_of(blockIdx.x, tokens);
    Inputs run[RUN] = {};
    UNROLL for (int h = 0; h < RUN; h++) UNROLL for (int n = 0; n < ITEMS; n++) {
        run[h].x[n] = (first + h).get(x, n);
        if (RESIDUAL || ONTO) run[h].added[n] = (first + h).get(addend, n);
        if (GATE) run[h].z[n] = (first + h).get(z, n);
    }
    const Weights weights = {w, offset, factor};
    const HeadRotation rotated(first, frequencies, positions, 1, rope_scale);
    UNROLL for (int h = 0; h < RUN; h++) {
        const Head head = first + h;
        const Inputs& own = run[h];
        Stored<bf16, VECTOR> xs[ITEMS];
        UNROLL for (int n = 0; n < ITEMS; n++) xs[n] = gated_input(own.x[n], own.z[n]);
        // The rounded sum is normalized, since that is what the backward sees.
        UNROLL for (int n = 0; n < RESIDUAL * ITEMS; n++) {
            Vector total;
            UNROLL for (int i = 0; i < VECTOR; i++) total[i] = xs[n][i] + own.added[n][i];
            head.put(sum, n, total);
            xs[n] = Stored<bf16, VECTOR>::from(total);
        }
        const Center centered = center_of(xs);
        float squares = 0;
        UNROLL for (int n = 0; n < ITEMS; n++) {
            UNROLL for (int i = 0; i < VECTOR; i++) squares += centered(xs[n][i], n, i) * centered(xs[n][i], n, i);
        }
        const float scale = rsqrtf(mean(squares, all_squares, head, tokens) + eps);
        if (DEFERRED && head.exists && threadIdx.x % LANES == 0) scales[head.token] = scale;
        UNROLL for (int n = 0; n < !DEFERRED * ITEMS; n++) {
            const Vector weight = weights[n];
            Vector out = CENTERED ? parameters(bias, n) : Vector{};
            UNROLL for (int i = 0; i < VECTOR; i++) {
                out[i] = fmaf(weight[i] * centered(xs[n][i], n, i) * output_gate(own.z[n][i]).value, scale, out[i]);
                if (ONTO) out[i] += own.added[n][i];
            }
            head.put(y, n, ROTATES ? rotated(Stored<bf16, VECTOR>::from(out)) : out);
        }
    }
    y.finish<THREADS>();
}

// Writes the sum of the groups' gradients of a parameter to `row`.
void store_partial(const Vector (&dw)[ITEMS], float* row) {
    if constexpr (GROUPS == 1) {
        UNROLL for (int n = 0; n < ITEMS; n++) if (column(n) < STORED) store(row + column(n), dw[n]);
    } else {
        __shared__ Vector groups[GROUPS][ITEMS * LANES];
        __syncthreads();  // The last call's readers are done.
        UNROLL for (int n = 0; n < ITEMS; n++) groups[threadIdx.x / LANES][column(n) / VECTOR] = dw[n];
        __syncthreads();
        for (int col = threadIdx.x; col < STORED; col += THREADS) {
            float sum = 0;
            for (int group = 0; group < GROUPS; group++) sum += groups[group][col / VECTOR][col % VECTOR];
            row[col] = sum;
        }
    }
}

// Each block leaves its sums for w, and if CENTERED for the bias, in `partial`.
KERNEL(THREADS, RESIDENT) norm_backward(COMMON_PARAMETERS, Matrix<const bf16> dy, Matrix<const bf16> bypass,
                                        float* partial, const float* all_products, OUTPUT_PARAMETERS(dx),
                                        OUTPUT_PARAMETERS(dz)) {
    Output<0> dx = {OUTPUT_ARGUMENTS(dx)};
    Output<1> dz = {OUTPUT_ARGUMENTS(dz)};
    Vector dw[ITEMS] = {};
    Vector dbias[ITEMS] = {};
    const Weights weights = {w, offset, factor};
    for (i64 block = blockIdx.x; block / WEIGHTS * GROUPS < tokens * (HEADS / RUN / WEIGHTS); block += gridDim.x) {
        const Head first = Head::first_of(block, tokens);
        Inputs run[RUN] = {};
        UNROLL for (int h = 0; h < RUN; h++) UNROLL for (int n = 0; n < ITEMS; n++) {
            run[h].x[n] = (first + h).get(x, n);
            run[h].dy[n] = (first + h).get(dy, n);
            if (RESIDUAL) run[h].added[n] = (first + h).get(bypass, n);
            if (GATE) run[h].z[n] = (first + h).get(z, n);
        }
        // The next heads come to L2 while these are computed.
        const Head next = Head::first_of(block + gridDim.x, tokens);
        UNROLL for (int h = 0; h < RUN; h++) UNROLL for (int n = 0; n < ITEMS; n++) {
            (next + h).prefetch(x, n);
            (next + h).prefetch(dy, n);
            if (RESIDUAL) (next + h).prefetch(bypass, n);
            if (GATE) (next + h).prefetch(z, n);
        }
        const HeadRotation unrotated(first, frequencies, positions, -1, rope_scale);
        UNROLL for (int h = 0; h < RUN; h++) {
            const Head head = first + h;
            Inputs& own = run[h];
            if (ROTATES) own.dy[0] = Stored<bf16, VECTOR>::from(unrotated(own.dy[0]));
            Stored<bf16, VECTOR> xs[ITEMS];
            UNROLL for (int n = 0; n < ITEMS; n++) xs[n] = gated_input(own.x[n], own.z[n]);
            const Center centered = center_of(xs);
            float squares = 0;
            float along_x = 0;
            float total = 0;
            UNROLL for (int n = 0; n < ITEMS; n++) {
                const Vector weight = weights[n];
                UNROLL for (int i = 0; i < VECTOR; i++) {
                    const float value = centered(xs[n][i], n, i);
                    const float d = own.dy[n][i] * output_gate(own.z[n][i]).value * weight[i];
                    squares += value * value;
                    along_x += d * value;
                    total += d;
                }
            }
            const float scale = rsqrtf(mean(squares, all_squares, head, tokens) + eps);
            const float shrink = mean(along_x, all_products, head, tokens) * scale;
            const Center centered_gradient = {CENTERED ? mean(total) : 0};
            UNROLL for (int n = 0; n < ITEMS; n++) {
                const Vector weight = weights[n];
                Vector dxs, dzs;
                UNROLL for (int i = 0; i < VECTOR; i++) {
                    const Curve gated = output_gate(own.z[n][i]);
                    const float normed = centered(xs[n][i], n, i) * scale;
                    const float d = own.dy[n][i] * gated.value;
                    dxs[i] =
                        fmaf(fmaf(-normed, shrink, centered_gradient(d * weight[i], n, i)), scale, own.added[n][i]);
                    dzs[i] = own.dy[n][i] * weight[i] * normed * gated.slope;
                    if (head.exists) dw[n][i] += d * normed;
                    dbias[n][i] += d;
                    if (!GATE_INPUT) continue;
                    const Curve input_gate = activation<GATE>(own.z[n][i]);
                    dzs[i] = dxs[i] * own.x[n][i] * input_gate.slope;
                    dxs[i] *= input_gate.value;
                }
                head.put(dx, n, dxs);
                if (GATE) head.put(dz, n, dzs);
            }
        }
    }
    dx.finish<THREADS>();
    dz.finish<THREADS>();
    UNROLL for (int n = 0; n < ITEMS; n++) UNROLL for (int i = 0; i < VECTOR; i++) dw[n][i] *= factor;
    float* row = partial + i64(blockIdx.x) * (1 + CENTERED) * STORED;
    store_partial(dw, row);
    if (CENTERED) store_partial(dbias, row + STORED);
}
