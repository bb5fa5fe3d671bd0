//! Kernel launches, on a GPU or the meta device, and the hardware limits that shape them.

use super::{Argument, Program, Stream, Vendor};
use crate::{DType, Device, Error, Result, Tensor};

/// The side of an MMA tile in `tile.cuh`.
pub(crate) const TILE: usize = 16;
/// The number of threads in a warpgroup, and the number of rows (M) of its wgmma.
pub(crate) const WARPGROUP: usize = 128;
pub(crate) const WGMMA_M: usize = 4 * TILE;

/// The number of [`counters`].
pub(crate) const COUNTERS: usize = 1 << 14;

/// The instruction set that a GPU's kernels are written in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arch {
    /// The portable tier on `mma.sync` and `cp.async`: every NVIDIA GPU from Ampere on, Blackwell included.
    Sm80,
    /// The Hopper tier on wgmma and TMA, which no earlier or later GPU runs.
    Sm90,
    /// The portable tier on AMD's MFMA.
    Cdna,
}

impl Arch {
    /// The warp size: `WARP` in a kernel. AMD calls a warp a wave.
    pub fn warp(self) -> usize {
        if self == Self::Cdna { 64 } else { 32 }
    }
}

/// The hardware limits and features by which kernels and tilings are chosen.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub vendor: Vendor,
    pub arch: Arch,
    /// The number of SMs, which AMD calls compute units.
    pub sms: usize,
    /// The most shared memory that one block may have.
    pub shared_bytes: usize,
    /// Whether the GPU has FP8 tensor cores.
    pub fp8: bool,
    /// Whether its tensor cores take a scale for each block, as in MXFP8.
    pub mxfp8: bool,
    /// Whether its FP8 formats are the FNUZ ones, as on MI300.
    pub fnuz: bool,
}

impl Limits {
    pub const H100: Self = Self {
        vendor: Vendor::Nvidia,
        arch: Arch::Sm90,
        sms: 132,
        shared_bytes: 227 << 10,
        fp8: true,
        mxfp8: false,
        fnuz: false,
    };
    pub const MI300X: Self = Self {
        vendor: Vendor::Amd,
        arch: Arch::Cdna,
        sms: 304,
        shared_bytes: 64 << 10,
        fp8: true,
        mxfp8: false,
        fnuz: true,
    };
    pub const MI355X: Self = Self { sms: 256, shared_bytes: 160 << 10, mxfp8: true, fnuz: false, ..Self::MI300X };

    /// These limits, but with the kernels and the shared memory of an L4, L40S, A10 or RTX card.
    #[cfg(test)]
    pub fn with_99_kib(self) -> Self {
        Self { arch: Arch::Sm80, shared_bytes: 99 << 10, ..self }
    }

    /// Whether kernels are compiled with `WIDE_WAVES`, for AMD's instructions and tiles.
    pub fn wide_waves(&self) -> bool {
        self.arch == Arch::Cdna
    }

    /// How many blocks with this much shared memory fit on an SM. The system reserves 1 KiB for each.
    pub fn resident_blocks(&self, shared_bytes: usize) -> usize {
        (self.shared_bytes + 1024) / (shared_bytes + 1024)
    }
}

/// A launch configuration. Grids use only the x dimension, the only one that reaches 2³¹ blocks.
#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct Grid {
    pub blocks: usize,
    pub threads: usize,
    /// The dynamic shared memory of a block. It must be the same in every launch of one kernel of a program.
    pub shared_bytes: usize,
}

impl Grid {
    pub fn new(blocks: usize, threads: usize) -> Self {
        Self { blocks, threads, shared_bytes: 0 }
    }

    /// A grid with at least one thread for each of `items`, in blocks of `DEFAULT_THREADS` (see `common.cuh`).
    pub fn covering(items: usize) -> Self {
        Self::new(items.div_ceil(256), 256)
    }
}

impl Program {
    /// Launches this program's `kernel` on the compute stream. The meta device only records the launch.
    pub fn launch(&self, device: &Device, kernel: &'static str, grid: Grid, arguments: &[Argument]) -> Result<()> {
        self.launch_on(device, None, kernel, grid, arguments)
    }

    /// As [`Self::launch`], but on `stream` if there is one.
    pub fn launch_on(
        &self,
        device: &Device,
        stream: Option<&Stream>,
        kernel: &'static str,
        grid: Grid,
        arguments: &[Argument],
    ) -> Result<()> {
        let needed = grid.shared_bytes;
        let offered = device.limits().shared_bytes;
        if needed > offered {
            let fault = format!("{kernel} needs {needed} bytes of shared memory, and this GPU has {offered}");
            return Err(Error::Unavailable(format!("{fault}: use smaller heads")));
        }
        let program = self;
        #[cfg(test)]
        let program = &program.with_emulated_waves(device.limits());
        match device {
            Device::Gpu(gpu) if grid.blocks > 0 => return gpu.launch(stream, program, kernel, grid, arguments),
            Device::Meta(meta) => meta.record(program, kernel, grid, arguments),
            _ => {}
        }
        Ok(())
    }

    /// The program for an NVIDIA GPU that stands in for AMD's 64-lane waves. AMD's own compiler needs no define.
    #[cfg(test)]
    fn with_emulated_waves(&self, limits: Limits) -> Self {
        let mut program = self.clone();
        program.defines.extend((limits.wide_waves() && limits.vendor == Vendor::Nvidia).then_some(("WIDE_WAVES", 1)));
        program
    }
}

/// The size in bytes of `Rows` in `tile.cuh`.
pub(crate) fn rows_bytes(rows: usize, cols: usize) -> usize {
    rows * (cols + 8) * 2
}

/// The `int`s that kernels on the compute stream share for tile counters and semaphores. Each kernel finds them zero and
/// leaves them zero, so no launch needs a memset.
pub(crate) fn counters(device: &Device) -> Argument {
    Argument::pointer(device.as_gpu().map_or(0, |gpu| gpu.0.counters))
}

/// Allocates a workspace whose layout only kernels know: `count` records of `bytes` each.
pub(crate) fn records(device: &Device, count: usize, bytes: usize) -> Result<Tensor> {
    Tensor::empty(device, DType::F32, count, bytes.div_ceil(4))
}
