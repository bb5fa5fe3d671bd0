// Runs an elementwise epilogue on warps of its own. A consumer warp rounds its accumulators to bf16, as a stored
// result would be, leaves them in shared memory and starts its next tile. So the epilogue's loads, arithmetic and
// stores all overlap the main loop.
//
// An `Epilogue` works on vectors of eight neighbours in a row. Each thread has its own copy, with:
//   BOUND_BY_LOADS                      whether its own loads make it slower than the main loop
//   start()                             before the first tile
//   begin(tile, first_row, col)         before the warp's 16 rows of a tile. The thread has the columns from `col` on.
//   prefetch(row, col), load(row, col)  for its other inputs: into L2 early, and into registers shortly before use
//   apply(acc, inputs, row, col, inside)  with a vector of each of B's parts. The whole warp calls it.
//   end(tile, first_row), finish()      after those rows, and after the last tile
// One that TAKES_HALVES reads the staged rows in its own way instead, in `take_half`.
#pragma once
#include "hopper_gemm.cuh"

constexpr int VECTOR = 8;
using Vector = Stored<bf16, VECTOR>;

// Loads and stores with the evict-first hint, so that data used once does not push the GEMM's operands out of L2.
Vector load_streaming(const bf16* from) {
    Vector vector;
    ld_global_cs(vector.pairs, from);
    return vector;
}
void store_streaming(bf16* to, const Vector& vector, bool inside) { st_global_cs(to, vector.pairs, inside); }

// An element's address, where rows are under 4 GiB apart. Only `row` changes within a tile, so an access takes one
// instruction. `part_offset` is added last, so that a row's two parts share the registers of one base address.
template <class T> T* address_of(Matrix<T> matrix, int row, int col, int part_offset = 0) {
    return mad_wide(row, matrix.stride * sizeof(T), matrix.data + col) + part_offset;
}

// The hooks that an epilogue may leave out.
struct EpilogueDefaults {
    static constexpr bool BOUND_BY_LOADS = false;
    static constexpr bool TAKES_HALVES = false;
    struct NoInputs {};

    void start() {}
    void begin(const WorkTile&, int, int) {}
    void prefetch(int, int) const {}
    NoInputs load(int, int) const { return {}; }
    void end(const WorkTile&, int) {}
    void finish() {}
};

// A consumer warp hands its 16 rows to its epilogue warp in two halves.
constexpr int HALF_ROWS = TILE / 2;
// An epilogue warp takes PASSES passes over those 8 rows. In each pass, a lane has one vector of each of B's parts.
constexpr int ROW_LANES = TILE_N / VECTOR;
constexpr int PASS_ROWS = WARP / ROW_LANES;
constexpr int PASSES = HALF_ROWS / PASS_ROWS;

// Half of a consumer warp's results. A vector of padding spares `stmatrix` bank conflicts. A swizzle would too, but
// would take a register for each row's address.
using StagedRows = Vector[HALF_ROWS][BLOCK_N / VECTOR + 1];

