// The rotation of PAIRS pairs of a head's channels, from channel FIRST_ROTATED on. `rope.cu` and `norm.cu` apply it.
#pragma once
#include "common.cuh"

bool is_rotated(int channel) { return channel >= FIRST_ROTATED && channel < FIRST_ROTATED + 2 * PAIRS; }

// The offset from a rotated channel to the other channel of its pair.
int to_partner(int channel) {
    const int index = channel - FIRST_ROTATED;
    return INTERLEAVED ? 1 - index % 2 * 2 : index < PAIRS ? PAIRS : -PAIRS;
}

// Whether vectors of eight line up with the pairs: a vector's partner channels are in itself, or are one other vector.
constexpr bool PARTNERS_IN_VECTORS = FIRST_ROTATED % 8 == 0 && (INTERLEAVED ? 2 * PAIRS : PAIRS) % 8 == 0;

// The rotation of the eight channels from `first` on, by `sign` times their angles at one position. It serves every
// head of a token.
struct Rotation {
    int first;
    Floats<8> cosines = {};
    Floats<8> sines = {};

    Rotation(const float* frequencies, int position, float sign, float scale, int first) : first(first) {
        const int first_index = first - FIRST_ROTATED;
        UNROLL for (int i = 0; i < 8; i++) {
            if (!rotates(i)) continue;
            const bool is_first = to_partner(PARTNERS_IN_VECTORS && !INTERLEAVED ? first : first + i) > 0;
            const int pair = INTERLEAVED ? (first_index + i) / 2 : first_index + i - (is_first ? 0 : PAIRS);
            const float angle = reduced(position * frequencies[pair]);
            cosines[i] = __cosf(angle) * scale;
            sines[i] = __sinf(angle) * ((is_first ? -sign : sign) * scale);
        }
    }

    bool rotates(int i) const { return is_rotated(PARTNERS_IN_VECTORS ? first : first + i); }

    // Rotates the channels, given each one's partner.
    Floats<8> operator()(Floats<8> values, const Floats<8>& partners) const {
        UNROLL for (int i = 0; i < 8; i++) {
            if (rotates(i)) values[i] = fmaf(cosines[i], values[i], sines[i] * partners[i]);
        }
        return values;
    }

    // The same angle within about ±π, where the hardware's sine and cosine are accurate. 2π is taken in two parts.
    static float reduced(float angle) {
        const float turns = rintf(angle * 0.15915494f);
        return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
    }
};
