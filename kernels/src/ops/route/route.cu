// Each token's experts and their weights, the experts' load, and the gradient of both.
// Contract: TOP_K is at most a warp. A token's choices are distinct experts, whatever its logits.
// Tiling:   a warp takes a token. Lane l holds experts l, l + WARP and so on, and choice l.
#include "common.cuh"

constexpr int PER_LANE = (EXPERTS + WARP - 1) / WARP;
constexpr int GROUP_SIZE = EXPERTS / GROUPS;
constexpr int THREADS = BLOCK_TOKENS * WARP;
constexpr float TINY = 1e-20f;  // Added to a sum of scores, which may all underflow.
using PerExpert = Floats<PER_LANE>;

// Calls `visit(index, expert)` for this lane's experts.
template <class Visit> void for_each_expert(Visit visit) {
    UNROLL for (int i = 0; i < PER_LANE; i++) {
        if (i * WARP + lane() < EXPERTS) visit(i, i * WARP + lane());
    }
}

template <class Term> float sum_over_experts(Term term) {
    float sum = 0;
    for_each_expert([&](int i, int expert) { sum += term(i, expert); });
    return reduce<WARP>(sum, Add{});
}

float largest_of(const PerExpert& values) {
    float largest = -infinity();
    for_each_expert([&](int i, int) { largest = fmaxf(largest, values[i]); });
    return reduce<WARP>(largest, Max{});
}

PerExpert scores_of(const float* logits) {
    PerExpert scores = {};
    for_each_expert([&](int i, int expert) { scores[i] = SIGMOID ? sigmoid(logits[expert]).value : logits[expert]; });
    if (SIGMOID) return scores;
    const float largest = largest_of(scores);
    const float total = sum_over_experts([&](int i, int) { return scores[i] = exponential(scores[i] - largest); });
    for_each_expert([&](int i, int) { scores[i] /= total; });
    return scores;
}

// The value of the expert whose index this lane gives, fetched by shuffle; zero if there is no such expert.
float value_of(const PerExpert& values, u32 expert) {
    float value = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++) {
        const float offered = shuffle(values[i], expert % WARP);
        if (expert / WARP == i) value = offered;
    }
    return value;
}

float divisor_of(float chosen_score) { return NORMALIZE ? reduce<WARP>(chosen_score, Add{}) + TINY : 1.0f; }

// The key by which an expert is ranked. Minus infinity is reserved for what cannot be chosen.
float choosable(float key) { return key != key ? infinity() : fmaxf(key, -3.40282347e38f); }

// Masks the keys of all but the best groups.
void limit_groups(PerExpert& keys) {
    __shared__ float all_keys[BLOCK_TOKENS][EXPERTS], all_merits[BLOCK_TOKENS][GROUPS];
    float* shown = all_keys[warp()];
    float* merits = all_merits[warp()];
    for_each_expert([&](int i, int expert) { shown[expert] = keys[i]; });
    __syncwarp();
    for (int group = lane(); group < GROUPS; group += WARP) {
        float best = -infinity();
        float second = best;
        for (int member = 0; member < GROUP_SIZE; member++) {
            const float key = shown[group * GROUP_SIZE + member];
            second = fmaxf(second, fminf(best, key));
            best = fmaxf(best, key);
        }
        merits[group] = choosable(GROUP_SIZE == 1 ? best : best + second);
    }
    __syncwarp();
    for_each_expert([&](int i, int expert) {
        const int own = expert / GROUP_SIZE;
        int better = 0;
        for (int group = 0; group < GROUPS; group++) {
            better += group < own ? merits[group] >= merits[own] : merits[group] > merits[own];
        }
        if (better >= TOP_GROUPS) keys[i] = -infinity();
    });
}

// An argmax over the warp: returns the expert with the largest key, the first on a tie, and masks that key.
int take_best(PerExpert& keys) {
    const float largest = largest_of(keys);
    int first = EXPERTS;
    for_each_expert([&](int i, int expert) {
        if (keys[i] == largest) first = lesser(first, expert);
    });
    first = -int(reduce<WARP>(-first, Max{}));
    for_each_expert([&](int i, int expert) {
        if (expert == first) keys[i] = -infinity();
    });
    return first;
}

