//! Whether a device computes what the CPU does.

use crate::{Device, Result, Tensor, cases};

/// Twice what bf16 rounding explains.
const TOLERANCE: f64 = 2e-2;

/// How one op did on a device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelCheck {
    /// The op.
    pub name: &'static str,
    /// The worst relative L2 distance of any output or gradient from the CPU's. NaN if one was not finite.
    pub error: f64,
    /// Whether that is within rounding.
    pub passed: bool,
}

/// Runs every op forward and backward on `device`, in bf16, and compares the results with the CPU's.
///
/// On the CPU itself, that shows only that the ops run, repeat and stay finite.
pub fn self_check(device: &Device) -> Result<Vec<KernelCheck>> {
    let (cpu, stand_in) = (Device::cpu(), device.stand_in());
    cases::ALL.iter().try_for_each(|(_, case)| case(&stand_in).map(drop))?;
    device.precompile(&stand_in)?;
    let check = |&(name, case): &(&'static str, cases::Case)| {
        let mut error = 0.0;
        for (got, want) in case(device)?.iter().zip(&case(&cpu)?) {
            let distance = distance(got, want)?;
            if distance > error || distance.is_nan() {
                error = distance;
            }
        }
        Ok(KernelCheck { name, error, passed: error <= TOLERANCE })
    };
    cases::ALL.iter().map(check).collect()
}

pub(crate) fn distance(got: &Tensor, want: &Tensor) -> Result<f64> {
    let (got, want) = (got.to_f32()?, want.to_f32()?);
    let apart: f64 = got.iter().zip(&want).map(|(&got, &want)| f64::from(got - want).powi(2)).sum();
    Ok((apart / want.iter().map(|&want| f64::from(want).powi(2)).sum::<f64>()).sqrt())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_passes(device: &Device) {
        let checks = self_check(device).unwrap();
        println!("{checks:?}");
        assert_eq!(checks.iter().filter(|check| check.passed).count(), cases::ALL.len());
    }

    #[test]
    fn the_cpu_passes() {
        assert_passes(&Device::cpu());
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn the_gpu_passes() {
        assert_passes(&Device::gpu(0).unwrap());
    }

    #[test]
    fn a_device_that_computes_nothing_fails() {
        assert!(self_check(&Device::meta()).unwrap().iter().all(|check| !check.passed));
    }
}
