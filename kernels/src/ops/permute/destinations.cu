// The destinations of tokens' choices: the keys by which they are sorted, and their counts.
// Contract: `choices` is [tokens, TOP_K]. `table` gives each expert's destination, or `destinations` if it has none.
//           A choice out of range counts as the last expert.
#include "common.cuh"

int destination_of(u32 choice, const int* table, int experts) { return table[lesser<u32>(choice, experts - 1)]; }

// A choice's key is its destination, or `destinations` if an earlier choice of its token goes there too.
KERNEL(DEFAULT_THREADS) find_keys(const int* choices, i64 len, const int* table, int experts, int destinations,
                                  int* keys) {
    const i64 own = thread_index();
    if (own >= len) return;
    const int destination = destination_of(choices[own], table, experts);
    const int index = u32(own) % TOP_K;
    bool is_first = true;
    UNROLL for (int k = 0; k < TOP_K; k++) {
        is_first &= (destination_of(choices[own - index + k], table, experts) != destination) | (k >= index);
    }
    keys[own] = is_first ? destination : destinations;
}

// Gives `rows` evenly spaced choices the destinations in turn, and the other choices none.
KERNEL(DEFAULT_THREADS) make_up_keys(i64 len, i64 rows, int destinations, int* keys) {
    const i64 own = thread_index();
    if (own >= len) return;
    const i64 row = own * rows / len;
    keys[own] = (own + 1) * rows / len > row ? row % destinations : destinations;
}

// A block counts one destination's tokens, and its choices unless `choice_counts` is null. Sums of up to 2^24 are
// exact.
KERNEL(COUNTING_THREADS) count_choices(const int* choices, i64 tokens, const int* table, int experts, int* token_counts,
                                       int* choice_counts) {
    const int destination = blockIdx.x;
    int own_tokens = 0;
    int own_choices = 0;
    for (i64 token = threadIdx.x; token < tokens; token += COUNTING_THREADS) {
        int found = 0;
        UNROLL for (int k = 0; k < TOP_K; k++) {
            found += destination_of(choices[token * TOP_K + k], table, experts) == destination;
        }
        own_tokens += found > 0;
        own_choices += found;
    }
    const float all_tokens = reduce<COUNTING_THREADS>(own_tokens, Add{});
    const float all_choices = reduce<COUNTING_THREADS>(own_choices, Add{});
    if (threadIdx.x > 0) return;
    token_counts[destination] = all_tokens;
    if (choice_counts) choice_counts[destination] = all_choices;
}
