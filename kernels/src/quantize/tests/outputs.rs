//! Ops that quantize their own results, against the quantize kernel.

use super::*;
use crate::check::cases::outputs::{ROWS, WRITERS, Writer};
use crate::check::random::Random;
use crate::ops;

/// The number of columns on each side of an op's own, which the quantize kernel must fill in.
const MARGIN: usize = 16;

/// How an op's result is written.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Plain,
    Fp8,
    Both,
}

/// For each output: both copies with their scales, and the amax that was seen. Then the op's unquantized results.
fn results(device: &Device, writer: Writer, quantizer: &Quantizer, form: Form) -> Result<[Vec<Vec<u8>>; 2]> {
    let mut outputs = Vec::new();
    writer(device, &mut |width| {
        let all = width + 2 * MARGIN;
        let quantizer = Quantizer { seen: Some(Tensor::zeros(device, DType::F32, 1, 1)?), ..quantizer.clone() };
        let reader = Fp8Reader::new(device, quantizer.clone(), [ROWS, all], form == Form::Both);
        let mut buffer = OutputBuffer::new(device, DType::Bf16, [ROWS, all], reader.filter(|_| form != Form::Plain));
        let margin = Random::new(device).weight(ROWS, MARGIN)?;
        ops::copy(&margin, &buffer.tensor(0..MARGIN)?)?;
        ops::copy(&margin, &buffer.tensor(all - MARGIN..all)?)?;
        buffer.output(MARGIN..MARGIN + width, false).inspect(|_| outputs.push((buffer, quantizer)))
    })?;
    let mut quantized = Vec::new();
    let mut plain = Vec::new();
    for (mut buffer, quantizer) in outputs {
        let written = buffer.finish()?;
        assert_eq!(written.quantized.is_some(), form != Form::Plain);
        let whole = written.plain()?;
        let x =
            written.quantized.unwrap_or_else(|| QuantizedTensor::new(whole.clone(), quantizer.clone())).written()?;
        quantized.extend([bytes(&x.copy(false)?)?, bytes(&x.copy(true)?)?].concat());
        quantized.push(quantizer.seen.unwrap().read_raw()?);
        plain.push(whole.read_raw()?);
    }
    Ok([quantized, plain])
}

fn an_op_writes_the_bytes_of_the_quantize_kernel(device: &Device) -> Result<()> {
    // The second scale clips the largest values.
    let delayed = |amax| Tensor::from_f32(device, DType::F32, 1, 1, &[amax]).map(Scaling::Delayed);
    for scaling in [delayed(300.0)?, delayed(0.5)?, Scaling::Current] {
        for (name, element, writer) in WRITERS {
            let quantizer = Quantizer { element, scaling: scaling.clone(), seen: None };
            let want = results(device, writer, &quantizer, Form::Plain)?;
            assert!(results(device, writer, &quantizer, Form::Both)? == want, "{name}, in both forms");
            assert!(results(device, writer, &quantizer, Form::Fp8)?[0] == want[0], "{name}, in FP8 alone");
        }
    }
    Ok(())
}

#[test]
fn cpu_outputs() -> Result<()> {
    an_op_writes_the_bytes_of_the_quantize_kernel(&Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_bf16_outputs() -> Result<()> {
    an_op_writes_the_bytes_of_the_quantize_kernel(&Device::gpu(0)?)
}

crate::testing::waves::on_wide_waves!(an_op_writes_the_bytes_of_the_quantize_kernel);
