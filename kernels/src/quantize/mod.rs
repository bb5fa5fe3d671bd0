//! Quantizing a matrix to FP8 or MXFP8, along the axis that a GEMM sums over (K).

mod buffer;
mod cpu;
mod element;
mod fp8_shard;
mod gathered;
mod gpu;
mod matrix;
mod messages;
mod output;
mod packing;
mod rounding;
mod scales;
mod source;
mod tensor;
#[cfg(test)]
mod tests;
mod transpose;

pub use self::buffer::{Fp8Reader, OutputBuffer, Written};
pub(crate) use self::fp8_shard::FP8_SHARD_HEADER;
pub use self::fp8_shard::Fp8Shard;
pub use self::gathered::Fp8Rows;
pub(crate) use self::gpu::{FP8_HEADER, fp8_defines};
pub(crate) use self::matrix::{Encoding, Fp8Matrix};
pub(crate) use self::output::OUTPUT_HEADER;
pub use self::output::Output;
pub use self::packing::{MatrixShard, Packing, Sharing};
use self::scales::ScaleLayout;
pub use self::source::Source;
pub use self::tensor::QuantizedTensor;
pub use self::transpose::transpose_bytes;
pub use crate::device::dtype::Element;
use crate::validate::Check;
use crate::{DType, Device, Result, Tensor};

/// The number of consecutive values that share a scale in MXFP8.
const BLOCK: usize = 32;

/// Where a tensor's scales come from. Each scale is the least power of two under which its amax does not saturate.
#[derive(Clone)]
#[non_exhaustive]
pub enum Scaling {
    /// MXFP8: each block of 32 consecutive values along K has its own scale.
    Mx,
    /// Current scaling: one scale, from the tensor's own amax. Finding that takes a pass of its own.
    Current,
    /// Delayed scaling: one scale, from the amax in this one f32. Values beyond its [reach](Element::reach) saturate.
    Delayed(Tensor),
}

/// How a tensor is quantized.
#[derive(Clone)]
pub struct Quantizer {
    /// The FP8 format. Under one scale for the tensor, its variant [on](Element::on) the device is used.
    pub element: Element,
    /// The scales by which values are divided first.
    pub scaling: Scaling,
    /// The running amax of this step: one f32, which quantizing raises to the tensor's amax, or to infinity by a NaN.
    pub seen: Option<Tensor>,
}

/// One run of the quantize kernel over a matrix.
#[derive(Clone, Copy)]
struct Pass<'a> {
    x: &'a Source,
    element: Element,
    /// Whether each MXFP8 block has a scale. Otherwise the one scale comes from the amax in `expected`.
    by_blocks: bool,
    expected: Option<&'a Tensor>,
    /// The row-wise and the transposed copy, if they are wanted.
    copies: [Option<&'a Fp8Matrix>; 2],
    seen: Option<&'a Tensor>,
}

impl Quantizer {
    /// Whether Hopper's own GEMM runs on `device`, and can read and write this format.
    pub fn has_hopper_kernels(&self, device: &Device) -> bool {
        !self.is_by_blocks() && matrix::has_hopper_fp8(device)
    }

    /// Whether `device` has GEMMs for this format. If not, it simulates them through bf16, with the same result.
    fn is_native(&self, device: &Device) -> bool {
        if self.is_by_blocks() { device.multiplies_mxfp8() } else { device.multiplies_fp8() }
    }

    /// Quantizes `x` in one pass, to a copy for each entry of `transposed`. The copies hold FP8 bytes if `as_bytes`,
    /// and else the dequantized values.
    pub(crate) fn copies<const N: usize>(
        &self,
        x: &Source,
        transposed: [bool; N],
        as_bytes: bool,
    ) -> Result<[Fp8Matrix; N]> {
        self.copies_in(ScaleLayout::on(x.device()), x, transposed, as_bytes)
    }

    fn copies_in<const N: usize>(
        &self,
        layout: ScaleLayout,
        x: &Source,
        transposed: [bool; N],
        as_bytes: bool,
    ) -> Result<[Fp8Matrix; N]> {
        let [rows, cols] = x.shape();
        let element = as_bytes.then_some(self.element_on(x.device()));
        let copies = transposed.iter().map(|&transposed| {
            let shape = if transposed { [cols, rows] } else { [rows, cols] };
            Fp8Matrix::allocate(x.device(), shape, element, self.is_by_blocks().then_some(layout))
        });
        let copies = copies.collect::<Result<Vec<_>>>()?;
        let find = |kind| transposed.iter().position(|&transposed| transposed == kind).map(|index| &copies[index]);
        self.fill(x, [false, true].map(find))?;
        Ok(std::array::from_fn(|index| copies[index].clone()))
    }

    /// Makes both copies in bf16. The row-wise one overwrites `x`, which must be [disposable](Source::is_disposable).
    fn copies_over(&self, x: &Source) -> Result<[Fp8Matrix; 2]> {
        let [rows, cols] = x.shape();
        let rowwise = Fp8Matrix { values: x.x.clone(), encoding: None };
        let copies = [rowwise, Fp8Matrix::allocate(x.device(), [cols, rows], None, None)?];
        self.fill(x, copies.each_ref().map(Some)).map(|()| copies)
    }

    fn fill(&self, x: &Source, copies: [Option<&Fp8Matrix>; 2]) -> Result<()> {
        let check = Check::new("quantize", &x.x);
        x.check(&check)?;
        self.check(&check)?;
        let by_blocks = self.is_by_blocks();
        let x = if by_blocks { &x.for_blocks()? } else { x };
        let element = self.element_on(x.device());
        let expected = self.expected(x)?;
        Pass { x, element, by_blocks, expected: expected.as_ref(), copies, seen: self.seen.as_ref() }.run()
    }

    fn element_on(&self, device: &Device) -> Element {
        if self.is_by_blocks() { self.element } else { self.element.on(device) }
    }

    pub(crate) fn check(&self, check: &Check) -> Result<()> {
        if let Scaling::Delayed(expected) = &self.scaling {
            check.parameter("the expected amax", expected, 1)?;
        }
        self.seen.iter().try_for_each(|seen| check.parameter("seen", seen, 1).map(drop))
    }

    fn is_by_blocks(&self) -> bool {
        matches!(self.scaling, Scaling::Mx)
    }

    fn expected(&self, x: &Source) -> Result<Option<Tensor>> {
        match &self.scaling {
            Scaling::Mx => Ok(None),
            Scaling::Delayed(amax) => Ok(Some(amax.clone())),
            Scaling::Current => {
                let amax = Tensor::zeros(x.device(), DType::F32, 1, 1)?;
                Pass::measuring(x, self.element, &amax).run().map(|()| Some(amax))
            }
        }
    }
}

impl<'a> Pass<'a> {
    fn measuring(x: &'a Source, element: Element, amax: &'a Tensor) -> Self {
        Self { x, element, by_blocks: false, expected: None, copies: [None; 2], seen: Some(amax) }
    }

    fn run(self) -> Result<()> {
        match self.x.device() {
            _ if self.x.shape().contains(&0) => Ok(()),
            Device::Cpu(_) => cpu::run(self),
            _ => gpu::run(self),
        }
    }
}
