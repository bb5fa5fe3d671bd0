// What the two sequential passes share. Each runs over one segment of one sequence, for one value head.
// Contract: `prepared` and `decayed` come from `delta_prepare`; outputs are overwritten and alias no input.
// Tiling:   a block takes SLICE of the state's COLUMNS, and a warp 16 of them. It holds its part of the state
//           transposed, in f32 registers, so each MMA's result is the next one's A operand and warps exchange
//           nothing.
// Why:      bandwidth-bound. With several STAGES, later chunks load while this one is computed.
//
// With SUMMARY, a pass has no output but its last state, which is then the segment's *summary*: the affine map that the
// segment applies to the state (S ← M S + B) or to its gradient (dS ← Mᵀ dS + Z). A forward without QUERIES
// reads neither q nor P, and writes no O. With KEEPS_STATES, a pass stores each chunk's state.
#pragma once
#include "delta_scan_mma.cuh"

constexpr int SLICES = COLUMNS / SLICE;

struct Segments {
    int per_sequence, chunks;
};

// GDN's B operands are q and k themselves.
struct PlainKeys {
    TokenRows<KEY_DIM> rows[1 + QUERIES];
    const auto& q_in() const { return rows[QUERIES]; }
    const auto& k_in() const { return rows[0]; }
    const auto& k_out() const { return rows[0]; }

    void fetch(const Chunk& chunk, RowSource q, RowSource k, int head, const Decayed*, LoadBarrier& barrier) {
        UNROLL for (int n = 0; n <= QUERIES; n++) rows[n].fetch(chunk, n ? q : k, head, barrier);
    }
};

// KDA's B operands: `Decayed`, or its first two parts.
struct DecayedKeys {
    Record<KeyTiles[2 + QUERIES]> parts;
    const auto& k_in() const { return parts[0]; }
    const auto& k_out() const { return parts[1]; }
    const auto& q_in() const { return parts[1 + QUERIES]; }

    void fetch(const Chunk&, RowSource, RowSource, int, const Decayed* record, LoadBarrier& barrier) {
        fetch_record(parts, record, barrier);
    }
};

struct Stage {
    Either<PER_CHANNEL, DecayedKeys, PlainKeys> keys;
    TokenRows<SLICE> values;  // V, or dO.
    Either<QUERIES, Mixing, Writing> mixing;
};

struct Shared {
    Stage stages[STAGES];
    LoadBarrier load_barriers[STAGES];
};

// The strip of the state's columns that this warp works on. Its `segment` counts those of all sequences.
struct Strip {
    int segment, head, slice;

    explicit Strip(const Sizes& sizes)
        : segment(blockIdx.x / SLICES / sizes.value_heads),
          head(blockIdx.x / SLICES % sizes.value_heads),
          slice(blockIdx.x % SLICES) {}
    // The strip's tile of the state's columns, and whether those are value columns, not those of a summary's M.
    int tile() const { return slice * (SLICE / TILE) + warp(); }
    bool has_values() const { return COLUMNS == VALUE_DIM || slice < VALUE_DIM / SLICE; }

    // The strip's head in `states`, from tile `first` on. Each state or summary there has `tiles` tiles of columns.
    template <class T> Matrix<T> in(T* states, const Sizes& sizes, int tiles, int first) const {
        return transposed_state(states, i64(segment) * sizes.value_heads + head, tiles, first);
    }

    // Writes the transposed tile of one block of tokens to O or dV.
    void store(Matrix<bf16> tensor, const Chunk& chunk, int block, const Tile& values) const {
        store_rows(chunk.of(tensor, head * VALUE_DIM + tile() * TILE, block * TILE), transposed(values),
                   chunk.valid - block * TILE);
    }
};

// A strip's part of Sᵀ or dSᵀ.
struct Running {
    Accumulator tiles[KEY_TILES];

    // Loads the strip from `states`, or if that is null, from [0 | I].
    Running(const Sizes& sizes, const Strip& strip, const float* states) {
        UNROLL for (int c = 0; c < KEY_TILES; c++) {
            tiles[c] = !SUMMARY && states
                           ? load_rows(strip.in(states, sizes, VALUE_TILES, strip.tile()).from(0, c * TILE), TILE)
                           : identity_tile(!strip.has_values() && strip.tile() == VALUE_TILES + c);
        }
    }

    void carry_over(const Scales& scales) {
        UNROLL for (int c = 0; c < KEY_TILES; c++) {
            for_each([&](int e, int, int col) { tiles[c][e] *= scales.carry[PER_CHANNEL ? c * TILE + col : 0]; });
        }
    }

    void store(const Sizes& sizes, const Strip& strip, float* states) const {
        const Matrix<float> own = strip.in(states, sizes, SUMMARY ? SUMMARY_TILES : VALUE_TILES, strip.tile());
        UNROLL for (int c = 0; c < KEY_TILES; c++) store_rows(own.from(0, c * TILE), tiles[c], TILE);
    }
};

// Calls `compute(stage, chunk)` for each chunk of the strip's segment, once its inputs are in shared memory.
template <bool REVERSE, class Compute>
void for_each_chunk(const Sizes& sizes, const Segments& segments, const Strip& strip, RowSource q, RowSource k,
                    RowSource values, const Prepared* prepared, const Decayed* decayed, Compute compute) {
    Shared& s = block_memory<Shared>();
    const int key_head = strip.head / (sizes.value_heads / sizes.key_heads);
    const int sequence = strip.segment / segments.per_sequence;
    const int own = uniform_warp();
    const int first = strip.segment % segments.per_sequence * segments.chunks;
    const int count = lesser(segments.chunks, sizes.chunks - first);
    const auto chunk_at = [&](int step) { return Chunk(sizes, sequence, first + (REVERSE ? count - 1 - step : step)); };
    const auto fetch = [&](u32 step) {
        if (step >= count || !starts_copies(own)) return;
        const Chunk chunk = chunk_at(step);
        Stage& stage = s.stages[step % STAGES];
        LoadBarrier& barrier = s.load_barriers[step % STAGES];
        barrier.arrive_expect_tx(sizeof(stage.keys) + sizeof(stage.mixing) +
                                 (strip.has_values() ? sizeof(stage.values) : 0));
        stage.keys.fetch(chunk, q, k, key_head, decayed + (PER_CHANNEL ? chunk.record(sizes, strip.head) : 0), barrier);
        if (strip.has_values()) {
            stage.values.fetch(chunk, values, strip.head * (VALUE_DIM / SLICE) + strip.slice, barrier);
        }
        fetch_record(stage.mixing, prepared + chunk.record(sizes, strip.head), barrier);
    };

    init_load_barriers(s.load_barriers, STAGES);
    UNROLL for (int step = 0; step < STAGES - 1; step++) fetch(step);
    UNROLL_BY(1) for (u32 step = 0; step < count; step++) {
        if (STAGES == 1) {
            __syncthreads();
            fetch(step);
        }
        if (!HOPPER) cp_async_wait_all();
        __syncthreads();
        if (STAGES > 1) fetch(step + STAGES - 1);
        s.load_barriers[step % STAGES].wait(step / STAGES);
        compute(s.stages[step % STAGES], chunk_at(step));
    }
}
