//! The three products in eight bits. Each factor is quantized along the summed axis, so a tensor has two copies.

use super::Product;
use crate::quantize::{Factor, Quantizer, Source};
use crate::validate::Check;
use crate::{Error, Result, Tensor};

/// An input, a weight or an output's gradient, as quantized products read it.
#[derive(Clone)]
pub struct Operand {
    shape: [usize; 2],
    /// The copies that exist: along the rows, and transposed.
    copies: [Option<Factor>; 2],
    /// What any other is made from, for as long as a product needs it.
    source: Option<(Source, Quantizer)>,
}

impl Operand {
    /// Nothing is quantized yet.
    pub fn new(x: impl Into<Source>, quantizer: Quantizer) -> Self {
        let x = x.into();
        Self { shape: x.shape(), copies: [None, None], source: Some((x, quantizer)) }
    }

    /// Writes both copies in one pass, and lets go of the source.
    pub fn written(self) -> Result<Self> {
        let Some((x, quantizer)) = &self.source else { return Ok(self) };
        Self::of_copies(x, quantizer, quantizer.is_native(x.device()))
    }

    /// The same, if that takes no more memory than making each copy for its product.
    pub fn written_if_free(self) -> Result<Self> {
        match &self.source {
            _ if self.is_compact() => self.written(),
            Some((x, quantizer)) if x.is_disposable() => {
                Ok(Self { shape: self.shape, copies: quantizer.copies_over(x)?.map(Some), source: None })
            }
            _ => Ok(self),
        }
    }

    pub(crate) fn of_copies(x: &Source, quantizer: &Quantizer, coded: bool) -> Result<Self> {
        Ok(Self { shape: x.shape(), copies: quantizer.copies(x, [false, true], coded)?.map(Some), source: None })
    }

    /// Whether a copy takes one byte for each value, so that both together are no larger than the source.
    pub fn is_compact(&self) -> bool {
        let is_coded = self.copies.iter().flatten().all(|copy| copy.code.is_some());
        self.source.as_ref().map_or(is_coded, |(x, quantizer)| quantizer.is_native(x.device()))
    }

    /// Keeps only what [`quantized_weight_grad`] reads.
    pub fn for_weight_grad(mut self) -> Self {
        self.copies[0] = None;
        self
    }

    /// That of the source.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    fn factor(&self, op: &'static str, transposed: bool) -> Result<Factor> {
        match (&self.copies[usize::from(transposed)], &self.source) {
            (Some(copy), _) => Ok(copy.clone()),
            (_, Some((x, quantizer))) => {
                quantizer.copies(x, [transposed], quantizer.is_native(x.device())).map(|[copy]| copy)
            }
            _ => Err(Error::argument(op, "an operand lacks the copy that this product reads")),
        }
    }
}

/// Sets `y = x weightᵀ`.
pub fn quantized_linear(x: &Operand, weight: &Operand, y: &Tensor) -> Result<()> {
    let name = "quantized_linear";
    Check::new(name, y).activation("y", y, [x.shape[0], weight.shape[0]])?;
    multiply(name, [(x, false), (weight, false)], y, false)
}

/// Sets `dx = dy weight`.
pub fn quantized_input_grad(dy: &Operand, weight: &Operand, dx: &Tensor) -> Result<()> {
    let name = "quantized_input_grad";
    Check::new(name, dx).activation("dx", dx, [dy.shape[0], weight.shape[1]])?;
    multiply(name, [(dy, false), (weight, true)], dx, false)
}

/// Adds `dyᵀ x` to `dweight`.
pub fn quantized_weight_grad(dy: &Operand, x: &Operand, dweight: &Tensor) -> Result<()> {
    let name = "quantized_weight_grad";
    Check::new(name, dweight).sums("dweight", dweight, [dy.shape[1], x.shape[1]])?;
    multiply(name, [(dy, true), (x, true)], dweight, true)
}

/// `a bᵀ`, the one form that FP8 tensor cores take, of operands that are each transposed or not.
fn multiply(name: &'static str, operands: [(&Operand, bool); 2], out: &Tensor, accumulate: bool) -> Result<()> {
    let depths = operands.map(|(operand, transposed)| operand.shape[usize::from(!transposed)]);
    let [a, b] = operands.map(|(operand, transposed)| operand.factor(name, transposed));
    let (a, b) = (a?, b?);
    let is_near = [&a, &b].iter().all(|factor| out.device().shares_memory_with(factor.values.device()));
    Check::new(name, out).that(depths[0] == depths[1] && a.code.is_some() == b.code.is_some() && is_near, || {
        format!("{:?} and {:?} cannot be multiplied into {out:?}", a.values, b.values)
    })?;
    if a.values.height() == out.height() {
        return multiply_factors(name, [&a, &b], out, accumulate);
    }
    // Tokens were padded for the tensor cores. A weight's rows need no more padding, so nothing is added to here.
    let taller = Tensor::empty(out.device(), out.dtype(), a.values.height(), out.width())?;
    multiply_factors(name, [&a, &b], &taller, false)?;
    crate::ops::copy(&taller.rows(0..out.height())?, out)
}

fn multiply_factors(name: &'static str, [a, b]: [&Factor; 2], out: &Tensor, accumulate: bool) -> Result<()> {
    let product = Product { transpose_b: true, accumulate, ..Product::new(name, &a.values, &b.values, out) };
    if out.device().is_cpu() {
        return Product { a: &a.decoded()?, b: &b.decoded()?, ..product }.run();
    }
    Product { codes: [a.code.as_ref(), b.code.as_ref()], ..product }.run()
}
