//! Turns a [`Gemm`]'s operands into the checked matrices that a back end multiplies.

use super::{Gemm, Operand, Pass};
use crate::ops::Groups;
use crate::quantize::{Encoding, Fp8Matrix, QuantizedTensor};
use crate::validate::Check;
use crate::{DType, Device, Error, Result, Tensor};

/// The largest M, N or K, so that kernels can count rows and columns in an `int`.
const LARGEST_SIDE: usize = 1 << 30;

/// `out [m, n] = op(a) op(b)`, summed over `k` terms, where `op` transposes a matrix or leaves it.
pub(super) struct Inputs<'a> {
    pub pass: Pass,
    pub a: Input,
    pub b: Input,
    /// The experts' rows. They divide m, or in a weight's gradient k. The other two sizes are then those of one expert.
    pub groups: Option<&'a Groups>,
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

/// One matrix of [`Inputs`].
#[derive(Clone)]
pub(super) struct Input {
    pub values: Tensor,
    pub transposed: bool,
    /// The format and scales, if the values are FP8 bytes.
    pub encoding: Option<Encoding>,
}

impl<'a> Gemm<'a> {
    pub(super) fn inputs(self) -> Result<Inputs<'a>> {
        let [m, n, k] = self.sizes()?;
        let [a, b] = match (self.a, self.b) {
            (Operand::Plain(a), Operand::Plain(b)) => {
                Check::new(self.pass.name(), a).activation("a", a, a.shape())?.activation("b", b, b.shape())?;
                self.in_own_layout(a.clone(), b.clone())
            }
            (Operand::Quantized(a), Operand::Quantized(b)) if self.groups.is_some() && !a.has_hopper_kernels() => {
                self.rounded(a, b)?
            }
            (Operand::Quantized(a), Operand::Quantized(b)) => self.copies(a, b)?,
            _ => return Err(Error::argument(self.pass.name(), "only one operand is quantized")),
        };
        let check = Check::new(self.pass.name(), &a.values);
        let scaling = |input: &Input| input.encoding.as_ref().map(Encoding::is_by_blocks);
        let is_near = a.values.device().shares_memory_with(b.values.device());
        check.that(scaling(&a) == scaling(&b) && is_near, || {
            format!("{:?} cannot be multiplied by {:?}", a.values, b.values)
        })?;
        if let Some(Groups { offsets, .. }) = self.groups {
            check.dense("the offsets", offsets, DType::I32, offsets.shape())?;
        }
        Ok(Inputs { pass: self.pass, a, b, groups: self.groups, m, n, k })
    }

    /// m, n and k, if the operands' shapes agree.
    fn sizes(self) -> Result<[usize; 3]> {
        let Self { pass, outputs, groups, .. } = self;
        let [tokens, a_width] = self.a.shape();
        let [b_height, inputs] = self.b.shape();
        let holds_weights = match groups.map(Groups::experts) {
            Some(experts) => b_height.is_multiple_of(experts) && (1..=b_height / experts).contains(&outputs),
            None => b_height == outputs,
        };
        let (agree, sizes) = match pass {
            Pass::Forward => (a_width == inputs && holds_weights, [tokens, outputs, inputs]),
            Pass::InputGrad => (a_width == outputs && holds_weights, [tokens, inputs, outputs]),
            Pass::WeightGrad => (a_width == outputs && b_height == tokens, [outputs, inputs, tokens]),
        };
        let fits = [tokens, b_height, inputs, outputs].iter().all(|&side| side <= LARGEST_SIDE);
        if agree && fits && groups.is_none_or(|groups| groups.rows == tokens) {
            return Ok(sizes);
        }
        let fault = format!("{:?} and {:?} are no operands for {outputs} outputs", self.a.shape(), self.b.shape());
        Err(Error::argument(pass.name(), fault))
    }

    fn in_own_layout(self, a: Tensor, b: Tensor) -> [Input; 2] {
        [
            Input { values: a, transposed: self.pass == Pass::WeightGrad, encoding: None },
            Input { values: b, transposed: self.pass == Pass::Forward, encoding: None },
        ]
    }

    /// Simulates FP8 for a grouped GEMM that multiplies only bf16: each operand is rounded along the summed axis.
    fn rounded(self, a: &QuantizedTensor, b: &QuantizedTensor) -> Result<[Input; 2]> {
        Ok(match self.pass {
            Pass::Forward => self.in_own_layout(a.rounded_rowwise()?, b.rounded_rowwise()?),
            Pass::InputGrad => self.in_own_layout(a.rounded_rowwise()?, b.rounded_columnwise(None)?),
            Pass::WeightGrad => {
                self.in_own_layout(a.rounded_columnwise(self.groups)?, b.rounded_columnwise(self.groups)?)
            }
        })
    }

    /// The K-major FP8 copies of both operands. In a weight's gradient, Hopper's kernel may transpose one of them
    /// itself.
    fn copies(self, a: &QuantizedTensor, b: &QuantizedTensor) -> Result<[Input; 2]> {
        let [a_transposed, b_transposed] = match self.pass {
            Pass::Forward => [false, false],
            Pass::InputGrad => [false, true],
            Pass::WeightGrad if !a.needs_transpose => [false, true],
            Pass::WeightGrad if !b.needs_transpose => [true, false],
            Pass::WeightGrad => [self.groups.is_none(), true],
        };
        let input = |Fp8Matrix { values, encoding }, transposed| Input { values, transposed, encoding };
        Ok([
            input(a.copy(a_transposed)?, a_transposed != (self.pass == Pass::WeightGrad)),
            input(b.copy(b_transposed)?, b_transposed != (self.pass == Pass::Forward)),
        ])
    }
}

