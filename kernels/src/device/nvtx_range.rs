//! NVTX ranges, by which Nsight shows the layer and pass that launched each kernel.

use std::marker::PhantomData;
use std::sync::LazyLock;

/// Whether the process runs under a profiler, which hands its library to NVTX in this variable.
pub(crate) static IS_PROFILED: LazyLock<bool> = LazyLock::new(|| std::env::var_os("NVTX_INJECTION64_PATH").is_some());

/// A named range of the calling thread's time, which ends when this value is dropped.
#[must_use = "the range ends when this is dropped"]
pub struct NvtxRange(PhantomData<*const ()>);

impl NvtxRange {
    /// Starts a range inside those that are open. Without a profiler there is none, and `name` is not called.
    pub fn start(name: impl FnOnce() -> String) -> Option<Self> {
        IS_PROFILED.then(|| {
            nvtx::range_push!("{}", name().replace('\0', " "));
            Self(PhantomData)
        })
    }
}

impl Drop for NvtxRange {
    fn drop(&mut self) {
        nvtx::range_pop!();
    }
}
