//! Devices, tensors and the fused ops of primus-rt: Rust on the CPU, CUDA C++ compiled at first use on a GPU.
//!
//! This crate is a part of `primus-rt`. Only what that crate re-exports is kept stable between releases.

mod check;
mod device;
mod error;
pub mod gemm;
pub mod ops;
pub mod optim;
pub mod quantize;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod toolchains;
mod validate;

pub use check::bench;
pub use check::self_check::{KernelCheck, self_check};
pub use device::dtype::{DType, padded};
pub use device::gpu::{Event, Gpu, Library, SelfCheckStamp, Stream, Vendor};
pub use device::host_snapshot::{Fence, HostSnapshot};
pub use device::meta::{Card, Meta, Usage};
pub use device::nvtx_range::NvtxRange;
pub use device::spare_sms::SpareSms;
pub use device::tensor::Tensor;
pub use device::timeline::{Interval, KernelTime};
pub use device::transfer::Download;
pub use device::{Cpu, Device};
pub use error::{Error, Result};

/// Locks bookkeeping that stays consistent even if another thread panicked while holding it.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
