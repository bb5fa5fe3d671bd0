// y = what x is in MXFP8, with blocks down the columns. Each expert's rows start a block. Null offsets are one run.
// Tiling: a thread takes the blocks of VECTOR neighbouring columns, and keeps them in registers.
#include "fp8.cuh"
#include "groups.cuh"

KERNEL(DEFAULT_THREADS, 2) round_columns(const int* offsets, int experts, Matrix<const bf16> x, Matrix<bf16> y,
                                         int rows, i64 cols, i64 tiles) {
    const Cell cell = own_cell(cols, VECTOR);
    if (cell.row >= tiles) return;
    const GroupTile tile =
        offsets ? find_group_tile<BLOCK>(cell.row, offsets, experts) : GroupTile{0, int(cell.row * BLOCK)};
    const int valid = (offsets ? offsets[tile.group + 1] : rows) - tile.row;
    Stored<bf16, VECTOR> own[BLOCK] = {};
    UNROLL for (int row = 0; row < BLOCK; row++) {
        if (row < valid) own[row] = fetch<VECTOR>(x[tile.row + row] + cell.col);
    }
    u32 scales[VECTOR];
    UNROLL for (int i = 0; i < VECTOR; i++) {
        float amax = 0;
        UNROLL for (int row = 0; row < BLOCK; row++) amax = fmaxf(amax, magnitude(own[row][i]));
        scales[i] = scale_for(amax);
    }
    UNROLL for (int row = 0; row < BLOCK; row++) {
        Floats<VECTOR> values;
        UNROLL for (int i = 0; i < VECTOR; i++) {
            const float value = own[row][i];
            values[i] = scales[i] == NAN_SCALE
                            ? not_a_number()
                            : copysignf(element_size(value, scales[i]) * scale_value(scales[i]), value);
        }
        if (row < valid) store(y[tile.row + row] + cell.col, values);
    }
}
