// y = silu(depthwise causal convolution of x + bias), within documents. If GATED, x is `a | b`, and
// y = gate * (convolution of a * b + bias).
// Contract: nothing aliases; positions count up from 0 in each document; w is [channels, WIDTH];
//           `history` has WIDTH - 1 rows for each sequence, or is null if every sequence starts a document.
// Tiling:   a thread walks a run of tokens of VECTOR channels with a sliding window, loading BATCH tokens at a time.
// Why:      bandwidth-bound, so the backward redoes the convolution rather than read a saved copy.
#include "common.cuh"

// The backward holds more for each token. With a shorter batch, two of its blocks fit an SM.
constexpr int BATCH = 8;
constexpr int BACKWARD_BATCH = 4;
using Vector = Floats<VECTOR>;

struct Sizes {
    int sequences, length, runs_per_sequence, run, cols;
};

// This thread's tokens, which lie in one sequence, and its channels.
struct Run {
    i64 index, col, sequence, sequence_start, first, end;

    explicit Run(const Sizes& sizes) {
        const Cell cell = own_cell(sizes.cols, VECTOR);
        index = cell.row;
        col = cell.col;
        sequence = index / sizes.runs_per_sequence;
        sequence_start = sequence * sizes.length;
        first = sequence_start + index % sizes.runs_per_sequence * sizes.run;
        end = lesser(first + sizes.run, sequence_start + sizes.length);
    }

    // A token's channels, in `history` if it lies before the sequence.
    template <class T> T* in(Matrix<T> tokens, Matrix<T> history, i64 token) const {
        return (token >= sequence_start ? tokens[token]
                                        : history[(sequence + 1) * (WIDTH - 1) + token - sequence_start]) +
               col;
    }
};

// What the filter reads of one token: x, or if GATED the product of its halves, which are `cols` apart.
struct Input {
    Stored<bf16, VECTOR> a, b;

    static Input at(const bf16* x, int cols) {
        return {fetch<VECTOR>(x), GATED ? fetch<VECTOR>(x + cols) : Stored<bf16, VECTOR>{}};
    }

    float operator[](int i) const { return GATED ? a[i] * b[i] : a[i]; }

    // Stores the gradient of x, given that of what the filter reads.
    void store_gradient(bf16* dx, int cols, const Vector& gradient) const {
        if (!GATED) return store(dx, gradient);
        Vector da, db;
        UNROLL for (int i = 0; i < VECTOR; i++) da[i] = gradient[i] * b[i], db[i] = gradient[i] * a[i];
        store(dx, da);
        store(dx + cols, db);
    }
};

// The inputs that reach one token: x[lag] lies `lag` tokens back, and meets w[lag].
struct Window {
    Vector w[WIDTH], x[WIDTH], bias;
    Input inputs[WIDTH];  // As they are stored, for the gated backward.

    // Ready to `advance` to the run's first token.
    Window(const Run& run, Matrix<const bf16> input, Matrix<const bf16> history, const float* weight,
           const float* biases, int position, int cols) {
        const i64 col = run.col;
        UNROLL for (int i = 0; i < VECTOR; i++) bias[i] = BIASED ? biases[col + i] : 0;
        UNROLL for (int lag = 0; lag < WIDTH; lag++) {
            UNROLL for (int i = 0; i < VECTOR; i++) {
                w[lag][i] = WEIGHTED ? weight[(col + i) * WIDTH + WIDTH - 1 - lag] : 1;
            }
            const bool is_read = lag + 1 < WIDTH && lag < position;
            inputs[lag] = is_read ? Input::at(run.in(input, history, run.first - 1 - lag), cols) : Input{};
            UNROLL for (int i = 0; i < VECTOR; i++) x[lag][i] = inputs[lag][i];
        }
    }

    // Takes in the next token, and returns its convolution.
    Vector advance(const Input& next, int position) {
        Vector sum = bias;
        UNROLL for (int lag = WIDTH - 1; lag >= 0; lag--) {
            if (GATED) inputs[lag] = lag == 0 ? next : inputs[lag > 0 ? lag - 1 : 0];
            UNROLL for (int i = 0; i < VECTOR; i++) {
                x[lag][i] = lag == 0 ? next[i] : position == 0 ? 0 : x[lag > 0 ? lag - 1 : 0][i];
                sum[i] += w[lag][i] * x[lag][i];
            }
        }
        return sum;
    }
};

KERNEL(DEFAULT_THREADS, FORWARD_RESIDENT) conv(Sizes sizes, Matrix<const bf16> x, Matrix<const bf16> history,
                                               Matrix<const bf16> gate, const float* w, const float* bias,
                                               const int* positions, Matrix<bf16> y) {
    const Run run(sizes);
    if (run.sequence >= sizes.sequences) return;
    const i64 first = run.first;
    const i64 end = run.end;
    const i64 col = run.col;
    Window window(run, x, history, w, bias, positions[first], sizes.cols);
    for (i64 base = first; base < end; base += BATCH) {
        Input xs[BATCH];
        Stored<bf16, VECTOR> gates[BATCH] = {};
        int position[BATCH];
        UNROLL for (int n = 0; n < BATCH; n++) {
            const i64 t = lesser(base + n, end - 1);
            xs[n] = Input::at(x[t] + col, sizes.cols);
            if (GATED) gates[n] = fetch<VECTOR>(gate[t] + col);
            position[n] = positions[t];
        }
        UNROLL for (int n = 0; n < BATCH; n++) {
            Vector out = window.advance(xs[n], position[n]);
            UNROLL for (int i = 0; i < VECTOR; i++) out[i] = GATED ? gates[n][i] * out[i] : silu(out[i]).value;
            if (base + n < end) store(y[base + n] + col, out);
        }
    }
}

