//! AMD's code paths on an NVIDIA GPU, or on the emulator: `emulated_waves.cuh` stands in for the compiler's built-ins.

use super::Trial;
use crate::device::gpu::Limits;
use crate::{DType, Device, Gpu, Result};

/// A GPU with an MI300X's waves, shared memory and FP8 formats. cuBLASLt cannot multiply those, so the exact path does.
pub(crate) fn device() -> Device {
    let claimed = |own: Limits| Limits { vendor: own.vendor, sms: own.sms, fp8: false, ..Limits::MI300X };
    Device::Gpu(Gpu::open_with(0, claimed).unwrap())
}

pub(crate) fn run_cases<Case: Sync>(cases: &[(impl AsRef<str>, Case)], body: fn(&mut Trial, &Case) -> Result<()>) {
    super::run_cases(&device(), DType::Bf16, cases, body);
}

/// Declares a test that runs a check which takes a device and has no table of cases.
macro_rules! on_wide_waves {
    ($check:path) => {
        #[test]
        #[ignore = "needs a GPU"]
        fn gpu_wide_waves_too() -> $crate::Result<()> {
            $check(&$crate::testing::waves::device())
        }
    };
}
pub(crate) use on_wide_waves;
