//! The Newton-Schulz iteration, which moves a matrix's singular values close to 1 and keeps its singular vectors.
//!
//! Rows and columns of zeros stay zero and change nothing else, so matrices keep their padding.

use primus_rt_kernels::gemm::BatchedGemm;
use primus_rt_kernels::{Tensor, ops};

use crate::error::Result;

/// a, b and c of the step `X ← aX + (bA + cA²)X` with `A = XXᵀ`, and the number of steps: `torch.optim.Muon`'s.
const COEFFICIENTS: [f32; 3] = [3.4445, -4.7750, 2.0315];
const STEPS: usize = 5;

/// Orthogonalizes each of the `count` matrices that `x` stacks by rows. It overwrites `x`.
pub(super) fn orthogonalize(mut x: Tensor, count: usize) -> Result<Tensor> {
    let [a, b, c] = COEFFICIENTS;
    // A tall matrix takes the transpose of each step, whose Gram matrix is the smaller one.
    let is_tall = x.height() / count > x.width();
    ops::normalize_rows(&x.reshape(count, x.len() / count)?)?;
    for _ in 0..STEPS {
        let gram = BatchedGemm { transposed: [is_tall, !is_tall], ..BatchedGemm::new(count, &x, &x) }.compute()?;
        let square = BatchedGemm::new(count, &gram, &gram);
        let polynomial = BatchedGemm { alpha: c, addend: Some((b, &gram)), ..square }.compute()?;
        let [left, right] = if is_tall { [&x, &polynomial] } else { [&polynomial, &x] };
        x = BatchedGemm { addend: Some((a, &x)), ..BatchedGemm::new(count, left, right) }.compute()?;
    }
    Ok(x)
}

/// The multiply-adds of one step on a matrix of this shape.
pub(super) fn cost([rows, columns]: [usize; 2]) -> u128 {
    let short = rows.min(columns) as u128;
    short * short * (2 * rows.max(columns) as u128 + short)
}
