//! The kernels of an optimizer's step.

use super::gradient_of;
use crate::check::random::Random;
use crate::gemm::{BatchedGemm, Gemm};
use crate::optim::{AdamW, Moments, Muon, WeightCopy, normalize_rows, squared_norm};
use crate::quantize::{Fp8Shard, Packing, Sharing};
use crate::{DType, Device, Result, Tensor};

pub(super) fn adamw(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let grad = random.f32(1, 4096, |x| x)?;
    let master = random.f32(1, 4096, |x| x)?;
    let first = gradient_of(&grad)?;
    let second = gradient_of(&grad)?;
    let weights = random.bf16(1, 4096)?;
    let norm_squared = squared_norm(device, &[grad.columns(0..1000)?, grad.columns(1000..4096)?])?;
    let adamw = AdamW { lr: 0.5, betas: [0.9, 0.95], eps: 1e-8, weight_decay: 0.1, clip: 1.0, step: 1 };
    let state = Moments { master: &master, first: &first, second: &second };
    adamw.update(&grad, &norm_squared, &state, Some(&WeightCopy::Plain(weights.clone())))?;
    Ok(vec![norm_squared, master, first, second, weights])
}

/// Updates a matrix of 48 × 48 in FP8, by each rule, and multiplies it by itself.
pub(super) fn fp8_weights(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let len = 48 * 48;
    let grad = random.f32(1, len, |x| x)?;
    let master = random.f32(1, len, |x| x)?;
    let first = gradient_of(&grad)?;
    let second = gradient_of(&grad)?;
    let norm_squared = &Tensor::from_f32(device, DType::F32, 1, 1, &[4.0])?;
    let bytes = Tensor::empty(device, DType::U8, 1, len)?;
    let scales = Tensor::empty(device, DType::F32, 1, Fp8Shard::SCALE_PITCH)?;
    let shard = Fp8Shard::new(&bytes)?;
    let square = || {
        shard.measure(&[0, len], &scales)?;
        shard.rescale(&master, &[0, len], &scales)?;
        let operand = Packing { shape: [48, 48], sharing: Sharing::Whole }.operand(&bytes.reshape(48, 48)?, &scales)?;
        let y = Tensor::zeros(device, DType::Bf16, 48, 48)?;
        Gemm::forward(&operand, &operand).store(&y)?;
        Gemm::input_grad(&operand, &operand).add_to(&y).map(|()| y)
    };
    shard.write(&master)?;
    let loaded = square()?;
    let copy = WeightCopy::Fp8(shard.clone());
    let adamw = AdamW { lr: 0.125, betas: [0.9, 0.95], eps: 1e-8, weight_decay: 0.0, clip: 0.0, step: 1 };
    adamw.update(&grad, norm_squared, &Moments { master: &master, first: &first, second: &second }, Some(&copy))?;
    let stepped = square()?;
    Muon { momentum: 0.95, clip: 0.0, norm_squared }.apply([1.0, 4.0], &random.bf16(1, len)?, &master, Some(&copy))?;
    Ok(vec![loaded, stepped, square()?])
}

/// Updates two square matrices, with one cubic step in place of the iteration.
pub(super) fn muon(device: &Device) -> Result<Vec<Tensor>> {
    // With sides of 32, initcheck does not see all that cuBLASLt writes.
    const SIDE: usize = 64;
    const LEN: usize = 2 * SIDE * SIDE;
    let mut random = Random::new(device);
    let grad = random.f32(1, LEN, |x| x)?;
    let master = random.f32(1, LEN, |x| x)?;
    let average = random.f32(1, LEN, |x| x)?;
    let direction = random.bf16(1, LEN)?;
    let weights = random.bf16(1, LEN)?;
    let norm_squared = &Tensor::from_f32(device, DType::F32, 1, 1, &[4.0])?;
    let muon = Muon { momentum: 0.95, clip: 1.0, norm_squared };
    muon.advance(&grad, &average, Some(&direction))?;
    normalize_rows(&direction.reshape(2, LEN / 2)?)?;
    let x = direction.reshape(2 * SIDE, SIDE)?;
    let gram = BatchedGemm { transposed: [false, true], ..BatchedGemm::new(2, &x, &x) }.compute()?;
    let next = BatchedGemm { alpha: -8.0, addend: Some((1.5, &x)), ..BatchedGemm::new(2, &gram, &x) }.compute()?;
    muon.apply([0.9, 8.0], &next.reshape(1, LEN)?, &master, Some(&WeightCopy::Plain(weights.clone())))?;
    Ok(vec![average, gram, next, master, weights])
}