template <class Epilogue> struct Staged {
    static constexpr int WARPGROUPS = 2;
    static constexpr bool ORDERS_SPLITS = false;
    static constexpr int PRODUCER_REGISTERS = 32;
    static constexpr int CONSUMER_REGISTERS = 160;
    static constexpr int REGISTERS = 64;
    // A fourth stage makes the main loop 8 % faster, but leaves room for only one half. The epilogue warp then moves
    // each half to its registers at once. One that is bound by its loads gains more from those registers.
    static constexpr int SLOTS = Epilogue::BOUND_BY_LOADS ? 2 : 1;
    static constexpr int BUFFER_BYTES = MMA_WARPS * SLOTS * sizeof(StagedRows);
    static_assert(SLOTS == 2 || stages_beside(BUFFER_BYTES) >= 4, "the fourth stage has no bytes to spare");
    static constexpr int AHEAD = 2;  // The passes from `load` to `apply`.

    struct Shared {
        StagedRows rows[MMA_WARPS][SLOTS];
        Pipeline<SLOTS, true> pipelines[MMA_WARPS];

        void init() { UNROLL for (int warp = 0; warp < MMA_WARPS; warp++) pipelines[warp].init(1, WARP); }
    };

    const Problem& problem;
    Epilogue epilogue;

    void take(Shared& shared, const Accumulator (&acc)[N_TILES], const WorkTile&, u32 count, int warp) const {
        UNROLL for (int half = 0; half < 2; half++) {
            u32 matrices[N_TILES / 2][4];
            UNROLL for (int i = 0; i < 2 * N_TILES; i++) {
                const int e = i % 2 * 4 + half * 2;
                matrices[i / 4][i % 4] = pack_bf16(acc[i / 2][e], acc[i / 2][e + 1]);
            }
            StagedRows& rows = shared.rows[warp][half % SLOTS];
            shared.pipelines[warp].producer_acquire(2 * count + half);
            UNROLL for (int i = 0; i < N_TILES / 2; i++) stmatrix(&rows[lane() % 8][4 * i + lane() / 8], matrices[i]);
            shared.pipelines[warp].producer_commit(2 * count + half);
        }
    }

    void run(Shared& shared, TileScheduler& scheduler, int warp) const {
        setmaxnreg_dec<REGISTERS>();
        Epilogue own = epilogue;
        own.start();
        for (u32 count = 0;; count++) {
            const WorkTile tile = scheduler.next_in_warp(count);
            if (tile.steps == 0) return own.finish();
            if constexpr (Epilogue::TAKES_HALVES) run_halves(own, shared, tile, count, warp);
            else run_rows(own, shared, tile, count, warp);
        }
    }

    void run_halves(const Epilogue& own, Shared& shared, const WorkTile& tile, u32 count, int warp) const {
        UNROLL_BY(1) for (int half = 0; half < 2; half++) {
            const auto wait = [&]() -> StagedRows& {
                shared.pipelines[warp].consumer_wait(2 * count + half);
                return shared.rows[warp][half % SLOTS];
            };
            const auto release = [&] { shared.pipelines[warp].consumer_release(2 * count + half); };
            own.take_half(tile, tile.m + warp * TILE + half * HALF_ROWS, wait, release);
        }
    }

    // Runs the epilogue on one consumer warp's rows. Indices outside the result are clamped, so loads need no branch.
    void run_rows(Epilogue& own, Shared& shared, const WorkTile& tile, u32 count, int warp) const {
        const int own_row = PASS_ROWS > 1 ? lane() / ROW_LANES : 0;
        const int first_row = tile.m + warp * TILE + own_row;
        const int col = tile.n + lane() % ROW_LANES * VECTOR;
        const int inside_col = lesser(col, problem.n - VECTOR);
        const auto inside_row = [&](int pass) { return lesser(first_row + pass * PASS_ROWS, tile.m_end - 1); };

        own.begin(tile, tile.m + warp * TILE, inside_col);
        decltype(own.load(0, 0)) inputs[AHEAD];
        UNROLL for (int pass = 0; pass < AHEAD; pass++) inputs[pass] = own.load(inside_row(pass), inside_col);
        UNROLL_BY(1) for (int pass = AHEAD; pass < 2 * PASSES; pass++) own.prefetch(inside_row(pass), inside_col);
        UNROLL_BY(1) for (int half = 0; half < 2; half++) {
            Vector acc[PASSES][B_PARTS];
            const auto read = [&](int i) {
                UNROLL for (int part = 0; part < B_PARTS; part++) {
                    const int vector = part * ROW_LANES + lane() % ROW_LANES;
                    acc[i][part] = shared.rows[warp][half % SLOTS][i * PASS_ROWS + own_row][vector];
                }
                if (i + 1 == PASSES) shared.pipelines[warp].consumer_release(2 * count + half);
            };
            shared.pipelines[warp].consumer_wait(2 * count + half);
            UNROLL for (int i = 0; SLOTS == 1 && i < PASSES; i++) read(i);
            UNROLL for (int i = 0; i < PASSES; i++) {
                const int pass = half * PASSES + i;
                const int row = first_row + pass * PASS_ROWS;
                if (SLOTS == 2) read(i);
                own.apply(acc[i], inputs[i % AHEAD], row, col, row < tile.m_end && col < problem.n);
                if (pass + AHEAD < 2 * PASSES) inputs[i % AHEAD] = own.load(inside_row(pass + AHEAD), inside_col);
            }
        }
        own.end(tile, tile.m + warp * TILE);
    }
};
