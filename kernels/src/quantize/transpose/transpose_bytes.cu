// Transposes up to MATRICES matrices of bytes, which lie back to back in both `from` and `to`.
// Contract: all sides are multiples of 16, and those of an unused place are zero.
// Tiling:   a thread transposes 16 x 16 bytes in its registers, and a block takes a square. Blocks are small, so
//           that a matrix of one megabyte still spreads over many SMs.
#include "common.cuh"

struct Sides {
    int of[MATRICES];
};

int squares_in(int side) { return (side + SQUARE - 1) / SQUARE; }

KERNEL(THREADS) transpose_bytes(const char* from, char* to, Sides heights, Sides widths) {
    int square = blockIdx.x;
    i64 start = 0;
    int rows = 0;
    int cols = 0;
    UNROLL for (int matrix = 0; matrix < MATRICES; matrix++) {
        if (square < squares_in(rows) * squares_in(cols)) break;
        square -= squares_in(rows) * squares_in(cols);
        start += i64(rows) * cols;
        rows = heights.of[matrix];
        cols = widths.of[matrix];
    }
    const int row = square / squares_in(cols) * SQUARE + threadIdx.x / (SQUARE / 16) * 16;
    const int col = square % squares_in(cols) * SQUARE + threadIdx.x % (SQUARE / 16) * 16;
    if (row >= rows || col >= cols) return;
    const Matrix<const char> source = {from + start, cols};
    const Matrix<char> target = {to + start, rows};
    u32 words[16][4];
    UNROLL for (int i = 0; i < 16; i++) {
        const uint4 line = *reinterpret_cast<const uint4*>(source.row(row + i) + col);
        words[i][0] = line.x, words[i][1] = line.y, words[i][2] = line.z, words[i][3] = line.w;
    }
    UNROLL for (int j = 0; j < 16; j++) {
        u32 line[4] = {};
        UNROLL for (int i = 0; i < 16; i++) line[i / 4] |= (words[i][j / 4] >> j % 4 * 8 & 0xff) << i % 4 * 8;
        st_global(reinterpret_cast<uint4*>(target.row(col + j) + row), uint4{line[0], line[1], line[2], line[3]});
    }
}
