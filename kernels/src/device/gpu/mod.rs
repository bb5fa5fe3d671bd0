//! A GPU: its caching allocator, its compute stream and the kernels that it has loaded.

pub(crate) mod argument;
mod cache;
mod kernels;
mod launch;
mod program;
mod self_check_stamp;
mod staging;
mod tensor_map;
pub(crate) mod vendor;

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) use argument::{Argument, arguments};
use kernels::Kernels;
pub(crate) use launch::{Arch, COUNTERS, Grid, Limits, TILE, WARPGROUP, WGMMA_M, counters, records, rows_bytes};
pub(crate) use program::{Program, Source, source};
pub use self_check_stamp::SelfCheckStamp;
use staging::Staging;
pub(crate) use tensor_map::{head_tensor_map, matrix_tensor_map, ragged_tensor_map};
use vendor::{Blas, Card, Context};
pub use vendor::{Event, Stream, Vendor};
pub(crate) use vendor::{Fp8Scales, Matmul, MatmulInput, PinnedBuffer};

use crate::device::pool::{Block, Pool};
use crate::device::timeline::Timeline;
use crate::{Error, Result, Tensor, lock};

/// A library that a GPU needs.
#[derive(Debug)]
#[non_exhaustive]
pub struct Library {
    /// The library's name, for messages.
    pub name: &'static str,
    /// The library's version, or why it cannot be used.
    pub version: Result<String>,
}

/// A handle to one GPU.
///
/// Ops run on its compute stream, and a dropped tensor's memory goes to the next op there at once. So work on
/// another stream must keep its tensors alive until the compute stream has been made to wait for it.
#[derive(Clone)]
pub struct Gpu(Arc<State>);

struct State {
    name: String,
    architecture: String,
    total_memory: u64,
    limits: Limits,
    /// Set once the GPU's MXFP8 GEMMs have passed their check.
    trusts_mxfp8: OnceLock<()>,
    /// The address of the [`counters`].
    counters: u64,
    /// The number of SMs that GEMMs leave free.
    spare_sms: AtomicUsize,
    pool: Mutex<Pool>,
    staging: Mutex<Staging>,
    kernels: Mutex<Kernels>,
    blas: Mutex<Blas>,
    timeline: Timeline,
    stream: Stream,
    /// A stream for copies to the host that must not wait for all of the compute stream.
    downloads: Stream,
    context: Arc<Context>,
}

impl Gpu {
    /// The number of this vendor's GPUs that this process sees. It is an error if the driver is missing.
    pub fn count(vendor: Vendor) -> Result<usize> {
        vendor::count(vendor)
    }

    pub(super) fn spare_sms(&self) -> &AtomicUsize {
        &self.0.spare_sms
    }

    pub(crate) fn open(vendor: Vendor, ordinal: usize) -> Result<Self> {
        let context = Context::open(vendor, ordinal)?;
        context.bind()?;
        let Card { architecture, limits } = Card::of(&context)?;
        let total = context.total_memory()?;
        let requested = (COUNTERS * size_of::<i32>()) as u64;
        let counters = context.allocate(requested)?.ok_or(Error::OutOfMemory { requested, held: 0, total })?;
        let stream = Stream::new(&context)?;
        stream.zero(counters, requested as usize)?;
        Ok(Self(Arc::new(State {
            name: context.name()?,
            total_memory: total,
            spare_sms: AtomicUsize::new(0),
            counters,
            limits,
            trusts_mxfp8: OnceLock::new(),
            pool: Mutex::default(),
            staging: Mutex::default(),
            kernels: Mutex::new(Kernels::new(&context, &architecture)?),
            blas: Mutex::new(Blas::new(&limits)?),
            timeline: Timeline::default(),
            stream,
            downloads: Stream::new(&context)?,
            architecture,
            context,
        })))
    }

    /// Opens a GPU that runs only the portable kernels, even if it could run Hopper's.
    #[cfg(test)]
    pub(crate) fn open_portable(ordinal: usize) -> Result<Self> {
        Self::open_with(ordinal, |limits| Limits { arch: Arch::Sm80, ..limits })
    }

    /// Opens an NVIDIA GPU that claims other limits than its own.
    #[cfg(test)]
    pub(crate) fn open_with(ordinal: usize, claimed: impl FnOnce(Limits) -> Limits) -> Result<Self> {
        let mut gpu = Self::open(Vendor::Nvidia, ordinal)?;
        let state = Arc::get_mut(&mut gpu.0).unwrap();
        state.limits = claimed(state.limits);
        Ok(gpu)
    }

    /// The GPU's vendor.
    pub fn vendor(&self) -> Vendor {
        self.0.context.vendor()
    }

    /// The compiler's name for the GPU's architecture, such as `sm_90a` or `gfx942`.
    pub fn architecture(&self) -> &str {
        &self.0.architecture
    }

    /// The stream that ops run on.
    pub fn stream(&self) -> &Stream {
        &self.0.stream
    }

    /// Creates another stream, for work that overlaps the ops.
    pub fn new_stream(&self) -> Result<Stream> {
        Stream::new(&self.0.context)
    }

