//! The launch shapes. The byte counts follow the structs of `delta.cuh` and of each kernel, which assert them.

use super::{FOLD, GRADS, PREPARE, SCAN, SCAN_BACKWARD};
use crate::gpu::{Argument, Grid, Program, Source, TILE, WARP, rows_bytes};
use crate::ops::delta_rule::{Recurrence, Shape};
use crate::{Device, Result};

const CHUNK: usize = 64;
/// The ten bf16 tiles on and below the diagonal of a chunk's 64 × 64 matrix.
const TRIANGLE_BYTES: usize = 10 * TILE * TILE * 2;
/// The most value columns that a block works on at once.
const WIDEST_SLICE: usize = 128;
/// Summaries cost nearly as much as the scans, so two segments would gain nothing.
const FEWEST_SEGMENTS: usize = 3;
/// A shorter segment would save less than its step of the fold costs.
const SHORTEST_SEGMENT: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pass {
    Forward,
    Backward,
}

/// How each sequence is cut. Its last segment may be shorter.
pub(super) struct Segments {
    pub per_sequence: usize,
    chunks: usize,
}

impl From<&Segments> for Argument {
    fn from(segments: &Segments) -> Self {
        [segments.per_sequence, segments.chunks, 0, 0].into()
    }
}

/// `Sizes` in `delta.cuh`.
impl From<&Shape> for Argument {
    fn from(shape: &Shape) -> Self {
        [shape.length, shape.chunks(), shape.key_heads, shape.value_heads].into()
    }
}

pub(super) struct Plan {
    program: Program,
    grid: Grid,
}

impl Plan {
    /// Each source has one kernel, of its own name.
    pub fn launch(&self, device: &Device, arguments: &[Argument]) -> Result<()> {
        self.program.launch(device, self.program.source.name.trim_end_matches(".cu"), self.grid, arguments)
    }
}

fn tiles_bytes(rows: usize, cols: usize) -> usize {
    rows * cols * 2
}

impl Shape {
    /// As many as keep every multiprocessor busy.
    pub(super) fn segments(&self, device: &Device) -> Segments {
        let (whole, limits) = (Segments { per_sequence: 1, chunks: self.chunks() }, device.limits());
        let grid = self.scan(device, Pass::Forward, &whole).grid;
        let room = limits.processors * self.resident_scans(device, grid) / grid.blocks;
        let count = room.min(self.chunks() / SHORTEST_SEGMENT);
        if count < FEWEST_SEGMENTS {
            return whole;
        }
        let chunks = self.chunks().div_ceil(count);
        Segments { per_sequence: self.chunks().div_ceil(chunks), chunks }
    }

    pub(super) fn prepare(&self) -> Plan {
        let keys_bytes =
            2 * rows_bytes(CHUNK, self.key_dim) + if self.per_channel { tiles_bytes(CHUNK, self.key_dim) } else { 16 };
        let shared_bytes = keys_bytes + self.gates_bytes() + 10 * TILE * 24 * 4 + 3 * CHUNK * 4;
        self.plan(&PREPARE, Grid { blocks: self.chunk_heads(), threads: 4 * WARP, shared_bytes }, &[])
    }

    pub(super) fn scan(&self, device: &Device, pass: Pass, segments: &Segments) -> Plan {
        self.any_scan(device, pass, segments, false)
    }

    pub(super) fn summarize(&self, device: &Device, pass: Pass, segments: &Segments) -> Plan {
        self.any_scan(device, pass, segments, true)
    }

    /// Also returns `Fold` of `delta_fold.cu`.
    pub(super) fn fold(&self, columns: usize, steps: usize, pass: Pass) -> (Plan, [usize; 4]) {
        let grid = Grid {
            blocks: self.sequences * self.value_heads * columns / TILE,
            threads: self.key_dim / TILE * WARP,
            shared_bytes: 4 * tiles_bytes(TILE, self.key_dim),
        };
        // One program serves every form of the recurrence.
        let plan = Self { per_channel: false, recurrence: Recurrence::Delta, ..*self }.plan(&FOLD, grid, &[]);
        (plan, [self.value_heads, columns / TILE, steps, (pass == Pass::Backward).into()])
    }

    pub(super) fn grads(&self, device: &Device) -> Plan {
        let groups = (self.key_dim / TILE).div_ceil(2).min(4);
        let sums =
            2 * CHUNK + self.key_dim + 4 * groups * CHUNK + if self.per_channel { 8 * self.key_dim } else { 5 * CHUNK };
        let fixed = 2 * rows_bytes(CHUNK, self.key_dim)
            + 2 * TRIANGLE_BYTES
            + self.gates_bytes()
            + self.scales_bytes()
            + 4 * sums;
        let bytes = |slice| fixed + 2 * rows_bytes(CHUNK, slice) + tiles_bytes(slice, CHUNK + 2 * self.key_dim);
        let slice = self.widest_slice(device, self.value_dim, bytes);
        // Registers are shared out among as many blocks as shared memory lets in, down to 128 per thread.
        let resident = device.limits().resident_blocks(bytes(slice)).clamp(1, 4 / groups);
        let blocks = self.grads_jobs().min(resident * device.limits().processors);
        let grid = Grid { blocks, threads: groups * 4 * WARP, shared_bytes: bytes(slice) };
        let sharing = self.value_heads / self.key_heads;
        self.plan(&GRADS, grid, &[("SLICE", slice), ("GROUPS", groups), ("RESIDENT", resident), ("SHARING", sharing)])
    }

