//! What the delta rule's launches share: tiers, sizes and constants. Byte counts follow the structs of the kernels,
//! which assert them.

use super::{COMMON, GATES};
use crate::device::gpu::{Arch, Argument, Grid, Limits, Program, Source, TILE, head_tensor_map, rows_bytes, source};
use crate::ops::delta_rule::{Recurrence, Shape};
use crate::{Device, Result, Tensor};

const PREPARE: Source = source!("delta_prepare.cu", COMMON, GATES);
const MAMBA2_PREPARE: Source = source!("mamba2_prepare.cu", COMMON, GATES);
const FOLD: Source = source!("delta_fold.cu", COMMON);

pub(super) const CHUNK: usize = 64;
/// The size of the ten bf16 tiles on and below the diagonal of a chunk's 64 × 64 matrix.
pub(super) const TRIANGLE_BYTES: usize = 10 * TILE * TILE * 2;
/// The number of an SM's registers, divided by the warp size. AMD's GPUs have as many, and tiles take half as many
/// there.
pub(super) const REGISTERS: usize = 2048;
/// The most value columns that a block works on at once.
const WIDEST_SLICE: usize = 128;
/// The most heads for which a block of `mamba2_prepare` computes C Bᵀ once.
const MOST_SHARING_HEADS: usize = 8;
/// The number of columns in a TMA box, and of rows in a wgmma.
const PANEL: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pass {
    Forward,
    Backward,
}

/// How operands reach the MMAs: see `delta_loads.cuh`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tier {
    Portable,
    /// The portable code on AMD, where shared memory holds only the operands' addresses.
    InPlace,
    Hopper,
}

impl Tier {
    fn portable(limits: Limits) -> Self {
        if limits.wide_waves() { Self::InPlace } else { Self::Portable }
    }

    /// The size of `TokenRows` in `delta_loads.cuh`.
    pub fn rows_bytes(self, cols: usize) -> usize {
        match self {
            Self::Portable => rows_bytes(CHUNK, cols),
            Self::InPlace => 32,
            Self::Hopper => tiles_bytes(CHUNK, cols.next_multiple_of(PANEL)),
        }
    }

    /// The size of a `Record` of tiles.
    pub fn record_bytes(self, rows: usize, cols: usize) -> usize {
        if self == Self::InPlace { 8 } else { tiles_bytes(rows, cols) }
    }

    /// The size of a struct that holds `TokenRows` and `Scales`: the `bytes` of its fields, rounded up to its
    /// alignment.
    pub fn aligned(self, bytes: usize) -> usize {
        bytes.next_multiple_of(if self == Self::Hopper { 1024 } else { 128 })
    }

    /// The widest slice of a state's columns that `fits`. The columns are independent of each other.
    pub fn widest_slice(self, fits: impl Fn(usize) -> bool) -> usize {
        let step = if self == Self::Hopper { PANEL } else { TILE };
        (step..=WIDEST_SLICE).rev().step_by(step).find(|&slice| fits(slice)).unwrap_or(step)
    }

    /// The `ROWS_PARAMETER` from which a kernel loads `cols` columns at a time.
    pub fn rows(self, shape: &Shape, tensor: &Tensor, cols: usize) -> Result<Argument> {
        match self {
            Self::Portable | Self::InPlace => Ok(tensor.into()),
            Self::Hopper => head_tensor_map(tensor, shape.sequences, tensor.width() / cols, CHUNK),
        }
    }
}

/// The shape as `Sizes` in `delta.cuh`.
impl From<&Shape> for Argument {
    fn from(shape: &Shape) -> Self {
        [shape.length, shape.chunks(), shape.key_heads, shape.value_heads].into()
    }
}

pub(super) struct Plan {
    program: Program,
    pub grid: Grid,
}

impl Plan {
    /// Launches the source's one kernel, which has the source's name.
    pub fn launch(&self, device: &Device, arguments: &[Argument]) -> Result<()> {
        self.program.launch(device, self.program.source.name.trim_end_matches(".cu"), self.grid, arguments)
    }
}

pub(super) fn tiles_bytes(rows: usize, cols: usize) -> usize {
    rows * cols * 2
}

impl Shape {
    pub(super) fn prepare(&self, limits: Limits) -> Plan {
        let tier = Tier::portable(limits);
        let keys = 2 * tier.rows_bytes(self.key_dim);
        let lower = 10 * TILE * 24 * 4;
        let earlier_keys = if self.per_channel { tiles_bytes(CHUNK, self.key_dim) } else { 0 };
        let keeps_keys = tier == Tier::InPlace || self.per_channel;
        let operands = if keeps_keys { keys + lower.max(earlier_keys) } else { keys.max(lower) };
        let shared_bytes = operands + self.gates_bytes() + 2 * CHUNK * 4;
        // More resident blocks would spill registers.
        let resident = limits.resident_blocks(shared_bytes).clamp(1, 5);
        let grid = Grid { blocks: self.chunk_heads(), threads: 4 * limits.arch.warp(), shared_bytes };
        self.plan(&PREPARE, grid, &[("RESIDENT", resident)])
    }

