// y = silu(depthwise causal convolution of x + bias), within documents. If GATED, x is `a | b`, and
// y = gate * (convolution of a * b + bias).
// Contract: nothing aliases; positions count up from 0 in each document; w is [channels, WIDTH];
//           `history` has WIDTH - 1 rows for each sequence, or is null if every sequence starts a document.
// Tiling:   a thread walks a run of tokens of VECTOR channels with a sliding window, loading BATCH tokens at a time.
// Why:      bandwidth-bound, so the backward redoes the convolution rather than read a saved copy.
#include "output.cuh"

// The backward holds more for each token. With a shorter batch, two of its blocks fit an SM.
constexpr int BATCH = 8;
constexpr int BACKWARD_BATCH = 4;
using Vector = Floats<VECTOR>;

struct Sizes {
    int sequences, length, runs_per_sequence, run, cols;
};

// This thread's tokens, which lie in one sequence, and its channels. A thread past the last run gets the first again,
// and must write nothing.
struct Run {
    i64 index, col, sequence, sequence_start, first, end;
    bool exists;

    explicit Run(const Sizes& sizes) {
        const Cell cell = own_cell(sizes.cols, VECTOR);
        exists = cell.row < i64(sizes.sequences) * sizes.runs_per_sequence;
        index = exists ? cell.row : 0;
        col = cell.col;
        sequence = index / sizes.runs_per_sequence;
        sequence_start = sequence * sizes.length;
        first = sequence_start + index % sizes.runs_per_sequence * sizes.run;
        end = lesser(first + sizes.run, sequence_start + sizes.length);
    }

    // The row of the history that holds a token before the sequence.
    i64 history_row(i64 token) const { return (sequence + 1) * (WIDTH - 1) + token - sequence_start; }

    // A token's channels, in `history` if it lies before the sequence.
    const bf16* in(Matrix<const bf16> tokens, Matrix<const bf16> history, i64 token) const {
        return (token >= sequence_start ? tokens[token] : history[history_row(token)]) + col;
    }
};

// What the filter reads of one token: x, or if GATED the product of its halves, which are `cols` apart.
struct Input {
    Stored<bf16, VECTOR> a, b;

    static Input at(const bf16* x, int cols) {
        return {fetch<VECTOR>(x), GATED ? fetch<VECTOR>(x + cols) : Stored<bf16, VECTOR>{}};
    }

    float operator[](int i) const { return GATED ? a[i] * b[i] : a[i]; }

    // Calls `put` with each half's offset and gradient, given the gradient of what the filter reads.
    template <class Put> void put_gradient(int cols, const Vector& gradient, Put put) const {
        if (!GATED) return put(0, gradient);
        Vector da, db;
        UNROLL for (int i = 0; i < VECTOR; i++) da[i] = gradient[i] * b[i], db[i] = gradient[i] * a[i];
        put(0, da);
        put(cols, db);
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
    if (!run.exists) return;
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
                                                         const int* positions, Matrix<const bf16> dy,
                                                         Matrix<bf16> dhistory, Matrix<float> partial,
                                                         OUTPUT_PARAMETERS(dx), OUTPUT_PARAMETERS(dgate)) {
    Output<0> dx = {OUTPUT_ARGUMENTS(dx)};
    Output<1> dgate = {OUTPUT_ARGUMENTS(dgate)};
    const Run run(sizes);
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
    for (int base = 0; run.exists && base < tokens + WIDTH - 1; base += BACKWARD_BATCH) {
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
            if (GATED && is_own) dgate.put(first + base + n, col, dgates);
        };
        const auto store_oldest = [&](int n, bool may_be_history) {
            const i64 token = first + base + n - (WIDTH - 1);
            window.inputs[WIDTH - 1].put_gradient(sizes.cols, dxs[WIDTH - 1], [&](int offset, const Vector& values) {
                if (may_be_history && token < run.sequence_start) {
                    store(dhistory[run.history_row(token)] + col + offset, values);
                } else {
                    dx.put(token, col + offset, values);
                }
            });
        };
        // Most batches lie inside the run and inside a document, where the compiler can drop every condition.
        if (is_interior) {
            UNROLL for (int n = 0; n < BACKWARD_BATCH; n++) {
                step(n, WIDTH, true);
                store_oldest(n, false);
            }
            continue;
        }
        UNROLL for (int n = 0; n < BACKWARD_BATCH; n++) {
            const int t = base + n;
            if (t >= tokens + WIDTH - 1) break;
            step(n, position[n], t < tokens);
            if (t >= first_complete) store_oldest(n, true);
        }
    }
    dx.finish<DEFAULT_THREADS>();
    dgate.finish<DEFAULT_THREADS>();
    if (!run.exists) return;
    if (WEIGHTED) store(partial[run.index] + col * WIDTH, dw);
    if (BIASED) store(partial[run.index] + WEIGHTED * sizes.cols * WIDTH + col, dbias);
}
