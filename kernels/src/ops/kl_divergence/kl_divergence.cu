// Each token's part of temperature² KL(teacher ‖ student). The student's logits become the gradient of `scale` times
// that, plus the cross-entropy's gradient.
// Contract: a row has `cols` elements. The first `vocab` are the classes from `first` on, and the teacher has the first
//           `shared` of those. `softmax` and `at_targets` are from `cross_entropy.cu`; `at_targets` may be null.
// Tiling:   a block per row, with BATCH vectors of each model in flight per thread.
// Why:      bandwidth-bound. All terms of the objective share one read of the logits and one write of the gradient.
#include "common.cuh"

constexpr int VECTOR = 8, BATCH = 4;
constexpr int STEP = DEFAULT_THREADS * VECTOR;

// This row's base-2 log-sum-exp over all shards of the vocabulary, from each shard's natural one.
float over_shards(Matrix<const float> lse, int shards) {
    float most = lse[0][blockIdx.x];
    float sum = 0;
    for (int shard = 1; shard < shards; shard++) most = fmaxf(most, lse[shard][blockIdx.x]);
    for (int shard = 0; shard < shards; shard++) sum += exponential(lse[shard][blockIdx.x] - most);
    return most * LOG2_E + log2f(sum);
}

KERNEL(DEFAULT_THREADS)
kl_divergence(Matrix<bf16> logits, Matrix<const bf16> teacher, Matrix<const float> student_lses,
              Matrix<const float> teacher_lses, int shards, const int* targets, Matrix<const float> softmax,
              const float* at_targets, int first, int vocab, int shared, int cols, float temperature, float scale,
              float* losses) {
    const int row = blockIdx.x;
    if (targets[row] < 0) {
        if (threadIdx.x == 0) losses[row] = 0;
        for (int col = threadIdx.x * VECTOR; col < cols; col += STEP) store(logits[row] + col, Floats<VECTOR>{});
        return;
    }
    const int target = targets[row] - first;
    const float at_target = at_targets ? at_targets[row] : 0;
    const float lse = softmax[row][0] * LOG2_E;
    const float factor = softmax[row][1];
    const float student_lse = over_shards(student_lses, shards);
    const float teacher_lse = over_shards(teacher_lses, shards);
    const float softening = LOG2_E / temperature;
    float divergence = 0;

    const auto write_gradient = [&](const Stored<bf16, VECTOR>& own, const Stored<bf16, VECTOR>& wanted, int col) {
        Floats<VECTOR> gradient = {};
        if (factor != 0) {
            UNROLL for (int i = 0; i < VECTOR; i++) gradient[i] = factor * ex2_approx(own[i] * LOG2_E - lse);
        }
        if (col + VECTOR > vocab || u32(target) - u32(col) < VECTOR) {
            UNROLL for (int i = 0; i < VECTOR; i++) {
                gradient[i] = col + i >= vocab ? 0 : col + i == target ? at_target : gradient[i];
            }
        }
        UNROLL for (int i = 0; i < VECTOR; i++) {
            const float log_student = own[i] * softening - student_lse;
            const float log_teacher = wanted[i] * softening - teacher_lse;
            const float probability = ex2_approx(log_teacher);
            const float difference = ex2_approx(log_student) - probability;
            if (col + i < shared) {
                divergence += probability * (log_teacher - log_student);
                gradient[i] += scale * temperature * difference;
            }
        }
        store(logits[row] + col, gradient);
    };
    UNROLL_BY(1) for (int base = threadIdx.x * VECTOR; base < cols; base += BATCH * STEP) {
        Stored<bf16, VECTOR> own[BATCH], wanted[BATCH];
        UNROLL for (int n = 0; n < BATCH; n++) {
            const int col = base + n * STEP;
            if (col < cols) own[n] = fetch<VECTOR>(logits[row] + col), wanted[n] = fetch<VECTOR>(teacher[row] + col);
        }
        UNROLL for (int n = 0; n < BATCH; n++) {
            if (base + n * STEP < cols) write_gradient(own[n], wanted[n], base + n * STEP);
        }
    }
    divergence = reduce<DEFAULT_THREADS>(divergence, Add{});
    if (threadIdx.x == 0) losses[row] = divergence * (temperature * temperature / LOG2_E);
}
