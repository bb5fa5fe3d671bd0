//! A batch of equal-sized GEMMs in one launch, through cuBLASLt or hipBLASLt.

use rayon::prelude::*;

use super::library::WORKSPACE_BYTES;
use crate::device::cpu::{Input, MatrixMut, Operand, Update, edit, matmul_in_parallel, read};
use crate::device::gpu::{Matmul, MatmulInput, records};
use crate::device::meta::{Cost, GemmKernel};
use crate::validate::Check;
use crate::{Result, Tensor};

/// `alpha op(a) op(b) + beta c` for each of `count` matrices, where `op` transposes a matrix or leaves it.
///
/// Every tensor is dense, and has its matrices stacked by rows. Sums are taken in f32, and rounded once.
#[derive(Clone, Copy)]
pub struct BatchedGemm<'a> {
    /// The number of matrices in each tensor.
    pub count: usize,
    /// `a` and `b`.
    pub factors: [&'a Tensor; 2],
    /// Whether the matrices of `a`, and those of `b`, are transposed.
    pub transposed: [bool; 2],
    /// The factor on the product.
    pub alpha: f32,
    /// `beta` and `c`, if there is such a term.
    pub addend: Option<(f32, &'a Tensor)>,
}

impl<'a> BatchedGemm<'a> {
    /// The plain products `a b` of `count` pairs of matrices.
    pub fn new(count: usize, a: &'a Tensor, b: &'a Tensor) -> Self {
        Self { count, factors: [a, b], transposed: [false; 2], alpha: 1.0, addend: None }
    }

    /// Returns the results, stacked by rows, in the dtype of the inputs.
    pub fn compute(self) -> Result<Tensor> {
        let [m, n, k] = self.sizes()?;
        let [a, b] = self.factors;
        let device = a.device();
        let out = Tensor::empty(device, a.dtype(), self.count * m, n)?;
        if device.is_cpu() {
            return self.on_cpu(&out).map(|()| out);
        }
        let workspace = records(device, 1, WORKSPACE_BYTES)?;
        let _cost = device.costs(|| Cost::Gemm {
            kernel: GemmKernel::Library,
            fp8: false,
            flops: 2.0 * (self.count * k) as f64 * m.next_multiple_of(64) as f64 * n.next_multiple_of(64) as f64,
            read: a.bytes() + b.bytes() + self.addend.map_or(0, |(_, c)| c.bytes()),
            written: out.bytes(),
        });
        let Some(gpu) = device.as_gpu() else { return Ok(out) };
        let [a, b] = [0, 1].map(|i| MatmulInput { values: self.factors[i], transposed: self.transposed[i], fp8: None });
        let Self { count, alpha, addend, .. } = self;
        gpu.matmul(
            &Matmul { name: "batched_gemm", a, b, out: &out, alpha, addend, count, fast_accumulation: false },
            &workspace,
        )?;
        Ok(out)
    }

    /// One GEMM's m, n and k, if the tensors agree.
    fn sizes(self) -> Result<[usize; 3]> {
        let check = Check::new("batched_gemm", self.factors[0]);
        for factor in self.factors {
            let is_batch = !factor.is_empty() && factor.is_dense() && factor.height().is_multiple_of(16 * self.count);
            check.that(is_batch, || format!("{factor:?} is not {} dense matrices of padded rows", self.count))?;
            check.activation("a factor", factor, factor.shape())?;
        }
        let [[m, k], [depth, n]] = [0, 1].map(|i| {
            let rows = self.factors[i].height() / self.count;
            let columns = self.factors[i].width();
            if self.transposed[i] { [columns, rows] } else { [rows, columns] }
        });
        check.that(k == depth, || format!("[{m}, {k}] cannot be multiplied by [{depth}, {n}]"))?;
        if let Some((_, c)) = self.addend {
            check.activation("c", c, [self.count * m, n])?.that(c.is_dense(), || format!("{c:?} is not dense"))?;
        }
        Ok([m, n, k])
    }

    fn on_cpu(self, out: &Tensor) -> Result<()> {
        let factors = [read(self.factors[0])?, read(self.factors[1])?];
        let addend = self.addend.map(|(beta, c)| read(c).map(|c| (beta, c))).transpose()?;
        let rows = out.height() / self.count;
        edit([out], |[mut out]| {
            let results: Vec<_> = (0..self.count).map(|_| out.split_off(rows)).collect();
            results.into_par_iter().enumerate().for_each(|(index, result)| {
                let [a, b] = [0, 1].map(|i| self.operand(&factors[i], self.transposed[i], index));
                let columns = result.shape()[1];
                let values = result.into_values();
                matmul_in_parallel(MatrixMut::dense(&mut *values, columns), Update::Set, a, b);
                values.iter_mut().for_each(|value| *value *= self.alpha);
                if let Some((beta, c)) = &addend {
                    let c = &c.values()[index * values.len()..];
                    values.iter_mut().zip(c).for_each(|(value, c)| *value += beta * c);
                }
            });
        })
    }

    /// The matrix `index` of a factor.
    fn operand<'b>(self, factor: &'b Input, transposed: bool, index: usize) -> Operand<'b> {
        let rows = factor.matrix().shape()[0] / self.count;
        let matrix = factor.matrix().rows(index * rows..(index + 1) * rows);
        if transposed { matrix.transposed() } else { matrix.plain() }
    }
}
