// What all kernels share: element types, vector loads and stores, activations and reductions.
#pragma once

#ifdef __HIP__
#define WIDE_WAVES 1
#endif
#if WIDE_WAVES
#include "amd_instructions.cuh"
#else
#include "nvidia_instructions.cuh"
#endif

constexpr int DEFAULT_THREADS = 256;  // As in `Grid::covering`.
constexpr float LOG2_E = 1.4426950408889634f;

template <class T> constexpr T lesser(T a, T b) { return a < b ? a : b; }
template <class T> constexpr T greater(T a, T b) { return a < b ? b : a; }
float not_a_number() { return __uint_as_float(0x7fffffff); }
float infinity() { return __uint_as_float(0x7f800000); }

template <bool FIRST, class A, class B> struct Choice {
    using type = A;
};
template <class A, class B> struct Choice<false, A, B> {
    using type = B;
};
template <bool FIRST, class A, class B> using Either = typename Choice<FIRST, A, B>::type;

// ---- Elements

struct bf16 {
    unsigned short bits;
};
template <int SIZE> using Float = Either<SIZE == 2, bf16, float>;

float to_float(float x) { return x; }
float to_float(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
bf16 to_bf16(float x) { return {static_cast<unsigned short>(pack_bf16(x, 0))}; }
float unpack_bf16(u32 pair, int half) { return __uint_as_float(half ? pair & 0xffff0000u : pair << 16); }

// A tensor argument. Offsets are 64-bit.
template <class T> struct Matrix {
    T* data;
    i64 stride;
    T* operator[](i64 row) const { return data + row * stride; }
    // A row's address, where the stride is known to fit an int. NVRTC may still multiply in 64 bits.
    T* row(int row) const { return data + i64(row) * int(stride); }
    Matrix from(i64 row, int col) const { return {data + row * stride + col, stride}; }
};

// ---- Vectors

template <int N> struct Floats {
    float values[N];
    float& operator[](int i) { return values[i]; }
    float operator[](int i) const { return values[i]; }
};

// N neighbouring elements as they lie in memory, aligned so that they move in accesses of up to 16 bytes.
template <class T, int N> struct Stored;

template <int N> struct alignas(N % 4 == 0 ? 16 : 4) Stored<float, N> {
    Floats<N> values;
    float operator[](int i) const { return values[i]; }
    static Stored from(const Floats<N>& values) { return {values}; }
};

template <int N> struct alignas(2 * N) Stored<bf16, N> {
    u32 pairs[N / 2];
    float operator[](int i) const { return unpack_bf16(pairs[i / 2], i % 2); }
    static Stored from(const Floats<N>& values) {
        Stored stored;
        UNROLL for (int i = 0; i < N / 2; i++) stored.pairs[i] = pack_bf16(values[2 * i], values[2 * i + 1]);
        return stored;
    }
};

template <> struct Stored<bf16, 1> {
    bf16 value;
    float operator[](int) const { return to_float(value); }
    static Stored from(const Floats<1>& values) { return {to_bf16(values[0])}; }
};

// `*to = from` in global memory, by the widest stores that the alignment allows.
template <class T> void assign(T* to, const T& from) {
    using Word = Either<alignof(T) == 16, uint4, Either<alignof(T) == 8, uint2, T>>;
    UNROLL for (int i = 0; i < sizeof(T) / sizeof(Word); i++) {
        st_global(reinterpret_cast<Word*>(to) + i, reinterpret_cast<const Word*>(&from)[i]);
    }
}

template <int N, class T> Stored<T, N> fetch(const T* from) { return *reinterpret_cast<const Stored<T, N>*>(from); }

template <int N, class T> Floats<N> load(const T* from) {
    const Stored<T, N> stored = fetch<N>(from);
    Floats<N> values;
    UNROLL for (int i = 0; i < N; i++) values[i] = stored[i];
    return values;
}

// Rounds N values to T, and stores them to global memory.
template <int N, class T> void store(T* to, const Floats<N>& values) {
    assign(reinterpret_cast<Stored<T, N>*>(to), Stored<T, N>::from(values));
}

// ---- Threads

int lane() { return threadIdx.x % WARP; }
int warp() { return threadIdx.x / WARP; }
int uniform_warp() { return uniform(warp()); }
i64 thread_index() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

// The atomic counter from which a persistent kernel takes its work tiles. It lies in `counters` of `launch.rs`.
struct TileCounter {
    u32 next, finished;

    u32 take() { return atomicAdd(&next, 1); }
    // Each of the `takers` calls this after its last `take`. The last one leaves the counter zero.
    void finish(u32 takers) {
        if (atomicInc(&finished, takers - 1) == takers - 1) next = 0;
    }
};

struct Cell {
    i64 row, col;
};

// This thread's row and column, when threads take `vector` columns each, row after row. The row may lie past the end.
Cell own_cell(i64 cols, int vector) {
    const unsigned long long index = thread_index();
    const unsigned long long per_row = cols / vector;
    return {i64(index / per_row), i64(index % per_row * vector)};
}

struct Add {
    float operator()(float a, float b) const { return a + b; }
};
struct Max {
    float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Reduces over each group of SPAN consecutive threads, and gives all of them the result. The whole warp must call it,
// and the whole block if SPAN is more than a warp.
template <int SPAN, class Combine> float reduce(float value, Combine combine) {
    UNROLL for (int mask = 1; mask < lesser(SPAN, WARP); mask *= 2) value = combine(value, shuffle_xor(value, mask));
    if constexpr (SPAN > WARP) {
        constexpr int WARPS = SPAN / WARP;
        __shared__ float of_warp[32];
        __syncthreads();  // The last call's readers are done.
        if (lane() == 0) of_warp[warp()] = value;
        __syncthreads();
        value = reduce<WARPS>(of_warp[warp() / WARPS * WARPS + lane() % WARPS], combine);
    }
    return value;
}

// ---- Activations

// A function's value and derivative at one point. The compiler drops whichever is unused.
struct Curve {
    float value, slope;
};

float exponential(float x) { return ex2_approx(x * LOG2_E); }

Curve sigmoid(float x) {
    const float s = rcp_approx(1 + exponential(-x));
    return {s, s - s * s};
}

Curve silu(float x) {
    const Curve s = sigmoid(x);
    return {x * s.value, s.value + x * s.slope};
}

// (1 + tanh u) / 2 is the sigmoid of 2 u.
Curve gelu_tanh(float x) {
    constexpr float LINEAR = 1.5957691216f;
    constexpr float CUBIC = 0.044715f * LINEAR;
    const Curve s = sigmoid(x * (LINEAR + CUBIC * x * x));
    return {x * s.value, s.value + x * s.slope * (LINEAR + 3 * CUBIC * x * x)};
}

// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, which is within 7.5e-8.
Curve gelu(float x) {
    const float density = 0.3989422804f * exponential(-0.5f * x * x);
    const float t = rcp_approx(1 + 0.2316419f * fmaxf(x, -x));
    const float series =
        0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
    const float tail = density * t * series;
    const float below = x < 0 ? tail : 1 - tail;
    return {x * below, below + x * density};
}

// NaN is passed on.
Curve relu(float x) { return {x <= 0 ? 0 : x, x <= 0 ? 0.0f : 1.0f}; }

Curve relu_squared(float x) {
    const float positive = relu(x).value;
    return {positive * positive, 2 * positive};
}

Curve softplus(float x) { return {x > 20 ? x : log1pf(exponential(x)), sigmoid(x).value}; }

// The activation with this `Activation::gpu_code`. Code zero is the constant 1.
template <int CODE> Curve activation(float x) {
    if constexpr (CODE == 1) return silu(x);
    else if constexpr (CODE == 2) return sigmoid(x);
    else if constexpr (CODE == 3) return gelu_tanh(x);
    else if constexpr (CODE == 4) return gelu(x);
    else if constexpr (CODE == 5) return relu(x);
    else if constexpr (CODE == 6) return relu_squared(x);
    else return {1, 0};
}

// The gradients of z and of `factor`, where y = activation(z) × factor × weight.
struct ActivationGrads {
    float dz, dfactor;
};

template <int CODE> ActivationGrads activation_grads(float z, float factor, float weight, float dy) {
    const Curve curve = activation<CODE>(z);
    return {dy * curve.slope * factor * weight, dy * curve.value * weight};
}
