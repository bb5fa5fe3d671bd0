// The GEMM with a linear layer's epilogues: a bias, a residual, an activation with or without a gate, a weight for each
// of its rows, their gradients, and quantizing the result to FP8. They compose by the constants BIASED, RESIDUAL,
// ACTIVATION, GATED, WEIGHTED and QUANTIZES. LONG_K only tunes the backward.
// Contract: the pre-activation z is `gate | up` if GATED, with `problem.n` columns in each. Every value is rounded to
//           bf16 wherever the separate kernels would store it, so the bits are those of `activate.cu` and
//           `quantize.cu`.
// Why:      apart, SwiGLU moves 16 bytes per element while the tensor cores idle. Here it adds 8 to the GEMMs' traffic.
#include "hopper_epilogue.cuh"
#include "fp8.cuh"

// Where results go: to bf16, or with QUANTIZES to FP8 bytes under a delayed scale.
struct Result {
    Matrix<Either<QUANTIZES, u8, bf16>> values;  // With QUANTIZES it may be null, to measure the amax alone.
    const float* expected;                       // The magnitude that the scale is chosen for.
    float* scale;
    u32* seen;  // If not null, it is raised to the result's amax.
    u32 scale_code = 0;
    u32 amax = 0;  // Of the even and of the odd columns, as two bf16.

    void start() {
        if constexpr (QUANTIZES) scale_code = scale_for(*expected);
    }

    void store(const Floats<VECTOR>& result, int row, int col, int part_offset, bool inside) {
        const Vector vector = Vector::from(result);
#if QUANTIZES
        u32 raised = amax;
        UNROLL for (u32 pair : vector.pairs) raised = max_magnitudes_bf16x2(raised, pair);
        amax = inside ? raised : amax;
        Floats<VECTOR> rounded;
        UNROLL for (int i = 0; i < VECTOR; i++) rounded[i] = vector[i];
        const u32 words[] = {encode_four(rounded, 0, scale_code), encode_four(rounded, 4, scale_code)};
        st_global_cs(address_of(values, row, col, part_offset), words, inside && values.data);
#else
        store_streaming(address_of(values, row, col, part_offset), vector, inside);
#endif
    }

    // A maximum does not depend on the order of its terms, and magnitudes are ordered as their bits are.
    void finish() const {
        if constexpr (QUANTIZES) {
            const float own = fmaxf(magnitude(unpack_bf16(amax, 0)), magnitude(unpack_bf16(amax, 1)));
            const u32 bits = warp_max(int(__float_as_uint(own)));
            if (lane() > 0) return;
            if (seen) atomicMax(seen, bits);
            *scale = scale_value(scale_code);
        }
    }
};

// The weights of a warp's TILE rows. Each lane holds one, which spares every pass a load and its registers.
struct RowWeights {
    const float* all;
    float own;

    // The row whose weight this lane holds.
    static int held_row(int first_row) { return first_row + u32(lane() - first_row) % TILE; }

    void begin(const WorkTile& tile, int first_row) {
        if constexpr (WEIGHTED) own = all[lesser(held_row(first_row), tile.m_end - 1)];
    }
    float operator[](int row) const { return WEIGHTED ? shuffle(own, u32(row) % TILE) : 1; }
};

// result = acc + bias + residual, or with an ACTIVATION: z = acc + bias and result = activation(z) × the row's weight.
struct Forward : EpilogueDefaults {
    int width;
    const float* bias;
    Matrix<const bf16> residual;
    RowWeights weights;
    Matrix<bf16> z;
    Result result;
    Floats<VECTOR> biases[B_PARTS];

    void start() { result.start(); }

    void begin(const WorkTile& tile, int first_row, int col) {
        weights.begin(tile, first_row);
        if constexpr (BIASED) {
            UNROLL for (int part = 0; part < B_PARTS; part++) biases[part] = ::load<VECTOR>(bias + part * width + col);
        }
    }

    void prefetch(int row, int col) const {
        if (RESIDUAL && lane() % 2 == 0) prefetch_l2(address_of(residual, row, col));
    }

    Vector load(int row, int col) const { return RESIDUAL ? load_streaming(address_of(residual, row, col)) : Vector{}; }

    void apply(Vector (&acc)[B_PARTS], const Vector& residuals, int row, int col, bool inside) {
        const float weight = weights[row];
        Floats<VECTOR> values;
        UNROLL for (int part = 0; part < B_PARTS; part++) {
            if constexpr (BIASED) {
                UNROLL for (int i = 0; i < VECTOR; i++) values[i] = acc[part][i] + biases[part][i];
                acc[part] = Vector::from(values);
            }
            if (ACTIVATION) store_streaming(address_of(z, row, col, part * width), acc[part], inside);
        }
        UNROLL for (int i = 0; i < VECTOR; i++) {
            const float value = ACTIVATION ? activation<ACTIVATION>(acc[0][i]).value : acc[0][i];
            values[i] = B_PARTS == 2 ? value * acc[B_PARTS - 1][i] : value;
            if constexpr (WEIGHTED) values[i] *= weight;
            if constexpr (RESIDUAL) values[i] += residuals[i];
        }
        result.store(values, row, col, 0, inside);
    }

    void finish() const { result.finish(); }
};

#if BACKWARD
// result = the gradient of z, where acc is that of activation(z) × the row's weight.
struct Backward : EpilogueDefaults {
    static constexpr int SUMMED_COLUMNS = 128;
    // A long main loop hides the loads. Prefetched rows would then only wait in L2, and evict the operands.
    static constexpr bool BOUND_BY_LOADS = !LONG_K;
    struct Inputs {
        Vector z, up;
    };

