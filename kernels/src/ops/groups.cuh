// Finds the expert of a tile of a grouped GEMM, although the host does not know how the rows fall among the experts.
// Contract: expert e has rows offsets[e] to offsets[e + 1].
#pragma once
#include "common.cuh"

struct GroupTile {
    int group;
    int row;  // The tile's first. It may lie past the group's end: that tile is idle.
};

// Expert e's tiles of HEIGHT rows start at index offsets[e] / HEIGHT + e. That leaves room for all of its rows and at
// most one idle tile, and needs no table.
template <int HEIGHT> GroupTile find_group_tile(int index, const int* offsets, int groups) {
    const auto first_index = [&](int group) { return offsets[group] / HEIGHT + group; };
    int group = 0;
    for (int end = groups; end - group > 1;) {
        const int middle = (group + end) / 2;
        if (first_index(middle) <= index) group = middle;
        else end = middle;
    }
    return {group, offsets[group] + (index - first_index(group)) * HEIGHT};
}
