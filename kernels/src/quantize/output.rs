//! Where an op writes a result that FP8 GEMMs may read. Under a delayed scale the op's own kernel can quantize it.

use super::{Element, Fp8Matrix, Quantizer, Scaling, fp8_defines};
use crate::device::gpu::{Argument, Source, arguments, source};
use crate::validate::Check;
use crate::{DType, Error, Result, Tensor};

pub(crate) const OUTPUT_HEADER: Source = source!("output.cuh");
/// The most rows, and the widest stride, so that a kernel can count them in an `int`.
const LARGEST_SIDE: usize = 1 << 30;

/// The destination of an op's result: a tensor, FP8 bytes, or both. An [`OutputBuffer`](super::OutputBuffer) makes
/// those with bytes.
#[derive(Clone)]
pub struct Output {
    pub(super) plain: Option<Tensor>,
    /// The format that the kernel is compiled for. A step with no amax history has no bytes, but runs the same kernel.
    pub(super) element: Option<Element>,
    pub(super) fp8: Option<(Fp8Matrix, Quantizer)>,
}

impl Output {
    /// The destination that is only `tensor`.
    pub fn of(tensor: &Tensor) -> Self {
        Self { plain: Some(tensor.clone()), element: None, fp8: None }
    }

    /// The unquantized result. On the CPU there always is one.
    pub fn plain(&self) -> Result<&Tensor> {
        self.plain.as_ref().ok_or_else(|| Error::argument("output", "the result is written only in FP8"))
    }

    pub(crate) fn check(&self, check: &Check, name: &str, shape: [usize; 2]) -> Result<()> {
        check.activations(&[(name, self.plain.as_ref())], shape)?;
        let bytes = self.fp8.as_ref().map(|(bytes, _)| &bytes.values);
        for tensor in self.plain.iter().chain(bytes) {
            let fits = tensor.is_vectorized() && tensor.height().max(tensor.stride()) <= LARGEST_SIDE;
            check.that(fits, || format!("{name} is {tensor:?}: unaligned, or with a side above {LARGEST_SIDE}"))?;
        }
        let Some((bytes, quantizer)) = &self.fp8 else { return Ok(()) };
        check.typed(name, &bytes.values, DType::U8, shape)?;
        quantizer.check(check)
    }

    /// Writes any bytes from the unquantized result, as the CPU does after an op.
    pub(crate) fn quantize(&self) -> Result<()> {
        let Some((bytes, quantizer)) = &self.fp8 else { return Ok(()) };
        quantizer.fill(&self.plain()?.clone().into(), [Some(bytes), None])
    }

    /// The constants that `output.cuh` needs for a kernel's `outputs`, which must agree on their format.
    pub(crate) fn defines(outputs: [Option<&Self>; 2]) -> Result<Vec<(&'static str, usize)>> {
        let [first, second] = outputs.map(|output| output?.element);
        if first.zip(second).is_some_and(|(first, second)| first != second) {
            return Err(Error::argument("output", "one kernel cannot write two FP8 formats"));
        }
        let mask = usize::from(first.is_some()) | usize::from(second.is_some()) << 1;
        Ok([&[("FP8_OUTPUTS", mask)][..], &fp8_defines(first.or(second).unwrap_or(Element::E4M3))].concat())
    }

    /// The kernel's arguments for `OUTPUT_PARAMETERS`, which are all null without an `output`.
    pub(crate) fn arguments(output: Option<&Self>) -> [Argument; 5] {
        let plain = output.and_then(|output| output.plain.as_ref());
        let none = None::<&Tensor>;
        match output.and_then(|output| output.fp8.as_ref()) {
            Some((bytes, Quantizer { scaling: Scaling::Delayed(expected), seen, .. })) => {
                let scale = bytes.encoding.as_ref().map(|encoding| &encoding.scales);
                *arguments![plain, &bytes.values, expected, scale, seen.as_ref()]
            }
            _ => *arguments![plain, none, none, none, none],
        }
    }
}