    pub(super) fn mamba2_prepare(&self, limits: Limits) -> Plan {
        let sharing = self.value_heads / self.key_heads;
        let heads = (1..=MOST_SHARING_HEADS).rfind(|&heads| sharing.is_multiple_of(heads)).unwrap_or(1);
        let shared_bytes = 2 * Tier::portable(limits).rows_bytes(self.key_dim) + heads * self.gates_bytes();
        let grid = Grid { blocks: self.chunk_heads() / heads, threads: 4 * limits.arch.warp(), shared_bytes };
        self.plan(&MAMBA2_PREPARE, grid, &[("HEADS", heads)])
    }

    /// Whether a token erases what the state holds for its key. Mamba2's do not, so it has neither A nor U.
    pub(super) fn erases(&self) -> bool {
        self.recurrence != Recurrence::Mamba2
    }

    /// The launch of `delta_fold.cu`, and the fields of its `Fold`.
    pub(super) fn fold(&self, limits: Limits, columns: usize, steps: usize, pass: Pass) -> (Plan, [usize; 4]) {
        let grid = Grid {
            blocks: self.sequences * self.value_heads * columns / TILE,
            threads: self.key_dim / TILE * limits.arch.warp(),
            shared_bytes: 4 * tiles_bytes(TILE, self.key_dim),
        };
        // One program serves every form of the recurrence.
        let plan = Self { per_channel: false, recurrence: Recurrence::Delta, ..*self }.plan(&FOLD, grid, &[]);
        (plan, [self.value_heads, columns / TILE, steps, (pass == Pass::Backward).into()])
    }

    /// The tier of a kernel that works on this many columns of the state.
    pub(super) fn tier(&self, limits: Limits, columns: usize) -> Tier {
        let whole_panels = self.value_dim.is_multiple_of(PANEL) && columns.is_multiple_of(PANEL);
        if limits.arch == Arch::Sm90 && whole_panels && [32, 64, 128].contains(&self.key_dim) {
            Tier::Hopper
        } else {
            Tier::portable(limits)
        }
    }

    pub(super) fn plan(&self, source: &'static Source, grid: Grid, own: &[(&'static str, usize)]) -> Plan {
        let common = [
            ("KEY_DIM", self.key_dim),
            ("VALUE_DIM", self.value_dim),
            ("PER_CHANNEL", self.per_channel.into()),
            ("DELTA", self.erases().into()),
            ("SPLIT", self.splits().into()),
            ("PREPARED_BYTES", self.prepared_bytes()),
            ("THREADS", grid.threads),
            ("SHARED_BYTES", grid.shared_bytes),
        ];
        Plan { program: Program::new(source, &[&common, own].concat()), grid }
    }

    /// Whether A is kept as two bf16 parts. Over a run of one key its rounding adds up: in the state if β is near 2,
    /// and for any β in GDN's dg, which sums over the channels.
    fn splits(&self) -> bool {
        self.recurrence == Recurrence::DeltaUpToTwo || !self.per_channel
    }

    pub(super) fn chunks(&self) -> usize {
        self.length.div_ceil(CHUNK)
    }

    pub(super) fn chunk_heads(&self) -> usize {
        self.sequences * self.chunks() * self.value_heads
    }

    pub(super) fn gates_bytes(&self) -> usize {
        4 * CHUNK * (2 + if self.per_channel { self.key_dim + 8 } else { 1 })
    }

    pub(super) fn scales_bytes(&self) -> usize {
        (4 * (5 * CHUNK + if self.per_channel { self.key_dim } else { 8 })).next_multiple_of(128)
    }

    pub(super) fn writing_bytes(&self) -> usize {
        usize::from(self.erases()) * (1 + usize::from(self.splits())) * TRIANGLE_BYTES + self.scales_bytes()
    }

    pub(super) fn prepared_bytes(&self) -> usize {
        self.writing_bytes() + TRIANGLE_BYTES + 4 * CHUNK * if self.per_channel { 2 } else { 3 }
    }

    pub(super) fn decayed_bytes(&self) -> usize {
        if self.per_channel { 3 * tiles_bytes(CHUNK, self.key_dim) } else { 0 }
    }
}
