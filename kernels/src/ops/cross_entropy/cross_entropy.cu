// Each token's TERMS losses: the cross-entropy, and z_loss * lse². If GRADIENT, the logits become
// scale * ((weight + 2 z_loss lse) softmax - weight one-hot). If DEFERRED they stay, and it sets what that gradient
// follows from: each token's log-sum-exp and the softmax's factor, and the entry at its target.
// Contract: a row has VECTORS vectors, of which the first VOCAB elements count. Unless PARTS is 0, they are the classes
//           from `first` on of a larger vocabulary, and the log-sum-exps of all its parts are given.
// Tiling:   a block per row. The first pass finds the log-sum-exp, and keeps KEPT vectors in shared memory.
// Why:      bandwidth-bound. The second pass finds the rest of a row that is too long in L2, so DRAM sees each logit
//           once.
#include "cross_entropy.cuh"

constexpr int VECTOR = 8, BATCH = 4;
using Logits = Stored<bf16, VECTOR>;

// A vector of logits times `factor` and log₂e, for use with exp2. The padding becomes negligible.
Floats<VECTOR> scaled(const Logits& logits, int vector, float factor = 1) {
    Floats<VECTOR> values;
    UNROLL for (int i = 0; i < VECTOR; i++) values[i] = logits[i] * (factor * LOG2_E);
    if (VOCAB < VECTORS * VECTOR && vector >= VOCAB / VECTOR) {
        UNROLL for (int i = 0; i < VECTOR; i++) if (vector * VECTOR + i >= VOCAB) values[i] = NEGLIGIBLE;
    }
    return values;
}

// Calls `use(logits, vector)` on this thread's vectors from `first` on, with several loads in flight.
template <class Use> void for_each_vector(const Logits* row, int first, Use use) {
    UNROLL_BY(1) for (int base = first + threadIdx.x; base < VECTORS; base += BATCH * THREADS) {
        Logits batch[BATCH];
        UNROLL for (int n = 0; n < BATCH; n++) if (base + n * THREADS < VECTORS) batch[n] = row[base + n * THREADS];
        UNROLL for (int n = 0; n < BATCH; n++) if (base + n * THREADS < VECTORS) use(batch[n], base + n * THREADS);
    }
}

// The log-sum-exp of the row times `factor`, in base 2.
float lse_of(const Logits* row, Logits* kept, float factor = 1) {
    float most = NEGLIGIBLE;
    float sum = 0;
    for_each_vector(row, 0, [&](const Logits& stored, int vector) {
        if (vector < KEPT) kept[vector] = stored;
        const Floats<VECTOR> values = scaled(stored, vector, factor);
        const float before = most;
        UNROLL for (int i = 0; i < VECTOR; i++) most = fmaxf(most, values[i]);
        sum *= ex2_approx(before - most);
        UNROLL for (int i = 0; i < VECTOR; i++) sum += ex2_approx(values[i] - most);
    });
    const float row_most = reduce<THREADS>(most, Max{});
    return row_most + log2f(reduce<THREADS>(sum * ex2_approx(most - row_most), Add{}));
}

KERNEL(THREADS) row_lse(Matrix<const bf16> logits, float factor, float* out) {
    const float lse = lse_of(reinterpret_cast<const Logits*>(logits[blockIdx.x]),
                             reinterpret_cast<Logits*>(dynamic_shared()), factor);
    if (threadIdx.x == 0) out[blockIdx.x] = lse * (1 / LOG2_E);
}

KERNEL(THREADS) cross_entropy(Matrix<bf16> logits, const int* targets, Matrix<float> losses, float scale, float weight,
                              float z_loss, int first, Matrix<const float> part_lse, Matrix<float> softmax,
                              float* at_targets) {
    Logits* row = reinterpret_cast<Logits*>(logits[blockIdx.x]);
    Logits* kept = reinterpret_cast<Logits*>(dynamic_shared());
    const int id = targets[blockIdx.x];
    if (id < 0 || (PARTS == 0 && id >= VOCAB)) {
        if (threadIdx.x < TERMS) losses[blockIdx.x][threadIdx.x] = 0;
        if (DEFERRED && threadIdx.x == 0)
            softmax[blockIdx.x][0] = infinity(), softmax[blockIdx.x][1] = at_targets[blockIdx.x] = 0;
        for (int vector = threadIdx.x; GRADIENT && vector < VECTORS; vector += THREADS) row[vector] = {};
        return;
    }
    const int target = PARTS == 0 ? id : id - first;
    const bool held = PARTS == 0 || (target >= 0 && target < VOCAB);
    const float target_logit = held ? to_float(logits[blockIdx.x][target]) : 0;
    const float lse = PARTS == 0 ? lse_of(row, kept) : lse_of_parts(part_lse, PARTS, blockIdx.x);
    const TokenLoss loss = {scale, weight, z_loss, lse, target_logit, held};
    const float factor = loss.factor();
    if (threadIdx.x == 0) loss.write(losses[blockIdx.x]);
    if (DEFERRED && threadIdx.x == 0) {
        softmax[blockIdx.x][0] = loss.natural_lse(), softmax[blockIdx.x][1] = factor;
        at_targets[blockIdx.x] = loss.at_target();
    }
    if (!GRADIENT) return;

    const auto write_gradient = [&](const Logits& stored, int vector) {
        Floats<VECTOR> values = scaled(stored, vector);
        UNROLL for (int i = 0; i < VECTOR; i++) values[i] = factor * ex2_approx(values[i] - lse);
        assign(row + vector, Logits::from(values));
    };
    __syncthreads();  // Every thread has read the target's logit.
    for_each_vector(row, KEPT, write_gradient);
    UNROLL_BY(BATCH)
    for (int vector = threadIdx.x; vector < KEPT; vector += THREADS) write_gradient(kept[vector], vector);
    __syncthreads();
    if (threadIdx.x == 0 && held) logits[blockIdx.x][target] = to_bf16(loss.at_target());
}
