//! Launches the delta rule's four kernels. The byte counts here follow the structs of `delta.cuh` and of each
//! kernel, which assert them.

use super::{DeltaInputs, Recurrence, Shape};
use crate::gpu::{Argument, Grid, Program, Source, TILE, WARP, arguments, records, rows_bytes, source};
use crate::{Device, Error, Result, Tensor};

const PREPARE: Source = source!("delta_prepare.cu", source!("delta.cuh"), source!("delta_gates.cuh"));
const SCAN: Source = source!("delta_scan.cu", source!("delta.cuh"));
const GRADS: Source = source!("delta_grads.cu", source!("delta.cuh"), source!("delta_gates.cuh"));

const CHUNK: usize = 64;
/// The ten bf16 tiles on and below the diagonal of a chunk's 64 × 64 matrix.
const TRIANGLE_BYTES: usize = 10 * TILE * TILE * 2;
/// The most value columns that a block works on at once.
const WIDEST_SLICE: usize = 128;

pub(super) fn forward(
    shape: &Shape,
    inputs: &DeltaInputs,
    positions: &Tensor,
    carried: Option<&Tensor>,
) -> Result<(Tensor, Vec<Tensor>)> {
    let (DeltaInputs { q, k, v, g, beta }, device, count) = (inputs, inputs.q.device(), shape.chunk_heads());
    let mixing = records(device, count, shape.mixing_bytes())?;
    let decayed = records(device, count, shape.decayed_bytes())?;
    let arguments = arguments![shape, q, k, g, beta, positions, &mixing, &decayed, shape.scale];
    shape.prepare().launch(device, "delta_prepare", arguments)?;

    let o = v.empty_like()?;
    let writes = records(device, count, tiles_bytes(shape.value_dim, CHUNK))?;
    let states = records(device, count, tiles_bytes(shape.value_dim, shape.key_dim))?;
    let arguments = arguments![shape, q, k, v, &mixing, &decayed, &o, &writes, &states, carried];
    shape.scan(device).launch(device, "delta_scan", arguments)?;
    Ok((o, vec![mixing, decayed, writes, states]))
}

pub(super) fn backward(
    shape: &Shape,
    inputs: &DeltaInputs,
    positions: &Tensor,
    saved: &[Tensor],
    d_o: &Tensor,
    grads: &DeltaInputs,
) -> Result<()> {
    let [mixing, decayed, writes, states] = saved else {
        return Err(Error::argument("delta_rule", "the saved tensors are not a GPU's"));
    };
    let (DeltaInputs { q, k, g, beta, .. }, device) = (inputs, d_o.device());
    let DeltaInputs { q: dq, k: dk, v: dv, g: dg, beta: dbeta } = grads;
    let dstates = states.empty_like()?;
    let arguments = arguments![shape, q, k, d_o, mixing, decayed, dv, &dstates];
    shape.scan(device).launch(device, "delta_scan_backward", arguments)?;
    let arguments = arguments![
        shape,
        q,
        k,
        g,
        beta,
        positions,
        d_o,
        dv,
        mixing,
        writes,
        states,
        &dstates,
        dq,
        dk,
        dg,
        dbeta,
        shape.scale
    ];
    shape.grads(device).launch(device, "delta_grads", arguments)
}

/// `Sizes` in `delta.cuh`.
impl From<&Shape> for Argument {
    fn from(shape: &Shape) -> Self {
        [shape.length, shape.length.div_ceil(CHUNK), shape.key_heads, shape.value_heads].into()
    }
}

struct Plan(Program, Grid);

impl Plan {
    fn launch(&self, device: &Device, kernel: &'static str, arguments: &[Argument]) -> Result<()> {
        self.0.launch(device, kernel, self.1, arguments)
    }
}

fn tiles_bytes(rows: usize, cols: usize) -> usize {
    rows * cols * 2
}

