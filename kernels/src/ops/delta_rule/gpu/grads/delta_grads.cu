// The part of the backward that is independent for each chunk: dq, dk, dg and dβ of one chunk of one key head.
// Contract: dV and `dstates` come from `delta_scan_backward`; outputs are overwritten and alias no input. Mamba2
//           gives V in place of dV and `writes`, and gets a row of `dskip` for each slice of each chunk.
// Tiling:   GROUPS x 4 warps. A warp owns one block of tokens and a group's share of the key channels. All results are
//           linear in the value columns, so the block makes one pass per SLICE columns of each of its value heads.
// Why:      dq and dk stay in registers across the passes, so shared key heads add up in a fixed order. Blocks are
//           persistent: each takes one work tile after another, and loads each half of a pass's inputs while it works
//           on the other. With two VALUE_SLOTS it loads the whole next pass during this one. A block's first
//           two work tiles are fixed, and the others come from a counter. So where a collective holds some SMs, the
//           blocks that start late find little left to do.
#if PER_CHANNEL
#include "delta_channel_grads.cuh"
#elif DELTA
#include "delta_gdn_grads.cuh"
#else
#include "delta_mamba2_grads.cuh"
#endif

KERNEL(THREADS, RESIDENT)
delta_grads(Sizes sizes, ROWS_PARAMETER q, ROWS_PARAMETER k, Matrix<const float> g, ROWS_PARAMETER d_o,
            ROWS_PARAMETER dv, const Prepared* prepared, const Writes* writes, const State* states,
            const State* dstates, Matrix<bf16> dq_out, Matrix<bf16> dk_out, Matrix<float> dg, Matrix<float> dbeta,
            Matrix<float> dskip, float scale, int work_tiles, TileCounter* counter) {
    constexpr int STEPS = SHARING * SLICES;
    Shared& s = block_memory<Shared>();
    LoadBarrier& values_barrier = s.load_barriers[0];
    LoadBarrier& keys_barrier = s.load_barriers[1];

    const auto fetch_keys = [&](const Pass& pass, Keys& keys, int warp) {
        keys.gates.fetch_channels(pass.chunk, g, pass.head);
        if (!starts_copies(warp)) return;
        const Prepared& record = prepared[pass.chunk.record(sizes, pass.head)];
        // After a work tile's first passes, every slot holds its q and k.
        const bool is_new = pass.step < KEY_SLOTS;
        keys_barrier.arrive_expect_tx(is_new * 2 * sizeof(keys.q) + sizeof(Scales) + sizeof(SavedGates));
        if (is_new) {
            keys.q.fetch(pass.chunk, q, pass.key_head, keys_barrier);
            keys.k.fetch(pass.chunk, k, pass.key_head, keys_barrier);
        }
        fetch_record(keys.scales, &record.scales, keys_barrier);
        fetch_record(keys.gates.saved(), &record.gates, keys_barrier);
    };
    // The values, and if they have a slot of their own the keys, of the block's pass number `count`.
    const auto fetch_ahead = [&](const Pass& pass, u32 count, int warp) {
        if (starts_copies(warp)) {
            const i64 record = pass.chunk.record(sizes, pass.head);
            const int part = pass.head * SLICES + pass.slice;
            const int tile = pass.slice * SLICE_TILES;
            values_barrier.arrive_expect_tx(sizeof(Values));
            Values& values = s.values[count % VALUE_SLOTS];
            values.d_o.fetch(pass.chunk, d_o, part, values_barrier);
#if DELTA
            values.dv.fetch(pass.chunk, dv, part, values_barrier);
            fetch_record(values.u, writes[record].tiles[tile], values_barrier);
#else
            values.u.fetch(pass.chunk, dv, part, values_barrier);
#endif
            fetch_record(values.state, states[record].tiles[tile], values_barrier);
            fetch_record(values.dstate, dstates[record].tiles[tile], values_barrier);
        }
        if (KEY_SLOTS == 2) fetch_keys(pass, s.slots[count % KEY_SLOTS], warp);
    };

    const auto take_work_tile = [&] { return 2 * gridDim.x + counter->take(); };

    init_load_barriers(s.load_barriers, 2);
    Pass next(sizes, blockIdx.x, 0);
    Pass pass = next;
    fetch_ahead(next, 0, uniform_warp());
    if (threadIdx.x == 0) s.later_work_tile = take_work_tile();
    u32 count = 0;
    int work_tile = blockIdx.x;
    int following = work_tile + gridDim.x;
    while (work_tile < work_tiles) {
        Accumulator dq[OWN_TILES] = {};
        Accumulator dk[OWN_TILES] = {};
        Carried carried = {};
        UNROLL_BY(1) for (int step = 0; step < STEPS; step++, count++) {
            const Own own = {s.slots[count % KEY_SLOTS], s.values[count % VALUE_SLOTS]};
            const int next_work_tile = step + 1 < STEPS ? work_tile : following;
            pass = next;
            next = Pass(sizes, next_work_tile, (step + 1) % STEPS);
            const bool has_next = next_work_tile < work_tiles;
            cp_async_wait_all();
            // Every thread must have seen a barrier's phase before the next loads begin another.
            if (VALUE_SLOTS == 2) values_barrier.wait(count), keys_barrier.wait(count);
            __syncthreads();
            if (KEY_SLOTS == 1) fetch_keys(pass, own.keys, own.warp);
            if (VALUE_SLOTS == 1) values_barrier.wait(count);
            if (VALUE_SLOTS == 2 && has_next) fetch_ahead(next, count + 1, own.warp);
            const auto wait_for_keys = [&] {
                if (KEY_SLOTS == 1) {
                    cp_async_wait_all();
                    __syncthreads();
                }
                if (VALUE_SLOTS == 1) keys_barrier.wait(count);
            };
            run_pass(s, own, pass, scale, dq, dk, carried, {dg, dbeta, dskip}, wait_for_keys, [&] {
                if (VALUE_SLOTS == 1 && has_next) fetch_ahead(next, count + 1, own.warp);
            });
        }
        work_tile = following;
        following = uniform(s.later_work_tile);
        const Own own = {s.slots[(count - 1) % KEY_SLOTS], s.values[0]};
        const Normed normed_q = {own.keys.q, own.keys.scales.q_norm, dq, 2};
        const Normed normed_k = {own.keys.k, own.keys.scales.k_norm, dk, 3};
        normed_q.measure(s, own);
        normed_k.measure(s, own);
        __syncthreads();
        // The stores hide the atomic's latency.
        const bool takes = threadIdx.x == 0 && following < work_tiles;
        const int taken = takes ? take_work_tile() : 0;
        normed_q.store(s, own, pass, dq_out);
        normed_k.store(s, own, pass, dk_out);
        if (takes) s.later_work_tile = taken;
    }
    if (threadIdx.x == 0) counter->finish(gridDim.x);
}
