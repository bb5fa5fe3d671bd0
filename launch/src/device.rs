//! Which device a rank computes on.

use primus_rt_kernels::{Device, Error, Gpu};
use primus_rt_runtime::{Config, DeviceChoice};

/// How the user writes the choice of a device, for messages.
type Spelling = fn(device: &str) -> String;

pub(crate) fn config_key(device: &str) -> String {
    format!("train.device = \"{device}\"")
}

/// How many GPUs `choice` may use. None means the CPU, which `cuda` never falls back on.
pub(crate) fn usable_gpus(choice: DeviceChoice, spell: Spelling) -> Result<usize, Error> {
    if choice == DeviceChoice::Cpu {
        return Ok(0);
    }
    let (cuda, cpu) = (spell("cuda"), spell("cpu"));
    match (Gpu::count(), choice == DeviceChoice::Auto) {
        (Ok(0), false) => Err(Error::Unavailable(format!(
            "{cuda}: no GPU is visible; check CUDA_VISIBLE_DEVICES and nvidia-smi, or use {cpu}"
        ))),
        (Ok(count), _) => Ok(count),
        (Err(error), false) => Err(Error::Unavailable(format!("{cuda}: {error}; or use {cpu}"))),
        (Err(Error::MissingLibrary { .. }), true) => Ok(0),
        (Err(error), true) => {
            tracing::warn!("using the CPU, because the GPU driver does not start: {error}");
            Ok(0)
        }
    }
}

/// The device of a job of one rank: the first GPU that `choice` may use, or else the CPU.
pub(crate) fn open_device(choice: DeviceChoice, spell: Spelling) -> Result<Device, Error> {
    if usable_gpus(choice, spell)? > 0 { Device::gpu(0) } else { Ok(Device::cpu()) }
}

/// The device on which one rank runs `config`.
pub fn device_of(config: &Config) -> Result<Device, Error> {
    open_device(config.device(), config_key)
}
