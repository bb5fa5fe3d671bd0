//! Each element against a search through all its numbers.

use super::*;

/// Each element's bits of fraction, its bias, its largest number's byte, and the byte of NaN.
const FORMATS: [(Element, i32, i32, u8, u8); 4] = [
    (Element::E4M3, 3, 7, 0x7e, 0x7f),
    (Element::E5M2, 2, 15, 0x7b, 0x7f),
    (Element::E4M3Fnuz, 3, 8, 0x7f, 0x80),
    (Element::E5M2Fnuz, 2, 16, 0x7f, 0x80),
];
const SCALE: f32 = 1.0 / 1024.0;

fn every_bf16_becomes_the_nearest_number(device: &Device) -> Result<()> {
    let values: Vec<_> = (0..1 << 16).map(|bits| f32::from_bits(bits << 16)).collect();
    let x = Source::from(Tensor::from_f32(device, DType::Bf16, 256, 256, &values)?);
    for (element, fraction_bits, bias, largest, nan) in
        FORMATS.into_iter().filter(|format| format.0.on(device) == format.0)
    {
        let number = |byte: u8| {
            let exponent = i32::from(byte) >> fraction_bits;
            let fraction = i32::from(byte) % (1 << fraction_bits);
            let significand = fraction + (exponent.min(1) << fraction_bits);
            significand as f32 * 2f32.powi(exponent.max(1) - bias - fraction_bits) * SCALE
        };
        let numbers = Vec::from_iter((0..=largest).map(number));
        let top = number(largest);
        let nearest = |x: f32| {
            let distance = |byte: u8| (f64::from(numbers[usize::from(byte)]) - f64::from(x.abs().min(top))).abs();
            let byte = (0..=largest).min_by_key(|&byte| (distance(byte).to_bits(), byte % 2)).unwrap();
            let is_signed = x.is_sign_negative() && (byte > 0 || nan != 0x80);
            (byte | u8::from(is_signed) << 7, number(byte).copysign(x))
        };
        assert_eq!([top, top.next_up()].map(|amax| element.reach(amax)), [top, 2.0 * top], "{element:?}");

        let scaling = Scaling::Delayed(Tensor::from_f32(device, DType::F32, 1, 1, &[top])?);
        let quantizer = Quantizer { element, scaling, seen: None };
        let [coded] = quantizer.copies(&x, [false], true)?;
        let [exact] = quantizer.copies(&x, [false], false)?;
        for ((&x, byte), value) in values.iter().zip(coded.values.read_raw::<u8>()?).zip(exact.values.to_f32()?) {
            let decoded = element.decode(byte, SCALE);
            if x.is_finite() {
                assert!((byte, value) == nearest(x) && decoded == value, "{element:?}: {x} became {byte:#x}, {value}");
            } else {
                assert!(
                    byte == nan && value.is_nan() && decoded.is_nan(),
                    "{element:?}: {x} became {byte:#x}, {value}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn cpu_rounding() -> Result<()> {
    every_bf16_becomes_the_nearest_number(&Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_rounding() -> Result<()> {
    every_bf16_becomes_the_nearest_number(&Device::gpu(0)?)
}

crate::testing::waves::on_wide_waves!(every_bf16_becomes_the_nearest_number);