KERNEL(THREADS) route(Matrix<const float> logits, const float* bias, i64 bias_stride, float scale, int* choices,
                      float* weights, float* shares, i64 tokens) {
    const i64 token = thread_index() / WARP;
    if (token >= tokens) return;
    const PerExpert scores = scores_of(logits[token]);
    const float total = sum_over_experts([&](int i, int) { return scores[i]; }) + TINY;
    PerExpert keys = {};
    for_each_expert([&](int i, int expert) {
        shares[token * EXPERTS + expert] = scores[i] / total;
        keys[i] = choosable(bias ? scores[i] + bias[token * bias_stride + expert] : scores[i]);
    });
    if constexpr (TOP_GROUPS < GROUPS) limit_groups(keys);

    int choice = -1;
    UNROLL_BY(1) for (int k = 0; k < TOP_K; k++) {
        const int best = take_best(keys);
        if (lane() == k) choice = best;
    }
    const float score = value_of(scores, choice);
    const float weight = score / divisor_of(score) * scale;
    if (lane() < TOP_K) {
        choices[token * TOP_K + lane()] = choice;
        weights[token * TOP_K + lane()] = weight;
    }
}

// The balancing loss's derivative by each share of one sequence.
PerExpert share_slopes(const float* counts, float factor) {
    PerExpert slopes = {};
    const float choices = fmaxf(sum_over_experts([&](int i, int expert) { return slopes[i] = counts[expert]; }), 1.0f);
    const float unit = factor * (EXPERTS * TOP_K) / choices / choices;
    for_each_expert([&](int i, int) { slopes[i] *= unit; });
    return slopes;
}

// The gradient of the router's logits. Without the balancing loss, `sequences` is zero.
KERNEL(THREADS) route_backward(Matrix<const float> logits, const int* choices, const float* dweights, float scale,
                               const int* owners, const float* counts, const float* factors, i64 sequences,
                               Matrix<bf16> dlogits, i64 tokens) {
    const i64 token = thread_index() / WARP;
    if (token >= tokens) return;
    const PerExpert scores = scores_of(logits[token]);
    const float score = value_of(scores, lane() < TOP_K ? choices[token * TOP_K + lane()] : -1);
    const float divisor = divisor_of(score);
    const float mean_dweight =
        NORMALIZE ? reduce<WARP>(lane() < TOP_K ? score * dweights[token * TOP_K + lane()] : 0.0f, Add{}) / divisor
                  : 0.0f;

    PerExpert dscores = {};
    UNROLL_BY(1) for (i64 k = token * TOP_K; k < (token + 1) * TOP_K; k++) {
        const float dscore = scale * (dweights[k] - mean_dweight) / divisor;
        for_each_expert([&](int i, int expert) {
            if (expert == choices[k]) dscores[i] += dscore;
        });
    }
    const i64 owner = sequences > 0 ? owners[token] : -1;
    if (owner >= 0 && owner < sequences) {
        const PerExpert slopes = share_slopes(counts + owner * EXPERTS, factors[owner]);
        const float total = sum_over_experts([&](int i, int) { return scores[i]; }) + TINY;
        const float mean_slope = sum_over_experts([&](int i, int) { return scores[i] * slopes[i]; }) / total;
        for_each_expert([&](int i, int) { dscores[i] += (slopes[i] - mean_slope) / total; });
    }

    const float mean = SIGMOID ? 0.0f : sum_over_experts([&](int i, int) { return scores[i] * dscores[i]; });
    for_each_expert([&](int i, int expert) {
        dlogits[token][expert] = to_bf16(scores[i] * (SIGMOID ? (1 - scores[i]) * dscores[i] : dscores[i] - mean));
    });
    if (lane() < (16 - EXPERTS % 16) % 16) dlogits[token][EXPERTS + lane()] = to_bf16(0);
}

// Partial sums of the experts' load: a row for each RUN tokens, with `cols` = sequences × EXPERTS. A thread makes one
// element of `counts` and of `sums`.
KERNEL(DEFAULT_THREADS) expert_load(const int* choices, const float* shares, const int* owners, i64 tokens,
                                    float* counts, float* sums, i64 cols) {
    const Cell cell = own_cell(cols, 1);
    if (cell.row * RUN >= tokens) return;
    const int sequence = cell.col / EXPERTS;
    const int expert = cell.col % EXPERTS;
    float count = 0;
    float sum = 0;
    UNROLL_BY(4) for (i64 token = cell.row * RUN; token < lesser(tokens, (cell.row + 1) * RUN); token++) {
        if (owners[token] != sequence) continue;
        sum += shares[token * EXPERTS + expert];
        UNROLL for (int k = 0; k < TOP_K; k++) count += choices[token * TOP_K + k] == expert;
    }
    counts[thread_index()] = count;
    sums[thread_index()] = sum;
}

KERNEL(WARP) balance_loss(const float* counts, const float* factors, const float* shares, i64 sequences, float* total) {
    float loss = 0;
    for (i64 sequence = 0; sequence < sequences; sequence++) {
        const PerExpert slopes = share_slopes(counts + sequence * EXPERTS, factors[sequence]);
        loss += sum_over_experts([&](int i, int expert) { return slopes[i] * shares[sequence * EXPERTS + expert]; });
    }
    if (lane() == 0) *total += loss;
}
