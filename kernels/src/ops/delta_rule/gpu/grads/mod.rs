//! The part of the backward that is independent for each chunk.

use super::plan::{CHUNK, REGISTERS, TRIANGLE_BYTES, Tier};
use super::{COMMON, Call, GATES, LOADS};
use crate::device::gpu::{Grid, Limits, Source, TILE, arguments, counters, source};
use crate::ops::add_column_sums;
use crate::ops::delta_rule::{DeltaInputs, Shape};
use crate::{DType, Result, Tensor};

const SOURCE: Source = source!(
    "delta_grads.cu",
    COMMON,
    GATES,
    LOADS,
    source!("delta_passes.cuh"),
    source!("portable_delta_grads.cuh"),
    source!("hopper_delta_grads.cuh"),
    source!("delta_grads.cuh"),
    source!("delta_head_grads.cuh"),
    source!("delta_gdn_grads.cuh"),
    source!("delta_mamba2_grads.cuh"),
    source!("delta_channel_grads.cuh")
);

/// The number of warps that share a group of channels: one for each 16 tokens of a chunk.
const GROUP_WARPS: usize = CHUNK / TILE;

impl Call<'_> {
    /// Launches `delta_grads`. `records` are each chunk's U, S and dS, and `grads.v` is already set.
    pub(super) fn launch_grads(&self, d_o: &Tensor, records: [&Tensor; 3], grads: &DeltaInputs) -> Result<()> {
        let shape = self.shape;
        let inputs = self.inputs;
        let device = d_o.device();
        let tiling = Tiling::new(shape, device.limits());
        let work_tiles = shape.sequences * shape.chunks() * shape.key_heads;
        let Tiling { tier, keys_in_place, groups, batch, slice, key_slots, value_slots, resident } = tiling;
        let blocks = work_tiles.min(resident * device.limits().sms);
        let grid = Grid {
            blocks,
            threads: groups * GROUP_WARPS * device.limits().arch.warp(),
            shared_bytes: tiling.shared_bytes(shape),
        };
        let own = [
            ("HOPPER", (tier == Tier::Hopper).into()),
            ("KEYS_IN_PLACE", keys_in_place.into()),
            ("SHARING", shape.value_heads / shape.key_heads),
            ("GROUPS", groups),
            ("BATCH", batch),
            ("SLICE", slice),
            ("KEY_SLOTS", key_slots),
            ("VALUE_SLOTS", value_slots),
            ("RESIDENT", resident),
        ];
        let [q, k] = [&inputs.q, &inputs.k].map(|keys| tier.rows(shape, keys, shape.key_dim));
        let [d_o, dv] =
            [d_o, if shape.erases() { &grads.v } else { &inputs.v }].map(|values| tier.rows(shape, values, slice));
        let [writes, states, dstates] = records;
        let DeltaInputs { q: dq, k: dk, g: dg, beta: dbeta, .. } = grads;
        let given = arguments![shape, q?, k?, &inputs.g, d_o?, dv?, &self.prepared, writes, states, dstates];
        let passes = if shape.erases() { 0 } else { shape.sequences * shape.chunks() * (shape.value_dim / slice) };
        let dskip_parts = Tensor::empty(device, DType::F32, passes, shape.value_heads)?;
        let results = arguments![dq, dk, dg, dbeta, &dskip_parts];
        let arguments = [&given[..], results, arguments![shape.scale, work_tiles, counters(device)]].concat();
        shape.plan(&SOURCE, grid, &own).launch(device, &arguments)?;
        grads.skip.as_ref().map_or(Ok(()), |dskip| add_column_sums(&dskip_parts, dskip))
    }
}

/// The tiling constants of `delta_passes.cuh`.
#[derive(Clone, Copy)]
struct Tiling {
    tier: Tier,
    /// Whether the portable tier leaves q and k in global memory, because they would not fit beside the rest.
    keys_in_place: bool,
    groups: usize,
    batch: usize,
    slice: usize,
    key_slots: usize,
    value_slots: usize,
    /// The number of blocks that are resident on an SM.
    resident: usize,
}

impl Tiling {
    fn new(shape: &Shape, limits: Limits) -> Self {
        let tier = shape.tier(limits, shape.value_dim);
        let tiles = shape.key_dim / TILE;
        // KDA's work on a tile is long, and wants many warps. GDN's is short, and wants many tiles at once.
        let few = !shape.per_channel && tiles <= 8;
        let groups = if few && tier != Tier::Hopper { tiles.div_ceil(4) } else { tiles.min(if few { 2 } else { 4 }) };
        let batch = if few { tiles.div_ceil(groups) } else { 1 };
        let narrow =
            Self { tier, keys_in_place: false, groups, batch, slice: TILE, key_slots: 1, value_slots: 1, resident: 1 };
        let fitting = |tiling: Self| limits.resident_blocks(tiling.shared_bytes(shape));
        let narrow = Self { keys_in_place: tier == Tier::Portable && fitting(narrow) == 0, ..narrow };
        let slice =
            tier.widest_slice(|slice| shape.value_dim.is_multiple_of(slice) && fitting(Self { slice, ..narrow }) > 0);
        let by_registers =
            REGISTERS / (groups * GROUP_WARPS * if few && (batch > 2 || tier != Tier::Hopper) { 256 } else { 128 });
        let single = Self { slice, resident: fitting(Self { slice, ..narrow }).clamp(1, by_registers), ..narrow };
        let buffered = [2, 1].map(|value_slots| Self { key_slots: 2, value_slots, ..single });
        buffered
            .into_iter()
            .find(|&tiling| tier == Tier::Hopper && fitting(tiling) >= single.resident)
            .unwrap_or(single)
    }

    fn shared_bytes(&self, shape: &Shape) -> usize {
        let Self { tier, slice, .. } = *self;
        let key_dim = shape.key_dim;
        let key_rows = if self.keys_in_place { Tier::InPlace } else { tier }.rows_bytes(key_dim);
        let keys = tier.aligned(2 * key_rows + shape.scales_bytes() + shape.gates_bytes());
        let writes = if shape.erases() { tier.record_bytes(slice, CHUNK) } else { 0 };
        let records = writes + 2 * tier.record_bytes(slice, key_dim);
        let values = tier.aligned(2 * tier.rows_bytes(slice) + records);
        let sums = (2 + 4 * self.groups) * CHUNK + key_dim + if shape.per_channel { 8 * key_dim } else { 10 * CHUNK };
        tier.aligned(self.key_slots * keys + self.value_slots * values + 2 * TRIANGLE_BYTES + 2 * 8 + 4 * (1 + sums))
    }
}
