//! The two sequential passes over a sequence's chunks: the forward carries the state, and the backward its gradient.
//! Either can instead compute a segment's *summary*, the affine map that the segment applies to what the pass carries.

use super::plan::{CHUNK, Pass, Plan, REGISTERS, TRIANGLE_BYTES, Tier};
use super::{COMMON, Call, LOADS};
use crate::device::gpu::{Argument, Grid, Limits, Source, TILE, arguments, source};
use crate::ops::delta_rule::{Recurrence, Shape};
use crate::{Result, Tensor};

const MMA: Source = source!("delta_scan_mma.cuh");
const SCAN: Source = source!("delta_scan.cuh");
const FORWARD: Source = source!("delta_scan.cu", COMMON, LOADS, MMA, SCAN);
const BACKWARD: Source = source!("delta_scan_backward.cu", COMMON, LOADS, MMA, SCAN);

/// The fewest segments worth splitting a sequence into. Summaries cost nearly as much as the scans, so two would gain
/// nothing.
const FEWEST_SEGMENTS: usize = 3;
/// The shortest segment, in chunks. A shorter one would save less than its step of the fold costs.
const SHORTEST_SEGMENT: usize = 4;

#[derive(Clone, Copy)]
pub(super) enum Scan {
    Whole(Pass),
    Summary(Pass),
    /// The forward's states alone, which Mamba2 computes in its backward.
    States,
}

/// The segments into which each sequence is cut. The last may be shorter.
#[derive(Clone, Copy)]
pub(super) struct Segments {
    pub per_sequence: usize,
    chunks: usize,
}

impl Segments {
    /// Chooses as many segments as keep every SM busy.
    pub fn new(shape: &Shape, limits: Limits) -> Self {
        let Tiling { plan, resident, .. } = Tiling::new(shape, limits, Scan::Whole(Pass::Forward), None);
        let count = (limits.sms * resident / plan.grid.blocks).min(shape.chunks() / SHORTEST_SEGMENT);
        let chunks = shape.chunks().div_ceil(if count < FEWEST_SEGMENTS { 1 } else { count });
        Self { per_sequence: shape.chunks().div_ceil(chunks), chunks }
    }
}

impl Call<'_> {
    /// Launches a scan. `values` are v or dO, and `rest` are the kernel's arguments between `decayed` and `skip`.
    pub(super) fn launch_scan(&self, scan: Scan, values: &Tensor, rest: &[Argument]) -> Result<()> {
        let shape = self.shape;
        let inputs = self.inputs;
        let segments = self.segments;
        let device = values.device();
        let Tiling { plan, tier, slice, .. } = Tiling::new(shape, device.limits(), scan, Some(segments.per_sequence));
        let [q, k] = [&inputs.q, &inputs.k].map(|keys| tier.rows(shape, keys, shape.key_dim));
        let cuts = [segments.per_sequence, segments.chunks];
        let values = tier.rows(shape, values, slice)?;
        let given = arguments![shape, cuts, q?, k?, values, &self.prepared, &self.decayed];
        plan.launch(device, &[given, rest, arguments![inputs.skip.as_ref()]].concat())
    }
}

struct Tiling {
    plan: Plan,
    tier: Tier,
    slice: usize,
    /// The number of blocks that are resident on an SM.
    resident: usize,
}

impl Tiling {
    /// Until the `segments` of a sequence are chosen, it is the tiling of one with the widest slice.
    fn new(shape: &Shape, limits: Limits, scan: Scan, segments: Option<usize>) -> Self {
        let (pass, queries, keeps_states) = match scan {
            Scan::Whole(pass) => (pass, true, pass == Pass::Backward || shape.erases()),
            Scan::Summary(pass) => (pass, pass == Pass::Backward, false),
            Scan::States => (Pass::Forward, false, true),
        };
        let summary = matches!(scan, Scan::Summary(_));
        let columns = shape.value_dim + if summary && !queries { shape.key_dim } else { 0 };
        let tier = shape.tier(limits, columns);
        let (keys, key_bytes) = match shape.per_channel {
            true => (2, tier.record_bytes(CHUNK, shape.key_dim)),
            false => (1, tier.rows_bytes(shape.key_dim)),
        };
        let fixed = keys * key_bytes + shape.writing_bytes() + if queries { key_bytes + TRIANGLE_BYTES } else { 0 };
        let bytes = |stages, slice| stages * tier.aligned(fixed + tier.rows_bytes(slice)) + tier.aligned(8 * stages);
        let divides = |slice| shape.value_dim.is_multiple_of(slice) && columns.is_multiple_of(slice);
        let blocks = |slice| shape.sequences * segments.unwrap_or(1) * shape.value_heads * (columns / slice);
        // Narrower slices load the keys again, which is worth it where they would get SMs of their own.
        let idles = |slice| tier == Tier::Hopper && segments.is_some() && 2 * blocks(slice) <= limits.sms;
        let slice =
            tier.widest_slice(|slice| divides(slice) && bytes(1, slice) <= limits.shared_bytes && !idles(slice));
        // Where copies are done at once, a second stage would only keep other blocks out.
        let stages = if tier != Tier::InPlace && bytes(2, slice) <= limits.shared_bytes { 2 } else { 1 };

        let grid = Grid {
            blocks: blocks(slice),
            threads: slice / TILE * limits.arch.warp(),
            shared_bytes: bytes(stages, slice),
        };
        // Near β = 2 a token reflects the state instead of shrinking it, so rounding errors last.
        let splits_operands = pass == Pass::Forward && shape.recurrence == Recurrence::DeltaUpToTwo;
        // Three operands of a chunk have second parts, of 16 registers each.
        let second_parts = if splits_operands { 3 * 16 } else { 0 };
        let registers = match tier {
            Tier::Portable => (shape.key_dim / 2 + 64 + second_parts).max(128),
            Tier::Hopper => (shape.key_dim / 2 + 96 + second_parts).max(128),
            // Loads from global memory run far ahead of their MMAs.
            Tier::InPlace => 256,
        };
        let resident = limits.resident_blocks(grid.shared_bytes).min(REGISTERS / (slice / TILE * registers)).max(1);
        let own = [
            ("HOPPER", (tier == Tier::Hopper).into()),
            ("COLUMNS", columns),
            ("SLICE", slice),
            ("STAGES", stages),
            ("SUMMARY", summary.into()),
            ("QUERIES", queries.into()),
            ("KEEPS_STATES", keeps_states.into()),
            ("SPLIT_OPERANDS", splits_operands.into()),
            ("RESIDENT", resident),
        ];
        let plan = shape.plan(if pass == Pass::Forward { &FORWARD } else { &BACKWARD }, grid, &own);
        Self { plan, tier, slice, resident }
    }
}