impl Shape {
    fn prepare(&self) -> Plan {
        let shared_bytes =
            2 * rows_bytes(CHUNK, self.key_dim) + self.gates_bytes() + 10 * TILE * 24 * 4 + 3 * CHUNK * 4;
        self.plan(&PREPARE, Grid { blocks: self.chunk_heads(), threads: 4 * WARP, shared_bytes }, &[])
    }

    fn scan(&self, device: &Device) -> Plan {
        let keys_bytes = if self.per_channel { self.decayed_bytes() } else { 2 * rows_bytes(CHUNK, self.key_dim) };
        let stage_bytes = |slice| keys_bytes + rows_bytes(CHUNK, slice) + self.mixing_bytes();
        let slice = self.widest_slice(device, stage_bytes);
        let stages = (device.limits().shared_bytes / stage_bytes(slice)).clamp(1, 2);
        let blocks = self.sequences * self.value_heads * (self.value_dim / slice);
        let grid = Grid { blocks, threads: slice / TILE * WARP, shared_bytes: stages * stage_bytes(slice) };
        self.plan(&SCAN, grid, &[("SLICE", slice), ("STAGES", stages)])
    }

    fn grads(&self, device: &Device) -> Plan {
        let groups = (self.key_dim / TILE).div_ceil(2).min(4);
        let sums =
            2 * CHUNK + self.key_dim + 2 * groups * CHUNK + if self.per_channel { 8 * self.key_dim } else { 5 * CHUNK };
        let fixed = 2 * rows_bytes(CHUNK, self.key_dim)
            + 2 * TRIANGLE_BYTES
            + self.gates_bytes()
            + self.scales_bytes()
            + 4 * sums;
        let bytes = |slice| fixed + 2 * rows_bytes(CHUNK, slice) + tiles_bytes(slice, CHUNK + 2 * self.key_dim);
        let slice = self.widest_slice(device, bytes);
        let blocks = self.chunk_heads() / self.value_heads * self.key_heads;
        let grid = Grid { blocks, threads: groups * 4 * WARP, shared_bytes: bytes(slice) };
        // Registers are shared out among as many blocks as shared memory lets in, down to 128 per thread.
        let resident = device.limits().resident_blocks(bytes(slice)).clamp(1, 4 / groups);
        self.plan(&GRADS, grid, &[("SLICE", slice), ("GROUPS", groups), ("RESIDENT", resident)])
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
        Plan(Program::new(source, &[&common, own].concat()), grid)
    }

    /// The widest equal share of a value head that fits in shared memory. Columns of the state never mix.
    fn widest_slice(&self, device: &Device, bytes: impl Fn(usize) -> usize) -> usize {
        let fits =
            |&slice: &usize| self.value_dim.is_multiple_of(slice) && bytes(slice) <= device.limits().shared_bytes;
        (TILE..=WIDEST_SLICE).rev().step_by(TILE).find(fits).unwrap_or(TILE)
    }

    /// Whether A is kept as two bf16 parts. Over a run of one key its rounding adds up: in the state if β is near 2,
    /// and for any β in GDN's dg, which sums over the channels.
    fn splits(&self) -> bool {
        self.recurrence == Recurrence::DeltaUpToTwo || !self.per_channel
    }

    fn chunk_heads(&self) -> usize {
        self.sequences * self.length.div_ceil(CHUNK) * self.value_heads
    }

    fn gates_bytes(&self) -> usize {
        4 * CHUNK * (1 + if self.per_channel { self.key_dim + 8 } else { 1 })
    }

    fn scales_bytes(&self) -> usize {
        4 * (5 * CHUNK + if self.per_channel { self.key_dim } else { 8 })
    }

    fn mixing_bytes(&self) -> usize {
        (2 + usize::from(self.splits())) * TRIANGLE_BYTES + self.scales_bytes()
    }

    fn decayed_bytes(&self) -> usize {
        if self.per_channel { 3 * tiles_bytes(CHUNK, self.key_dim) } else { 0 }
    }
}
