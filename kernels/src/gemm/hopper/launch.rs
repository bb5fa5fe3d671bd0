//! Launches a kernel that is built on `hopper_gemm.cuh`.

use super::tiling::{BLOCK_M, Tiling, WIDEST_BLOCK_N};
use crate::device::gpu::{Argument, Grid, Program, Source, WARPGROUP, arguments, counters};
use crate::device::gpu::{matrix_tensor_map, ragged_tensor_map};
use crate::device::meta::{Cost, GemmKernel};
use crate::gemm::Pass;
use crate::gemm::inputs::{Input, Inputs};
use crate::quantize::Element;
use crate::{Result, Tensor};

/// The rows that one TMA load moves.
const BOX_ROWS: usize = 64;

/// The epilogue of one launch: its source, its constants and its arguments.
pub(super) struct Epilogue<'a> {
    pub source: &'static Source,
    pub kernel: &'static str,
    pub defines: &'a [(&'static str, usize)],
    /// The arguments that follow `GEMM_PARAMETERS`.
    pub arguments: &'a [Argument],
    /// How many matrices are stacked in the weight, and reach the epilogue side by side.
    pub b_parts: usize,
    /// Whether the epilogue needs tiles of `WIDEST_BLOCK_N` columns.
    pub needs_wide_tiles: bool,
    /// Whether the epilogue adds to its output, and so can skip an empty sum.
    pub adds: bool,
    /// The number of bytes that the epilogue reads and writes.
    pub bytes: usize,
}

/// Launches the GEMM with `epilogue`.
pub(super) fn launch(inputs: &Inputs, epilogue: &Epilogue) -> Result<()> {
    let &Inputs { pass, ref a, ref b, groups, m, n, k } = inputs;
    let device = inputs.device();
    let is_wgrad = pass == Pass::WeightGrad;
    let widths = [WIDEST_BLOCK_N, WIDEST_BLOCK_N / 2];
    let tiling =
        Tiling::choose(inputs, epilogue.b_parts, if epilogue.needs_wide_tiles { &widths[..1] } else { &widths });
    // The producer's warpgroup and two consumers, and two for any epilogue but a weight gradient's.
    let threads = if is_wgrad { 3 * WARPGROUP } else { 5 * WARPGROUP };
    let grid = Grid { blocks: tiling.blocks, threads, shared_bytes: device.limits().shared_bytes };
    let is_e5m2 = |input: &Input| input.encoding.as_ref().is_some_and(|encoding| encoding.element == Element::E5M2);
    let defines = [
        ("FP8", if inputs.is_fp8() { 1 + usize::from(is_e5m2(a)) + 2 * usize::from(is_e5m2(b)) } else { 0 }),
        ("GROUPING", groups.map_or(0, |_| 1 + usize::from(is_wgrad))),
        ("A_M_MAJOR", a.transposed.into()),
        ("B_N_MAJOR", (!b.transposed).into()),
        ("B_PARTS", epilogue.b_parts),
        ("BLOCK_N", tiling.block_n),
        ("CLUSTER_BLOCKS", tiling.cluster_blocks),
        ("PROMOTES", tiling.promotes.into()),
        ("THREADS", threads),
        ("SHARED_BYTES", grid.shared_bytes),
    ];
    let program = Program::new(epilogue.source, &[&defines, epilogue.defines].concat());

    let _cost = device.costs(|| {
        // Half of each expert's last tile is idle.
        let idle = groups.map_or(0, |groups| groups.experts() * BLOCK_M / 2);
        let [m, k] = if is_wgrad { [m, k + idle] } else { [m + idle, k] };
        let flops = 2.0 * m.next_multiple_of(BLOCK_M) as f64 * n.next_multiple_of(tiling.block_n) as f64 * k as f64;
        let kernel = if is_wgrad { GemmKernel::Own } else { GemmKernel::Fused };
        Cost::Gemm {
            kernel,
            fp8: inputs.is_fp8(),
            flops: flops * device.gemm_slowdown(),
            read: inputs.bytes(),
            written: epilogue.bytes,
        }
    });
    let Tiling { splits, split_k, raster, tiles, quota, .. } = tiling;
    let problem =
        [m, n / epilogue.b_parts, k, inputs.experts() * splits, split_k, raster, tiles, quota, epilogue.adds.into()];
    let offsets = groups.map(|groups| &groups.offsets);
    let [a_scale, b_scale] = [a, b].map(|input| input.encoding.as_ref().map(|encoding| &encoding.scales));
    let [a, b] = tensor_maps(inputs, epilogue.b_parts)?;
    let common = arguments![a, b, problem, offsets, counters(device), a_scale, b_scale];
    program.launch(device, epilogue.kernel, grid, &[common, epilogue.arguments].concat())
}

/// The TMA tensor maps of A and B, for the coordinates that `Mainloop::load` gives.
fn tensor_maps(inputs: &Inputs, b_parts: usize) -> Result<[Argument; 2]> {
    let &Inputs { pass, ref a, ref b, groups, n, k, .. } = inputs;
    let whole = |tensor: &Tensor| matrix_tensor_map(tensor, tensor.shape(), [(1, 0); 2], BOX_ROWS);
    if pass == Pass::WeightGrad {
        let map = |tensor, has_k_down| match groups {
            Some(_) if has_k_down => ragged_tensor_map(tensor, BOX_ROWS),
            _ => whole(tensor),
        };
        return Ok([map(&a.values, a.transposed)?, map(&b.values, !b.transposed)?]);
    }
    let weights = &b.values;
    let stride = weights.stride();
    let experts = inputs.experts();
    // In a transposed copy the experts' weights lie side by side.
    let is_transposed_copy = pass == Pass::InputGrad && b.transposed;
    let expert_stride =
        if is_transposed_copy { weights.width() / experts } else { weights.height() / experts * stride };
    let shape = if b.transposed { [n / b_parts, k] } else { [k, n] };
    let outer = [(b_parts, shape[0] * stride), (experts, expert_stride)];
    Ok([whole(&a.values)?, matrix_tensor_map(weights, shape, outer, BOX_ROWS)?])
}