    int width;
    Matrix<const bf16> z;
    RowWeights weights;
    Matrix<float> dweights;  // [spans, rows]: the weights' gradient, summed over each span of SUMMED_COLUMNS.
    Matrix<float> dbias;     // The bias's gradient, with a row for each warp's TILE rows.
    Result result;
    Floats<VECTOR> column_sums[1 + GATED];
    float own_dweight;  // Of this lane's span, in the row whose weight it holds.

    void start() { result.start(); }

    void begin(const WorkTile& tile, int first_row, int) {
        weights.begin(tile, first_row);
        UNROLL for (Floats<VECTOR>& sums : column_sums) sums = {};
    }

    // Two lanes share a sector of each half.
    void prefetch(int row, int col) const {
        if (BOUND_BY_LOADS) prefetch_l2(address_of(z, row, col + (GATED ? lane() % 2 * width : 0)));
    }

    Inputs load(int row, int col) const {
        const auto part = [&](int index) { return load_streaming(address_of(z, row, col, index * width)); };
        return {part(0), GATED ? part(1) : Vector{}};
    }

    void apply(const Vector (&dy)[B_PARTS], const Inputs& inputs, int row, int col, bool inside) {
        const float weight = weights[row];
        Floats<VECTOR> dz, dup;
        float dweight = 0;
        UNROLL for (int i = 0; i < VECTOR; i++) {
            const float up = GATED ? inputs.up[i] : 1;
            const ActivationGrads grads = activation_grads<ACTIVATION>(inputs.z[i], up, 1, dy[0][i]);
            dz[i] = grads.dz * weight, dup[i] = grads.dfactor * weight;
            if constexpr (WEIGHTED) dweight += grads.dfactor * up;
        }
        result.store(dz, row, col, 0, inside);
        if constexpr (GATED) result.store(dup, row, col, width, inside);
        UNROLL for (int part = 0; part < BIASED * (1 + GATED); part++) {
            const Vector rounded = Vector::from(part ? dup : dz);
            UNROLL for (int i = 0; i < VECTOR; i++) column_sums[part][i] += inside ? rounded[i] : 0;
        }
        if constexpr (WEIGHTED) {
            dweight = reduce<SUMMED_COLUMNS / VECTOR>(inside ? dweight : 0.0f, Add{});
            if (u32(row - lane()) % TILE == 0) own_dweight = dweight;
        }
    }

    void end(const WorkTile& tile, int first_row) {
        if constexpr (WEIGHTED) store_dweights(tile, first_row);
        if constexpr (BIASED) store_dbias(tile, first_row);
    }

    void store_dweights(const WorkTile& tile, int first_row) const {
        static_assert(SUMMED_COLUMNS / VECTOR == TILE);
        const int row = RowWeights::held_row(first_row);
        const int span = (tile.n + lane() % ROW_LANES * VECTOR) / SUMMED_COLUMNS;
        // In a narrow tile, each half of the warp has seen every second row.
        const bool was_own = (row - first_row) % PASS_ROWS == lane() / ROW_LANES;
        if (was_own && row < tile.m_end && span * SUMMED_COLUMNS < width) dweights[span][row] = own_dweight;
    }

    void store_dbias(const WorkTile& tile, int first_row) {
        const int col = tile.n + lane() * VECTOR;
        const bool inside = lane() < ROW_LANES && col < width && first_row < tile.m_end;
        UNROLL for (int part = 0; part < 1 + GATED; part++) {
            Floats<VECTOR>& sums = column_sums[part];
            UNROLL for (int mask = ROW_LANES; mask < WARP; mask *= 2) {
                UNROLL for (int i = 0; i < VECTOR; i++) sums[i] += shuffle_xor(sums[i], mask);
            }
            if (inside) ::store(dbias.row(first_row / TILE) + part * width + col, sums);
        }
    }

    void finish() const { result.finish(); }
};
#endif

#define RESULT_PARAMETERS Matrix<Either<QUANTIZES, u8, bf16>> out, const float *expected, float *scale, u32 *seen

// Profiles tell the epilogues apart by the kernel's name.
#if BACKWARD
CLUSTER_KERNEL(THREADS) gemm_activation_grad(GEMM_PARAMETERS, Matrix<const bf16> z, const float* weights,
                                             Matrix<float> dweights, Matrix<float> dbias, RESULT_PARAMETERS) {
    run_gemm(GEMM_ARGUMENTS,
             Staged<Backward>{problem, {{}, problem.n, z, {weights}, dweights, dbias, {out, expected, scale, seen}}});
}
#elif ACTIVATION
CLUSTER_KERNEL(THREADS) gemm_activation(GEMM_PARAMETERS, const float* bias, const float* weights, Matrix<bf16> z,
                                        RESULT_PARAMETERS) {
    run_gemm(GEMM_ARGUMENTS,
             Staged<Forward>{problem, {{}, problem.n, bias, {}, {weights}, z, {out, expected, scale, seen}}});
}
#else
CLUSTER_KERNEL(THREADS) gemm_store(GEMM_PARAMETERS, const float* bias, Matrix<const bf16> residual, Matrix<bf16> out) {
    run_gemm(GEMM_ARGUMENTS, Staged<Forward>{problem, {{}, problem.n, bias, residual, {}, {}, {out}}});
}
#endif
