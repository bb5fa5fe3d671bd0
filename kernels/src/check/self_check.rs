//! The self-check: whether a device computes what the CPU does.

use super::cases;
use crate::{Device, Result, Tensor};

/// The largest relative error that passes: twice what bf16 rounding explains.
const TOLERANCE: f64 = 2e-2;

/// The result of checking one op on a device.
#[derive(Debug)]
#[non_exhaustive]
pub struct KernelCheck {
    /// The op's name.
    pub name: &'static str,
    /// The worst relative L2 distance of any output or gradient from the CPU's, or why the op did not run.
    /// NaN if one was not finite.
    pub distance: Result<f64>,
}

impl KernelCheck {
    /// Whether the op ran, and matches the CPU within rounding error.
    pub fn passed(&self) -> bool {
        self.distance.as_ref().is_ok_and(|&distance| distance <= TOLERANCE)
    }

    /// The distance or the error, as a message.
    pub fn finding(&self) -> String {
        self.distance.as_ref().map_or_else(ToString::to_string, |distance| format!("{distance:.1e} from the CPU"))
    }
}

/// Runs every op forward and backward on `device`, in bf16, and compares the results with the CPU's. MXFP8 takes the
/// path that training would take.
///
/// On the CPU itself, that shows only that the ops run, repeat and stay finite.
pub fn self_check(device: &Device) -> Vec<KernelCheck> {
    // If this fails, MXFP8 stays simulated through bf16. The errors dropped below recur when their op is checked.
    let _ = device.enable_mxfp8();
    let cpu = Device::cpu();
    let stand_in = device.to_meta();
    cases::ALL.iter().for_each(|(_, case)| drop(case(&stand_in)));
    let _ = device.precompile(&stand_in);
    let worst = |case: cases::Case| {
        let mut worst = 0.0;
        for (got, want) in case(device)?.iter().zip(&case(&cpu)?) {
            let distance = distance(got, want)?;
            if distance > worst || distance.is_nan() {
                worst = distance;
            }
        }
        Ok(worst)
    };
    cases::ALL.iter().map(|&(name, case)| KernelCheck { name, distance: worst(case) }).collect()
}

pub(crate) fn distance(got: &Tensor, want: &Tensor) -> Result<f64> {
    let got = got.to_f32()?;
    let want = want.to_f32()?;
    let apart: f64 = got.iter().zip(&want).map(|(&got, &want)| f64::from(got - want).powi(2)).sum();
    Ok((apart / want.iter().map(|&want| f64::from(want).powi(2)).sum::<f64>()).sqrt())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_passes(device: &Device) {
        let checks = self_check(device);
        println!("{checks:?}");
        assert_eq!(checks.iter().filter(|check| check.passed()).count(), cases::ALL.len());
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
        assert!(self_check(&Device::meta()).iter().all(|check| !check.passed()));
    }
}
