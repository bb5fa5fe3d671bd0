// A stable counting sort of choices by expert, with no atomics.
// Layout: a chunk is DEFAULT_THREADS choices, and `table` is [experts, chunks].
// Steps:  rank each chunk's choices and count them in the table; scan its rows; scan their totals; add the three up.
#include "common.cuh"

int expert_of(u32 choice, int experts) { return lesser<u32>(choice, experts - 1); }

// ranks[i] = how many earlier choices of its chunk name the same expert. `table` starts as zeros.
KERNEL(DEFAULT_THREADS) rank_choices(const int* choices, i64 len, int experts, int* ranks, Matrix<int> table) {
    __shared__ int chunk[DEFAULT_THREADS];
    const int own = thread_index() < len ? expert_of(choices[thread_index()], experts) : -1;
    chunk[threadIdx.x] = own;
    __syncthreads();
    if (own < 0) return;
    int earlier = 0;
    int all = 0;
    UNROLL_BY(16) for (u32 other = 0; other < DEFAULT_THREADS; other++) {
        all += chunk[other] == own;
        earlier += chunk[other] == own && other < threadIdx.x;
    }
    ranks[thread_index()] = earlier;
    if (earlier == 0) table[own][blockIdx.x] = all;
}

// An exclusive prefix sum of each row. A block takes a row, and a thread a segment of it.
KERNEL(DEFAULT_THREADS) scan_rows(Matrix<int> values, int cols, int* totals) {
    __shared__ int segments[DEFAULT_THREADS];
    int* row = values[blockIdx.x];
    const int length = (cols + DEFAULT_THREADS - 1) / DEFAULT_THREADS;
    const int start = threadIdx.x * length;
    const int end = lesser(start + length, cols);
    int sum = 0;
    for (int col = start; col < end; col++) sum += row[col];
    segments[threadIdx.x] = sum;
    __syncthreads();
    sum = 0;
    for (u32 other = 0; other < threadIdx.x; other++) sum += segments[other];
    for (int col = start; col < end; col++) {
        const int value = row[col];
        row[col] = sum;
        sum += value;
    }
    if (threadIdx.x == DEFAULT_THREADS - 1) totals[blockIdx.x] = sum;
}

// Turns the ranks in `slots` into rows, and notes the token of each row. Only the first `groups` experts get rows.
KERNEL(DEFAULT_THREADS) place_choices(const int* choices, i64 len, int experts, int groups, Matrix<const int> table,
                                      const int* offsets, int* slots, int top_k, int* tokens) {
    const i64 own = thread_index();
    if (own >= len) return;
    const int expert = expert_of(choices[own], experts);
    const int row = slots[own] + offsets[expert] + table[expert][blockIdx.x];
    slots[own] = expert < groups ? row : -1;
    if (expert < groups) tokens[row] = own / top_k;
}