    pub(super) fn grads_jobs(&self) -> usize {
        self.sequences * self.chunks() * self.key_heads
    }

    fn any_scan(&self, device: &Device, pass: Pass, segments: &Segments, summary: bool) -> Plan {
        let queries = !summary || pass == Pass::Backward;
        let columns = self.value_dim + if queries { 0 } else { self.key_dim };
        let (keys, key_bytes) = match self.per_channel {
            true => (2, tiles_bytes(CHUNK, self.key_dim)),
            false => (1, rows_bytes(CHUNK, self.key_dim)),
        };
        let fixed = keys * key_bytes + self.mixing_bytes() - TRIANGLE_BYTES
            + if queries { key_bytes + TRIANGLE_BYTES } else { 0 };
        let stage_bytes = |slice| fixed + rows_bytes(CHUNK, slice);
        let slice = self.widest_slice(device, columns, stage_bytes);
        let stages = (device.limits().shared_bytes / stage_bytes(slice)).clamp(1, 2);
        let blocks = self.sequences * segments.per_sequence * self.value_heads * (columns / slice);
        let grid = Grid { blocks, threads: slice / TILE * WARP, shared_bytes: stages * stage_bytes(slice) };
        let own = [
            ("COLUMNS", columns),
            ("SLICE", slice),
            ("STAGES", stages),
            ("SUMMARY", summary.into()),
            ("RESIDENT", self.resident_scans(device, grid)),
        ];
        self.plan(if pass == Pass::Forward { &SCAN } else { &SCAN_BACKWARD }, grid, &own)
    }

    /// The blocks that fit on a multiprocessor, if each thread has registers for its part of the state and 64 more.
    fn resident_scans(&self, device: &Device, grid: Grid) -> usize {
        let by_registers = (1 << 16) / (grid.threads * (self.key_dim / 2 + 64).max(128));
        device.limits().resident_blocks(grid.shared_bytes).min(by_registers).max(1)
    }

    fn plan(&self, source: &'static Source, grid: Grid, own: &[(&'static str, usize)]) -> Plan {
        let common = [
            ("KEY_DIM", self.key_dim),
            ("VALUE_DIM", self.value_dim),
            ("PER_CHANNEL", self.per_channel.into()),
            ("DELTA", (self.recurrence != Recurrence::Mamba2).into()),
            ("SPLIT", self.splits().into()),
            ("MIXING_BYTES", self.mixing_bytes()),
            ("THREADS", grid.threads),
            ("SHARED_BYTES", grid.shared_bytes),
        ];
        Plan { program: Program::new(source, &[&common, own].concat()), grid }
    }

    /// The widest equal share of a value head, and of `columns`, that fits in shared memory. Columns never mix.
    fn widest_slice(&self, device: &Device, columns: usize, bytes: impl Fn(usize) -> usize) -> usize {
        let divides = |slice| self.value_dim.is_multiple_of(slice) && columns.is_multiple_of(slice);
        let fits = |&slice: &usize| divides(slice) && bytes(slice) <= device.limits().shared_bytes;
        (TILE..=WIDEST_SLICE).rev().step_by(TILE).find(fits).unwrap_or(TILE)
    }

    /// Whether A is kept as two bf16 parts. Over a run of one key its rounding adds up: in the state if β is near 2,
    /// and for any β in GDN's dg, which sums over the channels.
    fn splits(&self) -> bool {
        self.recurrence == Recurrence::DeltaUpToTwo || !self.per_channel
    }

    fn chunks(&self) -> usize {
        self.length.div_ceil(CHUNK)
    }

    pub(super) fn chunk_heads(&self) -> usize {
        self.sequences * self.chunks() * self.value_heads
    }

    fn gates_bytes(&self) -> usize {
        4 * CHUNK * (1 + if self.per_channel { self.key_dim + 8 } else { 1 })
    }

    fn scales_bytes(&self) -> usize {
        4 * (5 * CHUNK + if self.per_channel { self.key_dim } else { 8 })
    }

    pub(super) fn mixing_bytes(&self) -> usize {
        (2 + usize::from(self.splits())) * TRIANGLE_BYTES + self.scales_bytes()
    }

    pub(super) fn decayed_bytes(&self) -> usize {
        if self.per_channel { 3 * tiles_bytes(CHUNK, self.key_dim) } else { 0 }
    }

    pub(super) fn writes_bytes(&self) -> usize {
        tiles_bytes(self.value_dim, CHUNK)
    }

    pub(super) fn state_bytes(&self) -> usize {
        tiles_bytes(self.value_dim, self.key_dim)
    }
}
