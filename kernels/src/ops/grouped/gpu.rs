//! Launches either tier, with enough jobs for any split of the rows among the experts.

use super::{Pass, Product};
use crate::device::gpu::{
    Arch, Grid, Program, Source, WARPGROUP, arguments, ragged_tensor_map, rows_bytes, source, stacked_tensor_map,
};
use crate::ops::linear::{JOB_COLS, JOB_ROWS, TERMS_PER_BLOCK};
use crate::{DType, Result, Tensor};

pub(crate) const JOBS: Source = source!("grouped.cuh");
const PORTABLE: Source = source!("grouped.cu", JOBS);
const HOPPER: Source = source!("hopper_grouped.cu", JOBS);

pub(super) fn run(product: &Product) -> Result<()> {
    if product.out.device().limits().arch == Arch::Sm90 { hopper(product) } else { portable(product) }
}

fn portable(product: &Product) -> Result<()> {
    const SIDE: usize = 128;
    let (&Product { groups, pass, a, b, out }, limits) = (product, product.out.device().limits());
    // Two steps of two factors, each in the larger of its layouts.
    let bytes = |depth| 4 * rows_bytes(SIDE, depth);
    let depth = if bytes(64) <= limits.shared_bytes { 64 } else { 32 };
    let grid = Grid { blocks: product.jobs([SIDE; 2]), threads: 4 * limits.arch.warp(), shared_bytes: bytes(depth) };
    let defines = [("SIDE", SIDE), ("DEPTH", depth), ("THREADS", grid.threads), ("SHARED_BYTES", grid.shared_bytes)];
    let arguments = arguments![&groups.offsets, a, b, out, product.sizes()];
    Program::new(&PORTABLE, &defines).launch(a.device(), pass.name(), grid, arguments)
}

fn hopper(product: &Product) -> Result<()> {
    let (&Product { groups, pass, a, b, out }, device) = (product, product.out.device());
    let (experts, limits) = (groups.experts(), device.limits());
    // A box has a warpgroup's rows on the way in, and a warp's on the way out.
    let (b_map, out_map, terms) = match pass {
        Pass::Forward => (stacked_tensor_map(b, experts, out.width(), 64)?, ragged_tensor_map(out, 16)?, a.width()),
        Pass::InputGrad => (stacked_tensor_map(b, experts, a.width(), 64)?, ragged_tensor_map(out, 16)?, a.width()),
        Pass::WeightGrad => {
            (ragged_tensor_map(b, 64)?, stacked_tensor_map(out, experts, a.width(), 16)?, groups.rows.div_ceil(experts))
        }
    };
    let (jobs, quota, tickets) =
        (product.jobs([JOB_ROWS, JOB_COLS]), TERMS_PER_BLOCK.div_ceil(terms), Tensor::zeros(device, DType::I32, 1, 1)?);
    let blocks = jobs.min(jobs / quota + limits.processors);
    let grid = Grid { blocks, threads: 3 * WARPGROUP, shared_bytes: limits.shared_bytes };
    let defines =
        [("PASS", pass as usize), ("JOB_ROWS", JOB_ROWS), ("JOB_COLS", JOB_COLS), ("SHARED_BYTES", grid.shared_bytes)];
    let arguments =
        arguments![ragged_tensor_map(a, 64)?, b_map, out_map, &groups.offsets, product.sizes(), jobs, quota, &tickets];
    Program::new(&HOPPER, &defines).launch(device, pass.name(), grid, arguments)
}

impl Product<'_> {
    /// `Sizes` in `grouped.cuh`.
    fn sizes(&self) -> [usize; 4] {
        [self.groups.experts(), self.a.width(), self.out.width(), self.pitch()]
    }

    /// How many it takes, if each makes so many rows and columns of the result.
    fn jobs(&self, [rows, cols]: [usize; 2]) -> usize {
        let is_stacked = self.pass == Pass::WeightGrad;
        let bands =
            if is_stacked { self.groups.experts() * self.a.width().div_ceil(rows) } else { self.groups.bands(rows) };
        bands * self.out.width().div_ceil(cols)
    }
}