// A token's dx is complete WIDTH - 1 tokens later, so each thread reads that far past its run.
// `partial` has a row for each run: w's gradient, and then the bias's.
KERNEL(DEFAULT_THREADS, BACKWARD_RESIDENT) conv_backward(Sizes sizes, Matrix<const bf16> x, Matrix<const bf16> history,
                                                         Matrix<const bf16> gate, const float* w, const float* bias,
                                                         const int* positions, Matrix<const bf16> dy, Matrix<bf16> dx,
                                                         Matrix<bf16> dhistory, Matrix<bf16> dgate,
                                                         Matrix<float> partial) {
    const Run run(sizes);
    if (run.sequence >= sizes.sequences) return;
    const i64 first = run.first;
    const i64 end = run.end;
    const i64 col = run.col;
    const i64 read_end = lesser(end + WIDTH - 1, run.sequence_start + sizes.length);
    const i64 first_stored = dhistory.data && first == run.sequence_start ? first - (WIDTH - 1) : first;
    Window window(run, x, history, w, bias, positions[first], sizes.cols);
    Vector dxs[WIDTH] = {};
    Vector dbias = {};
    Floats<VECTOR * WIDTH> dw = {};
    // Tokens are counted from the run's first.
    const int tokens = end - first;
    const int readable = read_end - first;
    const int first_complete = first_stored - first + WIDTH - 1;
    const Matrix<const bf16> own_x = x.from(first, col);
    const Matrix<const bf16> own_dy = dy.from(first, col);
    const Matrix<bf16> own_dx = dx.from(first, col);
    for (int base = 0; base < tokens + WIDTH - 1; base += BACKWARD_BATCH) {
        Input xs[BACKWARD_BATCH];
        Stored<bf16, VECTOR> dys[BACKWARD_BATCH], gates[BACKWARD_BATCH] = {};
        int position[BACKWARD_BATCH];
        bool is_interior = base >= WIDTH - 1 && base + BACKWARD_BATCH <= tokens;
        UNROLL for (int n = 0; n < BACKWARD_BATCH; n++) {
            const int t = lesser(base + n, readable - 1);
            xs[n] = Input::at(own_x.row(t), sizes.cols);
            if (GATED) gates[n] = fetch<VECTOR>(gate[first + t] + col);
            dys[n] = fetch<VECTOR>(own_dy.row(t));
            position[n] = base + n < readable ? positions[first + t] : -1;
            is_interior &= position[n] >= WIDTH;
        }
        const auto step = [&](int n, int position, bool is_own) {
            const Vector sum = window.advance(xs[n], position);
            Vector dgates;
            UNROLL for (int i = 0; i < VECTOR; i++) {
                const float d = dys[n][i] * (GATED ? gates[n][i] : silu(sum[i]).slope);
                dgates[i] = dys[n][i] * sum[i];
                if (is_own) dbias[i] += d;
                UNROLL for (int lag = WIDTH - 1; lag >= 0; lag--) {
                    dxs[lag][i] = lag > 0 ? dxs[lag > 0 ? lag - 1 : 0][i] : 0;
                    if (lag <= position) dxs[lag][i] += window.w[lag][i] * d;
                    if (is_own) dw[i * WIDTH + WIDTH - 1 - lag] += window.x[lag][i] * d;
                }
            }
            if (GATED && is_own) store(dgate[first + base + n] + col, dgates);
        };
        const auto store_oldest = [&](bf16* to) {
            window.inputs[WIDTH - 1].store_gradient(to, sizes.cols, dxs[WIDTH - 1]);
        };
        // Most batches lie inside the run and inside a document, where the compiler can drop every condition.
        if (is_interior) {
            UNROLL for (int n = 0; n < BACKWARD_BATCH; n++) {
                step(n, WIDTH, true);
                store_oldest(own_dx.row(base + n - (WIDTH - 1)));
            }
            continue;
        }
        UNROLL for (int n = 0; n < BACKWARD_BATCH; n++) {
            const int t = base + n;
            if (t >= tokens + WIDTH - 1) break;
            step(n, position[n], t < tokens);
            if (t >= first_complete) store_oldest(run.in(dx, dhistory, first + t - (WIDTH - 1)));
        }
    }
    if (WEIGHTED) store(partial[run.index] + col * WIDTH, dw);
    if (BIASED) store(partial[run.index] + WEIGHTED * sizes.cols * WIDTH + col, dbias);
}
