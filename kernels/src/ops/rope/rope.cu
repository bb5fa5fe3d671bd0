// target = source, with PAIRS pairs of each head's channels rotated, from channel FIRST_ROTATED on.
// Contract: they do not overlap.
// Tiling:   a block per token. It tabulates what each channel takes from itself and from its partner, for all heads to
//           use.
#include "common.cuh"

constexpr int VECTOR = 8;
// Whether vectors line up with the rotated pairs: a vector's partner channels are in itself, or are one other vector.
constexpr bool PARTNERS_IN_VECTORS = FIRST_ROTATED % VECTOR == 0 && (INTERLEAVED ? 2 * PAIRS : PAIRS) % VECTOR == 0;

bool is_rotated(int channel) { return channel >= FIRST_ROTATED && channel < FIRST_ROTATED + 2 * PAIRS; }

// The offset from a rotated channel to the other channel of its pair.
int to_partner(int channel) {
    const int index = channel - FIRST_ROTATED;
    return INTERLEAVED ? 1 - index % 2 * 2 : index < PAIRS ? PAIRS : -PAIRS;
}

KERNEL(THREADS) rope(Matrix<const bf16> source, const float* frequencies, const int* positions, Matrix<bf16> target,
                     int cols, float sign, float scale) {
    __shared__ __align__(16) float own_share[STORED];
    __shared__ __align__(16) float partner_share[STORED];
    for (int channel = threadIdx.x; channel < STORED; channel += THREADS) {
        own_share[channel] = 1;
        partner_share[channel] = 0;
        if (!is_rotated(channel)) continue;
        const int index = channel - FIRST_ROTATED;
        float sine, cosine;
        sincosf(positions[blockIdx.x] * frequencies[INTERLEAVED ? index / 2 : index % PAIRS], &sine, &cosine);
        own_share[channel] = scale * cosine;
        partner_share[channel] = scale * sine * (to_partner(channel) > 0 ? -sign : sign);
    }
    __syncthreads();

    for (int col = threadIdx.x * VECTOR; col < cols; col += THREADS * VECTOR) {
        const int channel = col % STORED;
        const bf16* from = source[blockIdx.x] + col;
        Floats<VECTOR> values = load<VECTOR>(from);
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
        const Floats<VECTOR> own = load<VECTOR>(own_share + channel);
        const Floats<VECTOR> other = load<VECTOR>(partner_share + channel);
        UNROLL for (int i = 0; i < VECTOR; i++) values[i] = own[i] * values[i] + other[i] * partners[i];
        store(target[blockIdx.x] + col, values);
    }
}
