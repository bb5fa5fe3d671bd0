// What the softmax epilogue leaves for the kernels that finish each row.
#pragma once
#include "cross_entropy.cuh"

// The sum of 2^(logit log₂e − shift) over one tile's part of a row. The shift is an integer.
struct alignas(8) Span {
    float shift, sum;
};
