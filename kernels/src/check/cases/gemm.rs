//! The GEMMs and their epilogues, in bf16, FP8 and MXFP8.

use super::{TOKENS, gradient_of, ids};
use crate::check::head::Head;
use crate::check::random::Random;
use crate::gemm::{Activated, Gemm, HeadLoss};
use crate::ops::{self, Activation, MlpActivation, Permutation};
use crate::quantize::{Element, MatrixShard, Packing, QuantizedTensor, Quantizer, Scaling, Sharing, Source};
use crate::{DType, Device, Error, Result, Tensor, padded};

pub(super) const GELU: MlpActivation = MlpActivation { function: Activation::GeluTanh, gated: false };
pub(super) const RELU_SQUARED: MlpActivation = MlpActivation { function: Activation::ReluSquared, gated: false };

fn measuring(element: Element) -> Quantizer {
    Quantizer { element, scaling: Scaling::Current, seen: None }
}

pub(super) fn linear(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let x = random.bf16(TOKENS, 48)?;
    let weight = random.bf16(80, 48)?;
    let dy = random.bf16(TOKENS, 80)?;
    // compute-sanitizer mistakes cuBLASLt's bf16 results on Hopper for unwritten memory. So dx starts as zeros, as does
    // the block that the allocator will give to y.
    let dx = Tensor::zeros(device, DType::Bf16, TOKENS, 48)?;
    let dweight = gradient_of(&weight)?;
    drop(Tensor::zeros(device, DType::Bf16, TOKENS, 80)?);
    Gemm::input_grad(&dy, &weight).store(&dx)?;
    Gemm::input_grad(&dy, &weight).add_to(&dx)?;
    // Running it twice checks that the gradient is accumulated, not overwritten.
    (0..2).try_for_each(|_| Gemm::weight_grad(&dy, &x).add_to(&dweight))?;
    Ok(vec![Gemm::forward(&x, &weight).compute(DType::Bf16)?, dx, dweight])
}

pub(super) fn quantized_linear(device: &Device, scaling: Scaling, gradients: Element) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let forward = Element::E4M3;
    let mut operand = |rows, cols, element| {
        let quantizer = Quantizer { element, scaling: scaling.clone(), seen: None };
        QuantizedTensor::new(random.bf16(rows, cols)?, quantizer).written()
    };
    let x = operand(TOKENS, 48, forward)?;
    let weight = operand(80, 48, forward)?;
    let dy = operand(TOKENS, 80, gradients)?;
    let y = Tensor::zeros(device, DType::Bf16, TOKENS, 80)?;
    let dx = Tensor::zeros(device, DType::Bf16, TOKENS, 48)?;
    let dweight = Tensor::zeros(device, DType::F32, 80, 48)?;
    Gemm::forward(&x, &weight).store(&y)?;
    Gemm::input_grad(&dy, &weight).store(&dx)?;
    (0..2).try_for_each(|_| Gemm::weight_grad(&dy, &x).add_to(&dweight))?;
    drop(Tensor::zeros(device, DType::Bf16, TOKENS, 80)?);
    Ok(vec![Gemm::forward(&x, &weight).plus(None, &y)?, y, dx, dweight])
}

pub(super) fn packed_weights(device: &Device) -> Result<Vec<Tensor>> {
    let weight = Random::new(device).bf16(1, 48 * 48)?;
    let square = |sharing: Sharing| {
        let packing = Packing { shape: [48, 48], sharing };
        let own = MatrixShard { first: 0, values: &weight };
        let scales = Tensor::zeros(device, sharing.scale_type(), 1, packing.scales())?;
        let bytes = Tensor::empty(device, DType::U8, 1, weight.len())?;
        let y = Tensor::zeros(device, DType::Bf16, 48, 48)?;
        packing.measure(own, &scales)?;
        packing.encode(own, &scales, &bytes)?;
        let operand = packing.operand(&bytes.reshape(48, 48)?, &scales)?;
        Gemm::forward(&operand, &operand).store(&y)?;
        Gemm::input_grad(&operand, &operand).add_to(&y).map(|()| y)
    };
    [Sharing::RowBlocks, Sharing::ColumnBlocks].into_iter().map(square).collect()
}

pub(super) fn head(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let op = ops::CrossEntropy::new(600, Some(0.5));
    let x = random.bf16(TOKENS, 48)?;
    let weight = random.weight(padded(op.vocab), 48)?;
    let dx = Tensor::zeros(device, DType::Bf16, TOKENS, 48)?;
    let dweight = gradient_of(&weight)?;
    let targets = Tensor::from_i32(device, &ids(op.vocab))?;
    let total = Tensor::zeros(device, DType::F32, 1, 1)?;
    Head { x: &x, weight: &weight, dx: &dx, dweight: &dweight }.cross_entropy(op, &targets, &total)?;
    Ok(vec![dx, dweight, total])
}

pub(super) fn epilogues(device: &Device, activation: MlpActivation, hidden: usize) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let both = activation.parts() * 144;
    let x = random.bf16(TOKENS, hidden)?;
    let weight = random.weight(both, hidden)?;
    let bias = (!activation.gated).then(|| random.f32(1, both, |x| x)).transpose()?;
    let (z, y) = Gemm::forward(&x, &weight).activate(bias.as_ref(), activation, None)?;
    let dbias = bias.as_ref().map(gradient_of).transpose()?;
    let down = random.weight(hidden, 144)?;
    let (dz, _) =
        Gemm::input_grad(&x, &down).weighted_activation_grad(activation, None, dbias.as_ref(), z.clone(), None)?;
    let biased = Tensor::zeros(device, DType::Bf16, TOKENS, both)?;
    Gemm::forward(&x, &weight).store_with_bias(Some(&random.f32(1, both, |x| x)?), &biased)?;
    let sum = bias.map(|bias| Gemm::forward(&x, &weight).plus(Some(&bias), &z)).transpose()?;
    Ok([z, y.into_plain()?, dz.into_plain()?, biased].into_iter().chain(dbias).chain(sum).collect())
}

