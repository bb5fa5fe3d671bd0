// target = source, with each head rotated as `rope.cuh` says.
// Contract: they do not overlap.
// Tiling:   one vector per thread.
#include "output.cuh"
#include "rope.cuh"

constexpr int VECTOR = 8;

KERNEL(DEFAULT_THREADS) rope(Matrix<const bf16> source, const float* frequencies, const int* positions, i64 tokens,
                             float sign, float scale, OUTPUT_PARAMETERS(target)) {
    Output<0> target = {OUTPUT_ARGUMENTS(target)};
    const auto [row, col] = own_cell(HEADS * STORED, VECTOR);
    const i64 token = lesser(row, tokens - 1);
    const int channel = col % STORED;
    const bf16* from = source[token] + col;
    const Floats<VECTOR> values = load<VECTOR>(from);
    Floats<VECTOR> partners = {};
    if (PARTNERS_IN_VECTORS && !INTERLEAVED) {
        if (is_rotated(channel)) partners = load<VECTOR>(from + to_partner(channel));
    } else {
        UNROLL for (int i = 0; i < VECTOR; i++) {
            if (is_rotated(channel + i)) {
                partners[i] = PARTNERS_IN_VECTORS ? values[i ^ 1] : to_float(from[i + to_partner(channel + i)]);
            }
        }
    }
    const Rotation rotation(frequencies, positions[token], sign, scale, channel);
    if (row < tokens) target.put(token, col, rotation(values, partners));
    target.finish<DEFAULT_THREADS>();
}
