// How both tiers cut the experts' products into jobs, though the host does not know how the rows fall.
// Contract: expert e has rows offsets[e] to offsets[e + 1], and `pitch` rows of a stacked matrix from e × pitch on.
#pragma once
#include "common.cuh"

struct Sizes {
    int experts, a_cols, out_cols, pitch;
};

// A job's band of rows, and its first column.
struct Corner {
    int band, col;
};

template <int WIDTH> Corner corner_of(unsigned job, const Sizes& sizes) {
    const unsigned across = (sizes.out_cols + WIDTH - 1) / WIDTH;
    return {int(job / across), int(job % across * WIDTH)};
}

struct Band {
    int expert, row;
};

// Expert e's bands start at offsets[e] / HEIGHT + e. That leaves room for all of its rows and at most one idle band,
// and needs no table.
template <int HEIGHT> Band band_of_rows(int band, const int* offsets, int experts) {
    const auto first_band = [&](int expert) { return offsets[expert] / HEIGHT + expert; };
    int expert = 0;
    for (int end = experts; end - expert > 1;) {
        const int middle = (expert + end) / 2;
        if (first_band(middle) <= band) expert = middle;
        else end = middle;
    }
    return {expert, offsets[expert] + (band - first_band(expert)) * HEIGHT};
}

// The row is within the expert's own matrix.
template <int HEIGHT> Band band_of_stack(int band, const Sizes& sizes) {
    const int bands = (sizes.a_cols + HEIGHT - 1) / HEIGHT;
    return {band / bands, band % bands * HEIGHT};
}
