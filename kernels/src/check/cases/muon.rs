//! The kernels of a Muon update.

use crate::check::random::Random;
use crate::gemm::BatchedGemm;
use crate::{DType, Device, Result, Tensor, ops};

/// Updates two matrices of 32 × 64, with one cubic step in place of the iteration.
pub(super) fn update(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let grad = random.f32(1, 4096, |x| x)?;
    let master = random.f32(1, 4096, |x| x)?;
    let average = random.f32(1, 4096, |x| x)?;
    let direction = random.bf16(1, 4096)?;
    let weights = random.bf16(1, 4096)?;
    let norm_squared = &Tensor::from_f32(device, DType::F32, 1, 1, &[4.0])?;
    let muon = ops::Muon { momentum: 0.95, clip: 1.0, norm_squared };
    muon.advance(&grad, &average, Some(&direction))?;
    ops::normalize_rows(&direction.reshape(2, 2048)?)?;
    let x = direction.reshape(64, 64)?;
    let gram = BatchedGemm { transposed: [false, true], ..BatchedGemm::new(2, &x, &x) }.compute()?;
    let next = BatchedGemm { alpha: -8.0, addend: Some((1.5, &x)), ..BatchedGemm::new(2, &gram, &x) }.compute()?;
    muon.apply([0.9, 8.0], &next.reshape(1, 4096)?, &master, Some(&weights))?;
    Ok(vec![average, gram, next, master, weights])
}
