//! An RMSNorm over more channels than one tensor-parallel rank holds. Each pass stops once, for the ranks to all-reduce
//! their sums.

use super::{Check, Norm, NormGrads, cpu, gpu};
use crate::quantize::Output;
use crate::{DType, Result, Tensor};

/// An RMSNorm whose groups of channels are split across ranks. x is `[tokens, groups × stored]`.
///
/// Sums are dense f32 `[groups, tokens]`. The caller all-reduces them between the two calls of each pass.
#[derive(Clone, Copy)]
pub struct SplitNorm<'a> {
    /// The weight, with an element for each channel of x.
    pub weight: &'a Tensor,
    /// A constant added to the weight, as in [`Norm`].
    pub weight_offset: f32,
    /// The number of channels in a whole group, over all ranks and without padding.
    pub width: usize,
    /// The number of a group's channels on this rank, with zeros as padding: a multiple of 16.
    pub stored: usize,
    /// The epsilon that is added to the mean square.
    pub eps: f32,
}

impl SplitNorm<'_> {
    /// This rank's sums of `x²`.
    pub fn squares(&self, x: &Tensor) -> Result<Tensor> {
        self.sums(x, None)
    }

    /// Returns y.
    pub fn forward(&self, x: &Tensor, squares: &Tensor) -> Result<Tensor> {
        self.check(x, &[], &[squares])?;
        let forward = if x.device().is_cpu() { cpu::forward } else { gpu::forward };
        let y = x.empty_like()?;
        forward(&self.norm(), x, None, Some(squares), &Output::of(&y)).map(|_| y)
    }

    /// This rank's sums of `x ∘ dy ∘ (weight_offset + weight)`.
    pub fn products(&self, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        self.sums(x, Some(dy))
    }

    /// The backward, given the all-reduced [`squares`](Self::squares) and [`products`](Self::products). It overwrites
    /// `dx`, which must not share a buffer with `dy`, and adds to `dweight`.
    pub fn backward(&self, x: &Tensor, dy: &Tensor, sums: [&Tensor; 2], dx: &Tensor, dweight: &Tensor) -> Result<()> {
        self.check(x, &[("dy", Some(dy)), ("dx", Some(dx))], &sums)?.parameter("dweight", dweight, x.width())?;
        let backward = if x.device().is_cpu() { cpu::backward } else { gpu::backward };
        let dx = &Output::of(dx);
        backward(&self.norm(), x, &NormGrads { dy, bypass: None, dx, dz: None, dweight, dbias: None }, Some(sums))
    }

    fn sums(&self, x: &Tensor, dy: Option<&Tensor>) -> Result<Tensor> {
        self.check(x, &[("dy", dy)], &[])?;
        let sums = Tensor::empty(x.device(), DType::F32, x.width() / self.stored, x.height())?;
        let run = if x.device().is_cpu() { cpu::sums } else { gpu::sums };
        run(&self.norm(), x, dy, &sums).map(|()| sums)
    }

    fn norm(&self) -> Norm<'_> {
        let Self { weight, weight_offset, width, stored, eps } = *self;
        Norm { weight, weight_offset, factor: 1.0, width, stored, eps, bias: None, gate: None }
    }

    fn check<'x>(&self, x: &'x Tensor, others: &[(&str, Option<&Tensor>)], sums: &[&Tensor]) -> Result<Check<'x>> {
        let check = Norm { width: self.width.min(self.stored), ..self.norm() }.check(x, others)?;
        check.parameter("weight", self.weight, x.width())?;
        for sums in sums {
            check.dense("sums", sums, DType::F32, [x.width() / self.stored, x.height()])?;
        }
        Ok(check)
    }
}
