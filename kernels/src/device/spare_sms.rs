//! Leaving some SMs out of GEMMs, for a collective that runs beside them.
//!
//! A GEMM's blocks hold their SMs until it ends. A collective that finds none free cannot start, and one that has
//! started makes a GEMM of one block for each SM take two waves.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::Device;

/// A guard: while it lives, its device's GEMMs leave SMs free.
#[must_use = "it must live until the GEMMs are launched"]
pub struct SpareSms {
    device: Device,
    before: usize,
}

impl Device {
    /// Makes GEMMs leave `count` SMs free, and at most a quarter of them, until the guard is dropped. That may change
    /// their rounding, so `count` must not depend on timing.
    pub fn leave_sms(&self, count: usize) -> SpareSms {
        let count = count.min(self.limits().sms / 4);
        let before = self.spare().map_or(0, |spare| spare.swap(count, Ordering::Relaxed));
        SpareSms { device: self.clone(), before }
    }

    /// The number of SMs that GEMMs leave free.
    pub fn spare_sms(&self) -> usize {
        self.spare().map_or(0, |spare| spare.load(Ordering::Relaxed))
    }

    /// The number of SMs that a GEMM may take.
    pub(crate) fn gemm_sms(&self) -> usize {
        self.limits().sms - self.spare_sms()
    }

    /// How many times longer a GEMM's FLOPs take than on all SMs.
    pub(crate) fn gemm_slowdown(&self) -> f64 {
        self.limits().sms as f64 / self.gemm_sms() as f64
    }

    fn spare(&self) -> Option<&AtomicUsize> {
        match self {
            Self::Cpu(_) => None,
            Self::Gpu(gpu) => Some(gpu.spare_sms()),
            Self::Meta(meta) => Some(&meta.spare_sms),
        }
    }
}

impl Drop for SpareSms {
    fn drop(&mut self) {
        self.device.spare().inspect(|spare| spare.store(self.before, Ordering::Relaxed));
    }
}
