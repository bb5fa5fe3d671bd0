//! The ops whose kernels can write their results in FP8.

use super::gradient_of;
use crate::check::random::Random;
use crate::gemm::Gemm;
use crate::ops::{Activation, CausalConv, ConvGrads, Gate, Norm, NormGrads, Rope, Sequences};
use crate::quantize::{Element, Fp8Reader, Output, OutputBuffer, QuantizedTensor, Quantizer, Scaling};
use crate::{DType, Device, Error, Result, Tensor};

/// Runs an op on seeded inputs. It asks for each of its outputs, of [`ROWS`] rows, by its width.
pub(crate) type Writer = fn(&Device, &mut dyn FnMut(usize) -> Result<Output>) -> Result<()>;

pub(crate) const ROWS: usize = 112;

/// Each op, with the format in which a model has it write.
pub(crate) const WRITERS: [(&str, Element, Writer); 7] = [
    ("a norm of a sum", Element::E4M3, add_norm),
    ("a norm's backward", Element::E5M2, |device, output| norm_backward(device, false, output)),
    ("a gated norm's backward", Element::E5M2, |device, output| norm_backward(device, true, output)),
    ("QK-norm's backward", Element::E5M2, |device, output| rope_backward(device, true, output)),
    ("RoPE's backward", Element::E5M2, |device, output| rope_backward(device, false, output)),
    ("a convolution's backward", Element::E5M2, |device, output| conv_backward(device, false, output)),
    ("a gated convolution's backward", Element::E5M2, |device, output| conv_backward(device, true, output)),
];

/// Each output of each op, times a weight.
pub(super) fn multiplied(device: &Device) -> Result<Vec<Tensor>> {
    let no_fp8 = || Error::argument("self_check", "an op's output is not in FP8");
    let expected = Tensor::from_f32(device, DType::F32, 1, 1, &[100.0])?;
    let mut results = Vec::new();
    for (_, element, writer) in WRITERS.into_iter().filter(|_| device.multiplies_fp8()) {
        let quantizer = Quantizer { element, scaling: Scaling::Delayed(expected.clone()), seen: None };
        let mut buffers = Vec::new();
        writer(device, &mut |width| {
            let reader = Fp8Reader::new(device, quantizer.clone(), [ROWS, width], false);
            let mut buffer = OutputBuffer::new(device, DType::Bf16, [ROWS, width], reader);
            buffer.output(0..width, false).inspect(|_| buffers.push(buffer))
        })?;
        for mut buffer in buffers {
            let x = buffer.finish()?.quantized.ok_or_else(no_fp8)?;
            let weight = Random::new(device).bf16(48, x.shape()[1])?;
            let weight = QuantizedTensor::new(weight, Quantizer { element: Element::E4M3, ..quantizer.clone() });
            let y = Tensor::zeros(device, DType::Bf16, ROWS, 48)?;
            Gemm::forward(&x, &weight).store(&y)?;
            results.push(y);
        }
    }
    Ok(results)
}

fn sequences(device: &Device) -> Result<Sequences> {
    Sequences::new(device, ROWS / 2, &[0..37, 0..19, 0..3, 0..53].into_iter().flatten().collect::<Vec<_>>())
}

fn rms_norm(weight: &Tensor) -> Norm<'_> {
    let width = weight.len();
    Norm { weight, weight_offset: 0.0, factor: 1.0, width, stored: width, eps: 1e-6, bias: None, gate: None }
}

fn add_norm(device: &Device, output: &mut dyn FnMut(usize) -> Result<Output>) -> Result<()> {
    let mut random = Random::new(device);
    let weight = random.f32(1, 592, |x| x)?;
    rms_norm(&weight).forward_to(&random.bf16(ROWS, 592)?, Some(&random.bf16(ROWS, 592)?), &output(592)?).map(drop)
}

fn norm_backward(device: &Device, gated: bool, output: &mut dyn FnMut(usize) -> Result<Output>) -> Result<()> {
    let mut random = Random::new(device);
    let weight = random.f32(1, if gated { 48 } else { 144 }, |x| x)?;
    let other = &random.bf16(ROWS, 144)?;
    let gate = gated.then_some(Gate { z: other, activation: Activation::Silu, before_norm: false });
    let dz = gated.then(|| output(144)).transpose()?;
    let grads = NormGrads {
        dy: &random.bf16(ROWS, 144)?,
        bypass: (!gated).then_some(other),
        dx: &output(144)?,
        dz: dz.as_ref(),
        dweight: &gradient_of(&weight)?,
        dbias: None,
    };
    Norm { gate, ..rms_norm(&weight) }.backward(&random.bf16(ROWS, 144)?, &grads)
}

fn rope_backward(device: &Device, normed: bool, output: &mut dyn FnMut(usize) -> Result<Output>) -> Result<()> {
    let mut random = Random::new(device);
    let frequencies = &random.f32(1, 24, f32::abs)?;
    let rope =
        Rope { frequencies, stored: 48, first: 0, interleaved: false, scale: 1.0, sequences: &sequences(device)? };
    let dy = &random.bf16(ROWS, 96)?;
    let dx = &output(96)?;
    if !normed {
        return rope.backward(dy, dx);
    }
    let weight = random.f32(1, 48, |x| x)?;
    let grads = NormGrads { dy, bypass: None, dx, dz: None, dweight: &gradient_of(&weight)?, dbias: None };
    rms_norm(&weight).backward_rotated(&random.bf16(ROWS, 96)?, &rope, &grads)
}

fn conv_backward(device: &Device, gated: bool, output: &mut dyn FnMut(usize) -> Result<Output>) -> Result<()> {
    let mut random = Random::new(device);
    let x = random.bf16(ROWS, if gated { 96 } else { 48 })?;
    let weight = random.f32(48, 4, |x| x)?;
    let gate = gated.then(|| random.bf16(ROWS, 48)).transpose()?;
    let dgate = gated.then(|| output(48)).transpose()?;
    let dweight = gradient_of(&weight)?;
    let dx = &output(x.width())?;
    let grads = ConvGrads { dx, dhistory: None, dweight: Some(&dweight), dbias: None, dgate: dgate.as_ref() };
    let sequences = &sequences(device)?;
    let conv = CausalConv { weight: Some(&weight), bias: None, sequences, history: None, gate: gate.as_ref() };
    conv.backward(&x, &random.bf16(ROWS, 48)?, &grads)
}
