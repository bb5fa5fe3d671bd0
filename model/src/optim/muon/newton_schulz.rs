//! The Newton-Schulz iteration, which moves a matrix's singular values close to 1 and keeps its singular vectors.
//!
//! A step is `X ← aX + ZX`, with `Z = bR + cR²` and the Gram matrix `R = XXᵀ`. A tall matrix takes the transpose of that,
//! whose Gram matrix is the smaller one. Rows and columns of zeros stay zero and change nothing else, so matrices keep
//! their padding.

use primus_rt_kernels::gemm::BatchedGemm;
use primus_rt_kernels::{Tensor, ops, optim};

use crate::error::Result;

/// The coefficients and the number of steps of `torch.optim.Muon`.
const A: f32 = 3.4445;
const B: f32 = -4.7750;
const C: f32 = 2.0315;
const STEPS: usize = 5;

/// Orthogonalizes each of the `count` matrices that `x` stacks by rows. It overwrites `x`.
pub(super) fn orthogonalize(mut x: Tensor, count: usize) -> Result<Tensor> {
    let rows = x.height() / count;
    let is_tall = rows > x.width();
    // Two steps at once trade two GEMMs on X for three on its Gram matrix. Three at once would lose accuracy in bf16.
    let most_at_once = if rows.max(x.width()) > 2 * rows.min(x.width()) { 2 } else { 1 };
    optim::normalize_rows(&x.reshape(count, x.len() / count)?)?;
    for done in (0..STEPS).step_by(most_at_once) {
        let gram = BatchedGemm { transposed: [is_tall, !is_tall], ..BatchedGemm::new(count, &x, &x) }.compute()?;
        let (a, z) = match most_at_once.min(STEPS - done) {
            1 => (A, one_step(&gram, count)?),
            _ => (A * A, two_steps(&gram, count)?),
        };
        let factors = if is_tall { [&x, &z] } else { [&z, &x] };
        x = multiply_add(count, factors, a, &x)?;
    }
    Ok(x)
}

/// About the multiply-adds of one step on a matrix of this shape.
pub(super) fn cost([rows, columns]: [usize; 2]) -> u128 {
    let short = rows.min(columns) as u128;
    short * short * (2 * rows.max(columns) as u128 + short)
}

/// The `Z` of one step.
fn one_step(gram: &Tensor, count: usize) -> Result<Tensor> {
    Ok(BatchedGemm { alpha: C, addend: Some((B, gram)), ..BatchedGemm::new(count, gram, gram) }.compute()?)
}

/// The `Z` for which two steps are `X ← a²X + ZX`. The first one turns `R` into `(a + Z₁) R (a + Z₁)`.
fn two_steps(gram: &Tensor, count: usize) -> Result<Tensor> {
    let first = one_step(gram, count)?;
    let half = multiply_add(count, [gram, &first], A, gram)?;
    let second = one_step(&multiply_add(count, [&first, &half], A, &half)?, count)?;
    multiply_add(count, [&second, &first], A, &ops::sum(&first, &second)?)
}

/// `left right + beta addend`.
fn multiply_add(count: usize, [left, right]: [&Tensor; 2], beta: f32, addend: &Tensor) -> Result<Tensor> {
    Ok(BatchedGemm { addend: Some((beta, addend)), ..BatchedGemm::new(count, left, right) }.compute()?)
}
