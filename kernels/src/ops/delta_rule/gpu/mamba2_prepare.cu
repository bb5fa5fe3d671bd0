// `delta_prepare.cu` for Mamba2: P and the per-token scales of one chunk of HEADS value heads that share B and C.
// Contract: g <= 0; overwrites `prepared`.
// Tiling:   four warps. Warp w computes block row w of C Bᵀ once, and applies each head's decay and β to it.
// Why:      nothing is erased, so there is no A. β takes the place of the keys' norm, and the scans multiply x itself.
#include "delta_gates.cuh"

struct Shared {
    ChunkRows<KEY_DIM> q, k;
    Gates gates[HEADS];
};

KERNEL(THREADS) mamba2_prepare(Sizes sizes, Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const float> g,
                               Matrix<const float> beta, const int* positions, Prepared* prepared) {
    Shared& s = shared_memory<Shared, SHARED_BYTES>();
    const Chunk chunk(sizes, blockIdx.x / (sizes.value_heads / HEADS));
    const int first_head = blockIdx.x % (sizes.value_heads / HEADS) * HEADS;
    const int key_head = first_head / (sizes.value_heads / sizes.key_heads);
    const int block = uniform_warp();

    s.q.fetch(chunk, q, key_head * KEY_DIM);
    s.k.fetch(chunk, k, key_head * KEY_DIM);
    for (int n = block; n < HEADS; n += BLOCKS) {
        UNROLL for (int part = 0; part < 3; part++) s.gates[n].fetch(chunk, g, beta, positions, first_head + n, part);
    }
    cp_async_wait_all();
    __syncthreads();

    for_row(block, [&](auto count) {
        Accumulator qk[count.VALUE] = {};
        UNROLL_BY(2) for (int c = 0; c < KEY_TILES; c++) {
            const Tile own = s.q.get(block, c);
            UNROLL for (int other = 0; other < count.VALUE; other++) mma(qk[other], own, right(s.k, other, c));
        }
        UNROLL_BY(1) for (int n = 0; n < HEADS; n++) {
            const Gates& gates = s.gates[n];
            UNROLL for (int other = 0; other < count.VALUE; other++) {
                prepared[chunk.record(sizes, first_head + n)].p(block, other) =
                    rounded(generate([&](int e, int row, int col) {
                        const int j = other * TILE + col;
                        return qk[other][e] * (gates.pair_weight(block * TILE + row, j) * gates.beta[j]);
                    }));
            }
        }
    });
    UNROLL_BY(1) for (int n = 0; n < HEADS; n++) {
        s.gates[n].store(prepared[chunk.record(sizes, first_head + n)], 1, s.gates[n].beta[threadIdx.x % CHUNK], 1);
    }
}
