// The matrices that the quantize kernel can compute as it goes, as `source.rs` defines them.
// Each value is rounded to bf16 first, so the bytes are those that storing the op's result would give.
#pragma once
#include "common.cuh"

enum Kind { STORED, ACTIVATION, ACTIVATION_GRAD, NORM, SOFTMAX, PERMUTED };
constexpr Kind KIND = Kind(PRODUCER);
// The number of `cols`-wide parts of the matrix, side by side: two for the gradient of `gate | up`.
constexpr int HALVES = KIND == ACTIVATION_GRAD && GATED ? 2 : 1;

using Input = Float<BYTES>;
using Vector = Stored<Input, 8>;

Floats<8> unpacked(const Vector& vector) {
    Floats<8> values;
    UNROLL for (int i = 0; i < 8; i++) values[i] = vector[i];
    return values;
}

// The inputs that the producer loads for eight adjacent elements of a row.
struct ProducerInputs {
    Vector x, up, dy;
    float of_row, factor;
    int target;
};

// One thread's eight columns. Loads are apart from the arithmetic and have no branch, so that those of many rows
// overlap.
struct Producer {
    Matrix<const Input> x, dy;
    const float* of_rows;
    const int* row_ids;  // Each row's target, or if PERMUTED its token.
    float constant;
    // The softmax's range of classes, counted from this thread's first column.
    int first, classes;
    int rows, cols;
    bool inside;
    Floats<8> of_columns = {};

    Producer(Matrix<const Input> all_x, Matrix<const Input> all_dy, const float* of_rows, const float* all_of_columns,
             const int* row_ids, float constant, int first, int classes, int rows, int cols, int col)
        : of_rows(of_rows),
          row_ids(row_ids),
          constant(constant),
          first(first + col),
          classes(classes - col),
          rows(rows),
          cols(cols),
          inside(col < cols) {
        if (!inside) col = 0;
        x = all_x.from(0, col), dy = all_dy.from(0, col);
        if (KIND == NORM) of_columns = load<8>(all_of_columns + col);
    }

    ProducerInputs fetch_row(int row) const {
        row = lesser(row, rows - 1);
        ProducerInputs own = {fetch<8>(x.row(KIND == PERMUTED ? row_ids[row] : row))};
        if (GATED) own.up = fetch<8>(x.row(row) + cols);
        if (KIND == ACTIVATION_GRAD) own.dy = fetch<8>(dy.row(row));
        if (KIND == NORM || WEIGHTED) own.of_row = of_rows[row];
        if (KIND == SOFTMAX) {
            const float2 pair = reinterpret_cast<const float2*>(of_rows)[row];
            own.of_row = pair.x, own.factor = pair.y;
        }
        if (KIND == SOFTMAX) own.target = row_ids[row];
        return own;
    }

    // Computes eight elements of each half, and zeros outside the matrix.
    void produce(Vector (&halves)[HALVES], const ProducerInputs& own, int row) const {
        Floats<8> values[2] = {};
        UNROLL for (int i = 0; i < 8; i++) {
            const float x = own.x[i];
            const float up = GATED ? own.up[i] : 1;
            const float weight = WEIGHTED ? own.of_row : 1;
            if (KIND == ACTIVATION) values[0][i] = activation<FUNCTION>(x).value * up * weight;
            if (KIND == ACTIVATION_GRAD) {
                const ActivationGrads grads = activation_grads<FUNCTION>(x, up, weight, own.dy[i]);
                values[0][i] = grads.dz, values[1][i] = grads.dfactor;
            }
            if (KIND == NORM) values[0][i] += (of_columns[i] + constant) * x * own.of_row;
            if (KIND == SOFTMAX) values[0][i] = own.factor * ex2_approx(x * LOG2_E - own.of_row * LOG2_E);
        }
        if (KIND == SOFTMAX && (classes < 8 || u32(own.target) - u32(first) < 8)) {
            UNROLL for (int i = 0; i < 8; i++) if (i >= classes || own.target == first + i) values[0][i] = 0;
        }
        UNROLL for (int half = 0; half < HALVES; half++) {
            halves[half] = !inside || row >= rows               ? Vector{}
                           : KIND == STORED || KIND == PERMUTED ? own.x
                                                                : Vector::from(values[half]);
        }
    }
};
