//! Which device a rank computes on.

use primus_rt_kernels::{Device, Error, Gpu, Vendor};
use primus_rt_runtime::{Config, DeviceChoice};

/// Formats the choice of a device as the user would write it, for messages.
type Spelling = fn(device: &str) -> String;

pub(crate) fn config_key(device: &str) -> String {
    format!("train.device = \"{device}\"")
}

/// The vendor that `choice` insists on.
fn vendor_of(choice: DeviceChoice) -> Option<Vendor> {
    Vendor::ALL.into_iter().find(|&vendor| [DeviceChoice::Cuda, DeviceChoice::Rocm][vendor] == choice)
}

/// How many GPUs `choice` may use. Zero means the CPU, which `cuda` and `rocm` never fall back on.
pub(crate) fn usable_gpus(choice: DeviceChoice, spell: Spelling) -> Result<usize, Error> {
    let Some(vendor) = vendor_of(choice) else {
        return if choice == DeviceChoice::Cpu { Ok(0) } else { any_gpus(Gpu::count, spell) };
    };
    let chosen = spell(["cuda", "rocm"][vendor]);
    let cpu = spell("cpu");
    let (gpu, tool) = [("GPU", "nvidia-smi"), ("AMD GPU", "rocminfo")][vendor];
    let fault = match Gpu::count(vendor) {
        Ok(0) => format!("no {gpu} is visible; check {} and {tool}, or use {cpu}", vendor.visibility_variables()),
        Ok(count) => return Ok(count),
        Err(error) => format!("{error}; or use {cpu}"),
    };
    Err(Error::Unavailable(format!("{chosen}: {fault}")))
}

/// Counts the GPUs of the first vendor that has any.
///
/// A driver that fails is refused, since a job on a faulty host would otherwise spend its whole time on the CPU.
fn any_gpus(count: impl Fn(Vendor) -> Result<usize, Error>, spell: Spelling) -> Result<usize, Error> {
    let mut faults = Vec::new();
    for vendor in Vendor::ALL {
        match count(vendor) {
            Ok(0) | Err(Error::MissingLibrary { .. }) => {}
            Ok(count) => return Ok(count),
            Err(error) => faults.push(error),
        }
    }
    if let Some(error) = faults.iter().find(|error| matches!(error, Error::Vendor { .. })) {
        let cpu = spell("cpu");
        return Err(Error::Unavailable(format!("the GPU's driver does not start: {error}; repair it, or use {cpu}")));
    }
    faults.iter().for_each(|error| tracing::warn!("using the CPU, because the GPU cannot be used: {error}"));
    Ok(0)
}

/// Opens one of the GPUs that [`usable_gpus`] counts.
pub(crate) fn open_gpu(choice: DeviceChoice, ordinal: usize) -> Result<Device, Error> {
    vendor_of(choice).map_or_else(|| Device::gpu(ordinal), |vendor| Device::gpu_of(vendor, ordinal))
}

/// The device of a job of one rank: the first GPU that `choice` may use, or else the CPU.
pub(crate) fn open_device(choice: DeviceChoice, spell: Spelling) -> Result<Device, Error> {
    if usable_gpus(choice, spell)? > 0 { open_gpu(choice, 0) } else { Ok(Device::cpu()) }
}

/// The device on which one rank runs `config`.
pub fn device_of(config: &Config) -> Result<Device, Error> {
    open_device(config.device(), config_key)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn broken_driver() -> Error {
        Error::Vendor { call: "cuInit", status: "CUDA_ERROR_SYSTEM_NOT_READY".into() }
    }

    #[test]
    fn auto_takes_the_cpu_without_a_usable_gpu_but_not_for_a_broken_driver() {
        let with_amd = |amd: fn() -> Result<usize, Error>| {
            any_gpus(|vendor| if vendor == Vendor::Amd { amd() } else { Err(broken_driver()) }, config_key)
        };
        let refusal = with_amd(|| Ok(0)).unwrap_err();
        assert!(matches!(&refusal, Error::Unavailable(text) if text.contains("cuInit") && text.contains("\"cpu\"")));
        assert_eq!(with_amd(|| Ok(8)).unwrap(), 8);
        assert_eq!(any_gpus(|_| Ok(0), config_key).unwrap(), 0);
        assert_eq!(any_gpus(|_| Err(Error::Unavailable("a desktop's graphics".into())), config_key).unwrap(), 0);
    }
}