    /// Makes this the calling thread's current GPU, as libraries such as NCCL expect.
    pub fn bind_to_thread(&self) -> Result<()> {
        self.0.context.bind().map(drop)
    }

    /// The identifier that tells this GPU, or this MIG slice of it, from every other.
    pub fn uuid(&self) -> Result<[u8; 16]> {
        self.0.context.uuid()
    }

    /// Whether another thread is compiling or loading a kernel just now.
    pub fn is_compiling(&self) -> bool {
        self.0.kernels.try_lock().is_err()
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn name(&self) -> &str {
        &self.0.name
    }

    pub(crate) fn limits(&self) -> Limits {
        Limits { mxfp8: self.0.trusts_mxfp8.get().is_some(), ..self.0.limits }
    }

    pub(crate) fn enable_mxfp8(&self, check: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.0.limits.mxfp8 && !self.limits().mxfp8 {
            check()?;
            self.0.trusts_mxfp8.get_or_init(|| ());
        }
        Ok(())
    }

    pub(crate) fn total_memory(&self) -> u64 {
        self.0.total_memory
    }

    /// The bytes that tensors could take just now: what the caching allocator holds, and what nobody does.
    pub fn available_memory(&self) -> Result<u64> {
        Ok(self.0.context.free_memory()? + lock(&self.0.pool).held())
    }

    pub(crate) fn peak_memory(&self) -> u64 {
        lock(&self.0.pool).peak()
    }

    pub(crate) fn reset_peak_memory(&self) -> Result<()> {
        let mut pool = lock(&self.0.pool);
        self.0.release(&mut pool).map(|()| pool.reset_peak())
    }

    pub(crate) fn start_step(&self) {
        lock(&self.0.pool).start_step();
    }

    pub(crate) fn defragment(&self) -> Result<()> {
        lock(&self.0.pool).merge_if_grown(|addresses, bytes| {
            self.0.stream.synchronize()?;
            addresses.into_iter().try_for_each(|address| self.0.context.free(address))?;
            self.0.context.allocate(bytes)
        })
    }

    pub(crate) fn peak_flops(&self) -> Option<f64> {
        vendor::peak_flops(self.name())
    }

    pub(crate) fn allocate(&self, bytes: usize) -> Result<Block> {
        let mut pool = lock(&self.0.pool);
        let take = |pool: &mut Pool| {
            let held = pool.held();
            let total = self.total_memory();
            pool.take(bytes, |requested| {
                self.0.context.allocate(requested)?.ok_or(Error::OutOfMemory { requested, held, total })
            })
        };
        match take(&mut pool) {
            Err(Error::OutOfMemory { .. }) => self.0.release(&mut pool).and_then(|()| take(&mut pool)),
            result => result,
        }
    }

    pub(crate) fn free(&self, block: Block) {
        lock(&self.0.pool).give_back(block);
    }

    pub(crate) fn pinned(&self, bytes: usize) -> Result<PinnedBuffer> {
        PinnedBuffer::new(&self.0.context, bytes)
    }

    pub(crate) fn upload(&self, bytes: &[u8], address: u64) -> Result<()> {
        lock(&self.0.staging).upload(&self.0.context, self.stream(), bytes, address)
    }

    /// Copies from the device as soon as the compute stream has passed `event`, and blocks until then.
    pub(crate) fn download_after(&self, event: &Event, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.0.stream.flush()?;
        self.0.downloads.wait(event)?;
        self.0.downloads.download(address, bytes)
    }

    pub(crate) fn precompile(&self, programs: &[Program]) -> Result<()> {
        lock(&self.0.kernels).load(programs)
    }

    fn launch(
        &self,
        stream: Option<&Stream>,
        program: &Program,
        kernel: &'static str,
        grid: Grid,
        arguments: &[Argument],
    ) -> Result<()> {
        let function = lock(&self.0.kernels).function(program, kernel, grid.shared_bytes)?;
        // SAFETY: each op has checked its tensors' shapes, and tests check its arguments against the kernel's signature.
        let launch = |stream: &Stream| unsafe { stream.launch(function, grid, arguments) };
        stream.map_or_else(|| self.timed(|| kernel.into(), || launch(self.stream())), launch)
    }

    pub(crate) fn matmul(&self, matmul: &Matmul, workspace: &Tensor) -> Result<()> {
        self.bind_to_thread()?;
        let name = || format!("{} {:?} {:?}", matmul.name, matmul.a.values.shape(), matmul.b.values.shape());
        self.timed(name, || lock(&self.0.blas).matmul(self.stream(), matmul, workspace))
    }

    pub(crate) fn timeline(&self) -> &Timeline {
        &self.0.timeline
    }
}

impl State {
    /// Returns the caching allocator's free blocks to the driver.
    fn release(&self, pool: &mut Pool) -> Result<()> {
        self.stream.synchronize()?;
        pool.drain().into_iter().try_for_each(|address| self.context.free(address))
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // Tensors hold the device, so every block is free by now. A failure here has been reported by an earlier call.
        let _ = self.release(&mut lock(&self.pool)).and_then(|()| self.context.free(self.counters));
    }
}
