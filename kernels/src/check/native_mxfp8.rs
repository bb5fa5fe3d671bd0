//! Checks a GPU's native MXFP8 GEMMs against the exact path through bf16, before training relies on them.

use crate::check::random::Random;
use crate::check::self_check::distance;
use crate::gemm::Gemm;
use crate::quantize::{Element, QuantizedTensor, Quantizer, Scaling};
use crate::{DType, Device, Error, Result, Tensor};

/// The numbers of tokens, inputs and outputs. Each spans several tiles of scales, and is no multiple of an MXFP8 block.
const SIZES: [usize; 3] = [301, 176, 144];
/// The relative error that another order of summation explains. Scales read in the wrong layout give far more.
const TOLERANCE: f64 = 3e-3;

impl Device {
    /// Turns on a GPU's MXFP8 GEMMs, if it has any and they match the exact path, which simulates MXFP8 through bf16.
    pub fn enable_mxfp8(&self) -> Result<()> {
        self.as_gpu().map_or(Ok(()), |gpu| gpu.enable_mxfp8(|| check_native_mxfp8(self)))
    }
}

/// Fails unless a linear layer's three GEMMs in MXFP8 match those through bf16. It waits for the device.
fn check_native_mxfp8(device: &Device) -> Result<()> {
    for (native, exact) in linear_gemms(device, true)?.iter().zip(&linear_gemms(device, false)?) {
        let error = distance(native, exact)?;
        if error.is_nan() || error > TOLERANCE {
            return Err(Error::Unavailable(format!("a GEMM is off by {error:.1e} of its size")));
        }
    }
    Ok(())
}

fn linear_gemms(device: &Device, coded: bool) -> Result<[Tensor; 3]> {
    let [tokens, inputs, outputs] = SIZES;
    let mut random = Random::new(device);
    let mut operand = |rows, cols| {
        // With a long tail, neighbouring blocks get different scales.
        let x = random.f32(rows, cols, |x| x.powi(3))?;
        let quantizer = Quantizer { element: Element::E4M3, scaling: Scaling::Mx, seen: None };
        let copies = quantizer.copies(&x.into(), [false, true], coded)?;
        Ok::<_, Error>(QuantizedTensor::of_copies([rows, cols], copies.map(Some)))
    };
    let x = operand(tokens, inputs)?;
    let weight = operand(outputs, inputs)?;
    let dy = operand(tokens, outputs)?;
    let [y, dx] = [outputs, inputs].map(|width| Tensor::zeros(device, DType::Bf16, tokens, width));
    let y = y?;
    let dx = dx?;
    let dweight = Tensor::zeros(device, DType::F32, outputs, inputs)?;
    Gemm::forward(&x, &weight).store(&y)?;
    Gemm::input_grad(&dy, &weight).store(&dx)?;
    // Running it twice checks that the gradient is accumulated, not overwritten.
    (0..2).try_for_each(|_| Gemm::weight_grad(&dy, &x).add_to(&dweight))?;
    Ok([y, dx, dweight])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cpu_passes_and_a_device_that_computes_nothing_fails() {
        check_native_mxfp8(&Device::cpu()).unwrap();
        assert!(check_native_mxfp8(&Device::meta()).is_err());
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn gpu_uses_native_mxfp8_only_after_passing() -> Result<()> {
        let device = Device::gpu(0)?;
        assert!(!device.multiplies_mxfp8());
        device.enable_mxfp8()?;
        // The emulator reads scales as NVIDIA documents them, though it stands for a GPU that cannot.
        let check = check_native_mxfp8(&device);
        let is_emulated = device.name() == "emulated GPU";
        assert_eq!(check.is_ok(), device.multiplies_mxfp8() || is_emulated, "{check:?}");
        // A refusal leaves the exact path working.
        assert!(linear_gemms(&device, false)?[0].to_f32()?.iter().any(|&y| y > 1.0));
        Ok(())
    }
}
