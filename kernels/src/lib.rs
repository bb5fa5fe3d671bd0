//! Devices, tensors and the fused ops of primus-rt: Rust on the CPU, CUDA C++ compiled at first use on a GPU.
//!
//! This crate is a part of `primus-rt`. Only what that crate re-exports is kept stable between releases.

mod cpu;
mod device;
mod dtype;
mod error;
mod gpu;
mod heap;
mod host_snapshot;
mod meta;
pub mod ops;
mod pool;
mod random;
mod storage;
mod tensor;
#[cfg(test)]
mod testing;
mod timeline;
#[cfg(test)]
mod toolchains;
mod transfer;

pub mod bench;
mod cases;
mod self_check;

pub use device::{Cpu, Device};
pub use dtype::{DType, padded};
pub use error::{Error, Result};
pub use gpu::{Event, Gpu, Library, SelfCheckStamp, Stream, Vendor};
pub use host_snapshot::{Fence, HostSnapshot};
pub use meta::{Card, Meta, Usage};
pub use self_check::{KernelCheck, self_check};
pub use tensor::Tensor;
pub use timeline::{Interval, KernelTime};

/// Locks bookkeeping that stays consistent even if another thread panicked while holding it.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