impl Pass {
    /// The GEMM's name in profiles and errors.
    pub(super) fn name(self) -> &'static str {
        ["linear", "linear_input_grad", "linear_weight_grad"][self as usize]
    }
}

impl Inputs<'_> {
    pub fn device(&self) -> &Device {
        self.a.values.device()
    }

    /// The dtype of activations that this GEMM writes.
    pub fn dtype(&self) -> DType {
        if self.is_fp8() { DType::Bf16 } else { self.a.values.dtype() }
    }

    pub fn is_fp8(&self) -> bool {
        self.a.encoding.is_some()
    }

    pub fn is_empty(&self) -> bool {
        [self.m, self.n, self.k].contains(&0)
    }

    /// Whether an FP8 operand is not K-major, which the vendors' libraries do not support.
    pub fn has_untransposed_fp8(&self) -> bool {
        self.is_fp8() && (self.a.transposed || !self.b.transposed)
    }

    pub fn experts(&self) -> usize {
        self.groups.map_or(1, Groups::experts)
    }

    pub fn bytes(&self) -> usize {
        self.a.values.bytes() + self.b.values.bytes()
    }

    pub fn check_out(&self, out: &Tensor, accumulate: bool) -> Result<()> {
        let check = Check::new(self.pass.name(), out);
        let is_near = out.device().shares_memory_with(self.device());
        check.that(is_near, || format!("{out:?} is not on {:?}", self.device()))?;
        if self.pass == Pass::WeightGrad {
            let pitch = if self.groups.is_some() { (out.height() / self.experts()).max(self.m) } else { self.m };
            return check.sums("dweight", out, [self.experts() * pitch, self.n]).map(drop);
        }
        check.that(self.groups.is_none() || !accumulate, || "a grouped GEMM cannot add to an activation".into())?;
        if out.dtype() == DType::F32 && self.dtype() != DType::F32 && self.groups.is_none() {
            return check.floats("the result", out, [self.m, self.n]).map(drop);
        }
        let dtype = self.dtype();
        check.that(out.dtype() == dtype, || format!("the result is {out:?}, but must be {dtype:?}"))?;
        check.activation("the result", out, [self.m, self.n]).map(drop)
    }
}
