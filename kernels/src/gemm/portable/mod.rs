//! Launches `grouped_gemm.cu`: the grouped GEMMs in bf16, for GPUs other than Hopper.

use super::Pass;
use super::inputs::Inputs;
use crate::device::gpu::{Grid, Program, Source, arguments, rows_bytes, source};
use crate::device::meta::{Cost, GemmKernel};
use crate::ops::GROUPS_HEADER;
use crate::{Error, Result, Tensor};

const SOURCE: Source = source!("grouped_gemm.cu", GROUPS_HEADER);
/// The side of a block's square tile.
const BLOCK_MN: usize = 128;

pub(super) fn run(inputs: &Inputs, out: &Tensor) -> Result<()> {
    let Some(groups) = inputs.groups.filter(|_| !inputs.is_fp8()) else {
        return Err(Error::argument(inputs.pass.name(), "only Hopper multiplies FP8 in this layout"));
    };
    let &Inputs { pass, m, n, k, .. } = inputs;
    let device = out.device();
    let limits = device.limits();
    let experts = groups.experts();
    let (tiles_m, stacked) = match pass {
        Pass::WeightGrad => (experts * m.div_ceil(BLOCK_MN), out),
        _ => (groups.tiles(BLOCK_MN), &inputs.b.values),
    };
    let _cost = device.costs(|| {
        // Each expert's last tile is half empty.
        let [m, k] = if pass == Pass::WeightGrad { [m, k + 64 * experts] } else { [m + 64 * experts, k] };
        let read = inputs.bytes() + if pass == Pass::WeightGrad { out.bytes() } else { 0 };
        let flops = 2.0 * m as f64 * n as f64 * k as f64;
        Cost::Gemm { kernel: GemmKernel::Own, fp8: false, flops, read, written: out.bytes() }
    });
    // Two stages of two operands, each in the larger of its layouts.
    let shared_bytes = |block_k| 4 * rows_bytes(BLOCK_MN, block_k);
    let block_k = if shared_bytes(64) <= limits.shared_bytes { 64 } else { 32 };
    let blocks = tiles_m * n.div_ceil(BLOCK_MN);
    let grid = Grid { blocks, threads: 4 * limits.arch.warp(), shared_bytes: shared_bytes(block_k) };
    let defines =
        [("BLOCK_MN", BLOCK_MN), ("BLOCK_K", block_k), ("THREADS", grid.threads), ("SHARED_BYTES", grid.shared_bytes)];
    let sizes = [experts, inputs.a.values.width(), n, stacked.height() / experts];
    let kernel = ["grouped_linear", "grouped_input_grad", "grouped_weight_grad"][pass as usize];
    let arguments = arguments![&groups.offsets, &inputs.a.values, &inputs.b.values, out, sizes];
    Program::new(&SOURCE, &defines).launch(device, kernel, grid, arguments)
}
