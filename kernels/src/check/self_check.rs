//! The self-check: whether a device computes what the CPU does.

use super::cases;
use crate::{Device, Error, Result, Tensor};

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
    /// Whether the op was left out, because its heads are too large for this GPU. A model with such heads is refused.
    pub is_skipped: bool,
}

impl KernelCheck {
    /// Whether the op ran and matches the CPU within rounding error, or was skipped.
    pub fn passed(&self) -> bool {
        self.is_skipped || self.distance.as_ref().is_ok_and(|&distance| distance <= TOLERANCE)
    }

    /// The distance or the error, as a message.
    pub fn finding(&self) -> String {
        match &self.distance {
            Ok(distance) => format!("{distance:.1e} from the CPU"),
            Err(reason) if self.is_skipped => format!("skipped: {reason}"),
            Err(error) => error.to_string(),
        }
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
    // A meta device has every library, so only a kernel's shared memory can be unavailable there.
    let too_large = cases::ALL.map(|(_, case)| case(&stand_in).err().filter(|it| matches!(it, Error::Unavailable(_))));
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
    let check = |((name, case), too_large): (_, Option<Error>)| KernelCheck {
        name,
        is_skipped: too_large.is_some(),
        distance: too_large.map_or_else(|| worst(case), Err),
    };
    cases::ALL.into_iter().zip(too_large).map(check).collect()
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
    use crate::device::gpu::Limits;
    use crate::{Gpu, Meta};

    fn assert_passes(device: &Device) {
        let checks = self_check(device);
        println!("{checks:?}");
        assert_eq!(checks.iter().filter(|check| check.passed() && !check.is_skipped).count(), cases::ALL.len());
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
    fn a_card_with_99_kib_fits_every_case() {
        let meta = Device::Meta(Meta::new(Limits::H100.with_99_kib()));
        let too_large = cases::ALL.into_iter().filter(|(_, case)| case(&meta).is_err()).map(|(name, _)| name);
        assert_eq!(Vec::from_iter(too_large), [""; 0]);
        cases::attention(&meta, 256, 256).unwrap();
    }

    #[test]
    fn a_case_that_does_not_fit_is_skipped() {
        let checks =
            self_check(&Device::Meta(Meta::new(Limits { shared_bytes: 64 << 10, ..Limits::H100.with_99_kib() })));
        assert!(checks.iter().any(|check| check.name == "kda, heads of 128" && check.is_skipped && check.passed()));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_gpu_with_99_kib_passes() -> Result<()> {
        let device = &Device::Gpu(Gpu::open_with(0, Limits::with_99_kib)?);
        assert_passes(device);
        for (got, want) in cases::attention(device, 256, 256)?.iter().zip(&cases::attention(&Device::cpu(), 256, 256)?)
        {
            assert!(distance(got, want)? <= TOLERANCE);
        }
        Ok(())
    }

    #[test]
    fn a_device_that_computes_nothing_fails() {
        assert!(self_check(&Device::meta()).iter().all(|check| !check.passed()));
    }
}
