//! Launches the kernels that are built on `hopper_fused.cuh`.

use crate::device::gpu::{Arch, Argument, Grid, Program, Source, WARPGROUP, arguments, source, stacked_tensor_map};
use crate::device::meta::{Cost, GemmKernel};
use crate::{DType, Result, Tensor};

pub(in crate::ops) const FUSED: Source = source!("hopper_fused.cuh");

/// A job of `hopper_product.cuh`.
pub(in crate::ops) const JOB_ROWS: usize = 128;
pub(in crate::ops) const JOB_COLS: usize = 256;
const BOX: usize = 64;
const CLUSTER_BLOCKS: usize = 2;
/// The rows of a cluster's jobs.
const BAND: usize = CLUSTER_BLOCKS * JOB_ROWS;
/// A Hopper block ends once it may have added this many terms, which lets a collective in after a few milliseconds.
pub(in crate::ops) const TERMS_PER_BLOCK: usize = 1 << 18;

/// A product whose kernel goes on to use the results.
pub(in crate::ops) struct Fused<'a> {
    pub source: &'static Source,
    pub kernel: &'static str,
    pub a: &'a Tensor,
    pub b: &'a Tensor,
    /// Whether it is `a bᵀ`.
    pub transpose_b: bool,
    /// How many matrices are stacked in b.
    pub parts: usize,
    /// The bytes that it reads and writes besides its factors.
    pub moved: usize,
}

impl Fused<'_> {
    /// Whether the device of these factors runs such kernels on them.
    pub fn takes(a: &Tensor, b: &Tensor) -> bool {
        !a.device().is_cpu() && a.device().limits().arch == Arch::Sm90 && !a.is_empty() && !b.is_empty()
    }

    pub fn program(&self) -> Program {
        let defines = [
            ("JOB_ROWS", JOB_ROWS),
            ("JOB_COLS", JOB_COLS),
            ("CLUSTER_BLOCKS", CLUSTER_BLOCKS),
            ("THREADS", 3 * WARPGROUP),
            ("SHARED_BYTES", self.a.device().limits().shared_bytes),
        ];
        Program::new(self.source, &defines)
    }

    /// `own` are the arguments that follow `FUSED_PARAMETERS`.
    pub fn launch(&self, own: &[Argument]) -> Result<()> {
        let (&Self { a, b, parts, .. }, device) = (self, self.a.device());
        let (limits, [rows, depth]) = (device.limits(), a.shape());
        let cols = if self.transpose_b { b.height() / parts } else { b.width() };
        let jobs = rows.div_ceil(BAND) * cols.div_ceil(JOB_COLS / parts);
        // A cluster draws a job ahead, which must not leave another without any.
        let clusters = limits.processors / CLUSTER_BLOCKS;
        let quota = if jobs <= clusters { 1 } else { TERMS_PER_BLOCK.div_ceil(depth) };
        let counter = Tensor::zeros(device, DType::I32, 1, 1)?;
        let _cost = device.costs(|| Cost::Gemm {
            kernel: GemmKernel::Fused,
            flops: 2.0 * (jobs * BAND * JOB_COLS) as f64 * depth as f64,
            read: a.bytes() + b.bytes(),
            written: self.moved,
        });
        let blocks = CLUSTER_BLOCKS * jobs.min(jobs / quota + clusters);
        let grid = Grid { blocks, threads: 3 * WARPGROUP, shared_bytes: limits.shared_bytes };
        let (a, b) = (stacked_tensor_map(a, 1, rows, BOX)?, stacked_tensor_map(b, parts, b.height() / parts, BOX)?);
        // Fewer bands would read b too often, and more would not stay in the cache.
        let together = if depth <= 2048 { 8 } else { 4 };
        let sizes = [rows, cols, depth.div_ceil(BOX), together];
        self.program().launch(device, self.kernel, grid, &[arguments![a, b, sizes, quota, &counter], own].concat())
    }
}
