//! Which device a rank computes on.

use primus_rt_kernels::{Device, Error, Gpu};
use primus_rt_runtime::DeviceChoice;

/// How many GPUs `choice` may use. None means the CPU, which `cuda` never falls back on.
pub(crate) fn usable_gpus(choice: DeviceChoice) -> Result<usize, Error> {
    if choice == DeviceChoice::Cpu {
        return Ok(0);
    }
    let way_out = "or set train.device = \"cpu\"";
    match (Gpu::count(), choice == DeviceChoice::Auto) {
        (Ok(0), false) => Err(Error::Unavailable(format!(
            "train.device = \"cuda\": no GPU is visible; check CUDA_VISIBLE_DEVICES and nvidia-smi, {way_out}"
        ))),
        (Ok(count), _) => Ok(count),
        (Err(error), false) => Err(Error::Unavailable(format!("train.device = \"cuda\": {error}; {way_out}"))),
        (Err(Error::MissingLibrary { .. }), true) => Ok(0),
        (Err(error), true) => {
            tracing::warn!("using the CPU, because the GPU driver does not start: {error}");
            Ok(0)
        }
    }
}

/// The device of a job of one rank: the first GPU that `choice` may use, or else the CPU.
pub fn open_device(choice: DeviceChoice) -> Result<Device, Error> {
    if usable_gpus(choice)? > 0 { Device::gpu(0) } else { Ok(Device::cpu()) }
}
