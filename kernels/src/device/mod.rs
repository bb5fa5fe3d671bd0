//! Devices and their tensors: memory, streams, kernel launches and timing. Nothing here imports an op.

pub(crate) mod cpu;
pub(crate) mod dtype;
pub(crate) mod gpu;
mod heap;
pub(crate) mod host_snapshot;
pub(crate) mod meta;
pub(crate) mod nvtx_range;
mod pool;
pub(crate) mod spare_sms;
mod storage;
pub(crate) mod tensor;
pub(crate) mod timeline;
pub(crate) mod transfer;

use std::sync::Arc;

use self::gpu::{Gpu, Limits, Vendor};
use self::heap::Heap;
use self::meta::Meta;
use self::timeline::Timeline;
use crate::Result;

/// One rank's device. Clones are handles to the same device.
#[derive(Clone)]
#[non_exhaustive]
pub enum Device {
    /// The host's cores.
    Cpu(Cpu),
    /// One GPU.
    Gpu(Gpu),
    /// A stand-in for a GPU in dry runs: it computes and allocates nothing, and only tracks memory and time.
    Meta(Meta),
}

/// The CPU device of one rank. Ranks in one process account for their memory separately.
#[derive(Clone, Default)]
pub struct Cpu {
    pub(crate) heap: Arc<Heap>,
    pub(crate) timeline: Arc<Timeline>,
    mirror: Option<Arc<Meta>>,
}

impl Device {
    /// The host's cores.
    pub fn cpu() -> Self {
        Self::Cpu(Cpu::default())
    }

    /// The host's cores, with each allocation repeated on `meta`. That shows what a GPU's caching allocator would hold
    /// in a run whose sizes follow its data.
    #[doc(hidden)]
    pub fn cpu_mirrored_on(meta: Meta) -> Self {
        Self::Cpu(Cpu { mirror: Some(Arc::new(meta)), ..Cpu::default() })
    }

    /// Opens the visible GPU with this number, of the first vendor that has any here.
    pub fn gpu(ordinal: usize) -> Result<Self> {
        Self::gpu_of(Vendor::present().unwrap_or(Vendor::Nvidia), ordinal)
    }

    /// Opens this vendor's visible GPU with this number.
    pub fn gpu_of(vendor: Vendor, ordinal: usize) -> Result<Self> {
        Gpu::open(vendor, ordinal).map(Self::Gpu)
    }

    /// A meta device that stands in for an H100.
    pub fn meta() -> Self {
        Self::Meta(Meta::new(Limits::H100))
    }

    /// A fresh meta device that chooses kernels and workspaces as this device does.
    pub fn to_meta(&self) -> Self {
        Self::Meta(Meta::new(self.limits()))
    }

    /// The GPU, if this is one.
    pub fn as_gpu(&self) -> Option<&Gpu> {
        match self {
            Self::Gpu(gpu) => Some(gpu),
            _ => None,
        }
    }

    /// Whether ops run on the host's cores.
    pub fn is_cpu(&self) -> bool {
        matches!(self, Self::Cpu(_))
    }

    /// Whether this is a meta device, on which ops compute nothing.
    pub fn is_meta(&self) -> bool {
        matches!(self, Self::Meta(_))
    }

    /// Whether the device's GEMMs take FP8 operands with a scale for each tensor. The CPU's do, by decoding them.
    pub fn multiplies_fp8(&self) -> bool {
        self.limits().fp8
    }

    /// Whether the device's GEMMs take MXFP8 operands, with a scale for each block. No GPU's do before
    /// [`enable_mxfp8`](Self::enable_mxfp8).
    pub fn multiplies_mxfp8(&self) -> bool {
        self.limits().mxfp8
    }

    /// The device's name, such as "NVIDIA H100 80GB HBM3".
    pub fn name(&self) -> &str {
        match self {
            Self::Cpu(_) => "CPU",
            Self::Gpu(gpu) => gpu.name(),
            Self::Meta(_) => "meta",
        }
    }

    /// Blocks until all work issued so far is done.
    pub fn synchronize(&self) -> Result<()> {
        self.as_gpu().map_or(Ok(()), |gpu| gpu.stream().synchronize())
    }

    /// The peak memory of tensors, in bytes. On a GPU it includes the caching allocator's free blocks.
    pub fn peak_memory(&self) -> u64 {
        match self {
            Self::Cpu(cpu) => cpu.heap.peak(),
            Self::Gpu(gpu) => gpu.peak_memory(),
            Self::Meta(meta) => meta.peak_memory(),
        }
    }

    /// Returns a GPU's cached free blocks to the driver, and restarts the peak from the tensors that are still alive.
    pub fn reset_peak_memory(&self) -> Result<()> {
        if let Self::Cpu(cpu) = self {
            cpu.heap.reset_peak();
        }
        self.as_gpu().map_or(Ok(()), Gpu::reset_peak_memory)
    }

    /// Merges a GPU's cached free blocks if the cache has grown, and then waits for the GPU. Call it between steps whose
    /// tensors vary in size, which would otherwise grow the cache until the GPU is full.
    pub fn defragment(&self) -> Result<()> {
        if let Self::Cpu(Cpu { mirror: Some(meta), .. }) = self {
            meta.defragment();
        }
        self.as_gpu().map_or(Ok(()), Gpu::defragment)
    }

    /// A GPU's whole memory in bytes, whoever holds it.
    pub fn total_memory(&self) -> Option<u64> {
        self.as_gpu().map(Gpu::total_memory)
    }

    /// Tells the caching allocator that a step starts, so that the step's tensors take the places of the first step's.
    pub fn start_step(&self) {
        match self {
            Self::Cpu(Cpu { mirror, .. }) => mirror.iter().for_each(|meta| meta.start_step()),
            Self::Gpu(gpu) => gpu.start_step(),
            Self::Meta(meta) => meta.start_step(),
        }
    }

    /// The vendor's figure for dense bf16 FLOPs per second, where the card is a known one.
    pub fn peak_flops(&self) -> Option<f64> {
        self.as_gpu().and_then(Gpu::peak_flops)
    }

    /// Compiles, in parallel, the kernels that a dry run on `stand_in` used. Otherwise each compiles at first use.
    pub fn precompile(&self, stand_in: &Self) -> Result<()> {
        match (self, stand_in) {
            (Self::Gpu(gpu), Self::Meta(meta)) => gpu.precompile(&meta.programs()),
            _ => Ok(()),
        }
    }

    pub(crate) fn limits(&self) -> Limits {
        match self {
            Self::Cpu(_) => Limits::H100,
            Self::Gpu(gpu) => gpu.limits(),
            Self::Meta(meta) => meta.limits,
        }
    }

    /// Whether an op on this device can reach the tensors of `other`.
    pub(crate) fn shares_memory_with(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Cpu(_), Self::Cpu(_)) => true,
            (Self::Gpu(a), Self::Gpu(b)) => a.is(b),
            (Self::Meta(a), Self::Meta(b)) => a.is(b),
            _ => false,
        }
    }
}

impl std::fmt::Debug for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}
