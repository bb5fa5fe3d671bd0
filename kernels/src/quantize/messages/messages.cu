// Encodes each row of x as its FP8 elements followed by its scales, and decodes such rows.
// Contract: with BLOCKS a row has a scale for each BLOCK of elements, and otherwise the one scale that follows from
//           `expected`. Zeros pad it to `row_bytes`. Unless `seen` is null, it is raised to the largest magnitude.
// Tiling:   a warp encodes a row, and a thread decodes eight elements.
#include "fp8.cuh"

KERNEL(DEFAULT_THREADS) encode_rows(Matrix<const bf16> x, const float* expected, u32* seen, Matrix<u8> bytes, i64 rows,
                                    int cols, int row_bytes) {
    const i64 row = thread_index() / WARP;
    if (row >= rows) return;
    u8* scales = bytes[row] + cols;
    u32 scale = BLOCKS ? 0 : scale_for(*expected);
    float amax = 0;
    for (int first = 0; first < cols; first += WARP * 8) {
        const int col = first + lane() * 8;
        const Floats<8> values = col < cols ? load<8>(x[row] + col) : Floats<8>{};
        const float own = largest(values);
        amax = fmaxf(amax, own);
        if (BLOCKS) scale = scale_for(reduce<BLOCK / 8>(own, Max{}));
        if (col < cols) {
            store_quantized<!BLOCKS>(bytes[row] + col, values, scale);
            if (BLOCKS ? col % BLOCK == 0 : col == 0) scales[col / BLOCK] = scale;
        }
    }
    const int padding = (BLOCKS ? (cols + BLOCK - 1) / BLOCK : 1) + lane();
    if (cols + padding < row_bytes) scales[padding] = 0;
    // Magnitudes are ordered as their bits are, and a maximum does not depend on the order of its terms.
    const u32 bits = __float_as_uint(reduce<WARP>(amax, Max{}));
    if (seen && lane() == 0 && bits > *static_cast<volatile u32*>(seen)) atomicMax(seen, bits);
}

KERNEL(DEFAULT_THREADS) decode_rows(Matrix<const u8> bytes, Matrix<bf16> x, i64 rows, i64 cols) {
    const Cell cell = own_cell(cols, 8);
    if (cell.row >= rows) return;
    const uint2 words = *reinterpret_cast<const uint2*>(bytes[cell.row] + cell.col);
    const u32 scale = bytes[cell.row][cols + (BLOCKS ? cell.col / BLOCK : 0)];
    Floats<8> values;
    UNROLL for (int i = 0; i < 8; i++) values[i] = decode((i < 4 ? words.x : words.y) >> i % 4 * 8 & 0xff, scale);
    store(x[cell.row] + cell.col, values);
}