/// The quantize kernel computes an activation and its gradient.
pub(super) fn quantized_activations(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let z = random.bf16(TOKENS, 160)?;
    let dy = random.bf16(TOKENS, 80)?;
    let weights = random.f32(TOKENS, 1, |x| x)?;
    let dweights = MlpActivation::SWIGLU.weights_grad(&z, &dy)?;
    let y = Source::activation(MlpActivation::SWIGLU, z.clone()).weighted(Some(&weights));
    let dz = Source::activation_grad(MlpActivation::SWIGLU, z, dy);
    let y = QuantizedTensor::new(y, measuring(Element::E4M3));
    let dz = QuantizedTensor::new(dz, measuring(Element::E5M2));
    let out = Tensor::zeros(device, DType::F32, 160, 80)?;
    Gemm::weight_grad(&dz, &y).add_to(&out).map(|()| vec![out, dweights])
}

/// All six GEMMs of an MLP, or of three experts.
pub(super) fn fp8_mlp(device: &Device, has_experts: bool) -> Result<Vec<Tensor>> {
    const HIDDEN: usize = 144;
    const WIDTH: usize = 80;
    let sorted = Permutation::of_counts(device, &[37, 0, TOKENS - 37])?;
    let groups = has_experts.then(|| sorted.groups());
    let experts = if has_experts { 3 } else { 1 };
    let mut random = Random::new(device);
    let x = random.bf16(TOKENS, HIDDEN)?;
    let x = if has_experts { Source::permuted(sorted.clone(), x) } else { x.into() };
    let x = QuantizedTensor::new(x, measuring(Element::E4M3));
    let dy = QuantizedTensor::new(random.bf16(TOKENS, HIDDEN)?, measuring(Element::E5M2));
    let [up, down] = [random.weight(experts * 2 * WIDTH, HIDDEN)?, random.weight(experts * HIDDEN, WIDTH)?];
    let [dup, ddown] = [gradient_of(&up)?, gradient_of(&down)?];
    let [up, down] = [up, down].map(|weight| QuantizedTensor::new(weight, measuring(Element::E4M3)));
    let quantized = |result| match result {
        Activated::Quantized(tensor) => Ok(*tensor),
        Activated::Plain(_) => Err(Error::argument("gemm", "the epilogue did not quantize")),
    };

    let gemm = Gemm::forward(&x, &up).grouped(groups, 2 * WIDTH);
    let weights = has_experts.then(|| random.f32(TOKENS, 1, |x| x)).transpose()?;
    let weights = weights.as_ref();
    let (z, inner) = gemm.weighted_activate(None, MlpActivation::SWIGLU, weights, Some(measuring(Element::E4M3)))?;
    let inner = quantized(inner)?;
    let y = Tensor::zeros(device, DType::Bf16, TOKENS, HIDDEN)?;
    Gemm::forward(&inner, &down).grouped(groups, HIDDEN).store(&y)?;
    let gemm = Gemm::input_grad(&dy, &down).grouped(groups, HIDDEN);
    let (dz, dweights) =
        gemm.weighted_activation_grad(MlpActivation::SWIGLU, weights, None, z.clone(), Some(measuring(Element::E5M2)))?;
    let dz = quantized(dz)?;
    Gemm::weight_grad(&dy, &inner).grouped(groups, HIDDEN).add_to(&ddown)?;
    Gemm::weight_grad(&dz, &x).grouped(groups, 2 * WIDTH).add_to(&dup)?;
    let dx = Tensor::zeros(device, DType::Bf16, TOKENS, HIDDEN)?;
    Gemm::input_grad(&dz, &up).grouped(groups, 2 * WIDTH).store(&dx)?;
    Ok([z, y, dx, dup, ddown].into_iter().chain(dweights).collect())
}

/// An FP8 head in evaluation and in training. Devices round the logits' gradient differently, so all weights have
/// one sign, and those errors average out of `dx`.
pub(super) fn fp8_head(device: &Device) -> Result<Vec<Tensor>> {
    const VOCAB: usize = 1000;
    let mut random = Random::new(device);
    let x = random.bf16(TOKENS, 48)?;
    let weight = Tensor::zeros(device, DType::Bf16, padded(VOCAB), 48)?;
    ops::copy(&random.f32(VOCAB, 48, |x| x.abs() / 8.0)?, &weight.rows(0..VOCAB)?)?;
    let dx = Tensor::zeros(device, DType::Bf16, TOKENS, 48)?;
    let head = Head { x: &x, weight: &weight, dx: &dx, dweight: &gradient_of(&weight)? };
    let targets = Tensor::from_i32(device, &ids(VOCAB))?;
    let total = Tensor::zeros(device, DType::F32, 1, 1)?;
    let run = |gradient_scale| {
        let cross_entropy = ops::CrossEntropy::new(VOCAB, gradient_scale);
        let loss = HeadLoss {
            cross_entropy,
            first_class: None,
            targets: &targets,
            total: &total,
            teacher: None,
            quantized: None,
        };
        head.run_in_fp8(loss, 0.5, |lse| Ok(lse.clone()))
    };
    let at_targets = run(Some(0.5))?;
    run(None)?;
    Ok(vec![at_targets, dx, total])
}
