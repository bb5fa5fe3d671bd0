// SwiGLU, and its gradient, inside the products that make their inputs.
// Contract: z and dz are `gate | up`, of `sizes.cols` columns each. The arithmetic is that of `activate.cu`.
// Why:      apart, SwiGLU moves 16 bytes per element while the tensor cores idle. Here it adds 8 to the products', and
//           they run on.
#include "hopper_fused.cuh"

struct Forward {
    static constexpr bool B_DOWN = false;
    static constexpr int PARTS = 2;
    struct Nothing {};

    Sizes sizes;
    Matrix<bf16> z, y;

    Nothing read(int, int) const { return {}; }
    void expect(int, int) const {}
    void write(const Vector (&made)[PARTS], Nothing, int row, int col) const {
        Floats<VECTOR> ys;
        UNROLL for (int i = 0; i < VECTOR; i++) ys[i] = silu(made[0][i]).value * made[1][i];
        if (!sizes.has(row, col)) return;
        UNROLL for (int part = 0; part < PARTS; part++) store_once(z[row] + part * sizes.cols + col, made[part]);
        store_once(y[row] + col, Vector::from(ys));
    }
};

struct Backward {
    static constexpr bool B_DOWN = true;
    static constexpr int PARTS = 1;
    struct Inputs {
        Vector gate, up;
    };

    Sizes sizes;
    Matrix<const bf16> z;
    Matrix<bf16> dz;

    // A place outside reads the nearest one inside, which needs no branch.
    const bf16* gate_at(int row, int col) const {
        return z[lesser(row, sizes.rows - 1)] + lesser(col, sizes.cols - VECTOR);
    }
    Inputs read(int row, int col) const {
        return {fetch_once(gate_at(row, col)), fetch_once(gate_at(row, col) + sizes.cols)};
    }
    // Two lanes share a sector of each half.
    void expect(int row, int col) const { prefetch_l2(gate_at(row, col) + lane() % 2 * sizes.cols); }
    void write(const Vector (&dy)[PARTS], const Inputs& inputs, int row, int col) const {
        Floats<VECTOR> dgate, dup;
        UNROLL for (int i = 0; i < VECTOR; i++) {
            const Curve curve = silu(inputs.gate[i]);
            dgate[i] = dy[0][i] * curve.slope * inputs.up[i];
            dup[i] = dy[0][i] * curve.value;
        }
        if (!sizes.has(row, col)) return;
        store_once(dz[row] + col, Vector::from(dgate));
        store_once(dz[row] + sizes.cols + col, Vector::from(dup));
    }
};

CLUSTER_KERNEL(THREADS) linear_swiglu(FUSED_PARAMETERS, Matrix<bf16> z, Matrix<bf16> y) {
    Fused<Forward>{a, b, sizes, {sizes, z, y}, quota, counter}.run();
}

CLUSTER_KERNEL(THREADS) swiglu_input_grad(FUSED_PARAMETERS, Matrix<const bf16> z, Matrix<bf16> dz) {
    Fused<Backward>{a, b, sizes, {sizes, z, dz}, quota, counter}.run();
}
