// The matrices that the quantizer can compute as it goes, as `source.rs` defines them.
// Each value is rounded to bf16 first, so the bytes are those that storing the op's result would give.
#pragma once
#include "common.cuh"

enum Kind { STORED, SWIGLU, SWIGLU_GRADIENT, NORM, SOFTMAX };
constexpr Kind KIND = Kind(PRODUCER);
// The matrix is so many blocks of `cols` columns, side by side.
constexpr int HALVES = KIND == SWIGLU_GRADIENT ? 2 : 1;

using Input = Float<BYTES>;
using Vector = Stored<Input, 8>;

Floats<8> unpacked(const Vector& vector) {
    Floats<8> values;
    UNROLL for (int i = 0; i < 8; i++) values[i] = vector[i];
    return values;
}

// One instruction, where strides fit an int. The kernel is not far from being bound by its instructions.
template <class T> T* start_of(Matrix<T> matrix, int row) { return matrix.data + i64(row) * int(matrix.stride); }

// What eight neighbours of a row are made from.
struct Ingredients {
    Vector x, up, dy;
    float of_row;
    int target;
};

// One thread's eight columns. Loads are apart from the arithmetic and have no branch, so that those of many rows
// overlap.
struct Producer {
    Matrix<const Input> x, dy;
    const float* of_rows;
    const int* targets;
    float constant;
    // Counted from this thread's first column.
    int first, classes;
    int rows, cols;
    bool inside;
    Floats<8> of_columns = {};

    Producer(Matrix<const Input> all_x, Matrix<const Input> all_dy, const float* of_rows, const float* all_of_columns,
             const int* targets, float constant, int first, int classes, int rows, int cols, int col)
        : of_rows(of_rows),
          targets(targets),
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

    Ingredients fetch_row(int row) const {
        row = lesser(row, rows - 1);
        Ingredients own = {fetch<8>(start_of(x, row))};
        if (KIND == SWIGLU || KIND == SWIGLU_GRADIENT) own.up = fetch<8>(start_of(x, row) + cols);
        if (KIND == SWIGLU_GRADIENT) own.dy = fetch<8>(start_of(dy, row));
        if (KIND == NORM || KIND == SOFTMAX) own.of_row = of_rows[row];
        if (KIND == SOFTMAX) own.target = targets[row];
        return own;
    }

    // Zeros outside the matrix.
    void produce(Vector (&halves)[HALVES], const Ingredients& own, int row) const {
        Floats<8> values[2] = {};
        UNROLL for (int i = 0; i < 8; i++) {
            const float x = own.x[i];
            if (KIND == SWIGLU) values[0][i] = silu(x).value * own.up[i];
            if (KIND == SWIGLU_GRADIENT)
                values[0][i] = own.dy[i] * silu(x).slope * own.up[i], values[1][i] = own.dy[i] * silu(x).value;
            if (KIND == NORM) values[0][i] += (of_columns[i] + constant) * x * own.of_row;
            if (KIND == SOFTMAX) values[0][i] = constant * ex2_approx(x * LOG2_E - own.of_row * LOG2_E);
        }
        if (KIND == SOFTMAX && (classes < 8 || u32(own.target) - u32(first) < 8)) {
            UNROLL for (int i = 0; i < 8; i++) if (i >= classes || own.target == first + i) values[0][i] = 0;
        }
        UNROLL for (int half = 0; half < HALVES; half++) {
            halves[half] = !inside || row >= rows ? Vector{} : KIND == STORED ? own.x : Vector::from(values[half]);
        }
    }
};
