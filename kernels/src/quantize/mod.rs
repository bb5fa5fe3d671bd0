//! Quantizing a matrix to eight bits, along the axis that a product sums over.

mod cpu;
mod element;
mod gpu;
mod packing;
mod rounding;
mod scales;
mod source;
#[cfg(test)]
mod tests;

pub use self::element::Rule;
pub use self::packing::{Packing, Sharing, Stretch};
use self::scales::ScaleLayout;
pub use self::source::Source;
pub(crate) use self::source::{Normed, Producer, Softmax};
pub use crate::device::dtype::Element;
use crate::validate::Check;
use crate::{DType, Device, Result, Tensor, padded};

/// The neighbours that share a scale in MXFP8.
const BLOCK: usize = 32;

/// Where scales come from.
#[derive(Clone)]
#[non_exhaustive]
pub enum Scaling {
    /// MXFP8: each 32 neighbours along the summed axis have their own.
    Blocks(Rule),
    /// One for the tensor, from its largest magnitude. Finding that takes a pass of its own.
    Measured,
    /// One for the tensor, from the magnitude in this one f32. Values beyond its [reach](Element::reach) are clipped.
    Expected(Tensor),
}

/// How a tensor is quantized.
#[derive(Clone)]
pub struct Quantizer {
    /// What each value becomes. Under one scale for the tensor, that is its variant [on](Element::on) the device.
    pub element: Element,
    /// What it is divided by first.
    pub scaling: Scaling,
    /// One f32, which is raised to the tensor's largest magnitude, or to infinity by a NaN.
    pub seen: Option<Tensor>,
}

/// A quantized matrix whose rows run along the summed axis, padded with zeros.
#[derive(Clone)]
pub(crate) struct Factor {
    /// Bytes, if there is a code. Otherwise the values that they stand for, which bf16 holds exactly.
    pub values: Tensor,
    pub code: Option<Code>,
}

/// What a matrix of bytes means.
#[derive(Clone)]
pub(crate) struct Code {
    pub element: Element,
    /// One f32, or a byte for each block.
    pub scales: Tensor,
    blocks: Option<ScaleLayout>,
}

/// One reading of a matrix.
#[derive(Clone, Copy)]
struct Pass<'a> {
    x: &'a Source,
    element: Element,
    /// Present if scales are by block. Otherwise a copy needs `expected`.
    blocks: Option<Rule>,
    expected: Option<&'a Tensor>,
    /// Along the rows, and along the columns.
    copies: [Option<&'a Factor>; 2],
    seen: Option<&'a Tensor>,
}

impl Quantizer {
    /// Whether `device` multiplies the bytes themselves. If not, it gets the same result through bf16.
    pub(crate) fn is_native(&self, device: &Device) -> bool {
        if self.blocks().is_some() { device.multiplies_mxfp8() } else { device.multiplies_fp8() }
    }

    /// Makes a copy of `x` for each of `transposed`, in one pass. They are bytes if `coded`.
    pub(crate) fn copies<const N: usize>(&self, x: &Source, transposed: [bool; N], coded: bool) -> Result<[Factor; N]> {
        self.copies_in(ScaleLayout::on(x.device()), x, transposed, coded)
    }

    fn copies_in<const N: usize>(
        &self,
        layout: ScaleLayout,
        x: &Source,
        transposed: [bool; N],
        coded: bool,
    ) -> Result<[Factor; N]> {
        let ([rows, cols], blocks) = (x.shape(), self.blocks().map(|_| layout));
        let factors = transposed.iter().map(|&transposed| {
            let shape = if transposed { [cols, rows] } else { [rows, cols] };
            Factor::allocate(x.device(), shape, coded.then_some(self.element_on(x.device())), blocks)
        });
        let factors = factors.collect::<Result<Vec<_>>>()?;
        self.fill(
            x,
            [false, true].map(|kind| transposed.iter().position(|&t| t == kind).map(|index| &factors[index])),
        )?;
        Ok(std::array::from_fn(|index| factors[index].clone()))
    }

    /// Both copies in bf16, the first in the place of `x`, which must be [disposable](Source::is_disposable).
    pub(crate) fn copies_over(&self, x: &Source) -> Result<[Factor; 2]> {
        let [rows, cols] = x.shape();
        let copies =
            [Factor { values: x.x.clone(), code: None }, Factor::allocate(x.device(), [cols, rows], None, None)?];
        self.fill(x, copies.each_ref().map(Some)).map(|()| copies)
    }

    fn fill(&self, x: &Source, copies: [Option<&Factor>; 2]) -> Result<()> {
        self.check(x)?;
        let (blocks, element) = (self.blocks(), self.element_on(x.device()));
        let x = if blocks.is_some() { &x.for_blocks()? } else { x };
        let expected = self.expected(x)?;
        Pass { x, element, blocks, expected: expected.as_ref(), copies, seen: self.seen.as_ref() }.run()
    }

    fn element_on(&self, device: &Device) -> Element {
        if self.blocks().is_some() { self.element } else { self.element.on(device) }
    }

    fn check(&self, source: &Source) -> Result<()> {
        let check = Check::new("quantize", &source.x);
        source.check(&check)?;
        if let Scaling::Expected(expected) = &self.scaling {
            check.parameter("the expected magnitude", expected, 1)?;
        }
        self.seen.iter().try_for_each(|seen| check.parameter("seen", seen, 1).map(drop))
    }

    fn blocks(&self) -> Option<Rule> {
        if let Scaling::Blocks(rule) = self.scaling { Some(rule) } else { None }
    }

    fn expected(&self, x: &Source) -> Result<Option<Tensor>> {
        match &self.scaling {
            Scaling::Blocks(_) => Ok(None),
            Scaling::Expected(amax) => Ok(Some(amax.clone())),
            Scaling::Measured => {
                let amax = Tensor::zeros(x.device(), DType::F32, 1, 1)?;
                Pass::measuring(x, self.element, &amax).run().map(|()| Some(amax))
            }
        }
    }
}

impl Code {
    pub fn is_by_blocks(&self) -> bool {
        self.blocks.is_some()
    }
}

impl Factor {
    /// Room for bytes of this `element`, or else for the values that they stand for.
    fn allocate(
        device: &Device,
        [rows, cols]: [usize; 2],
        element: Option<Element>,
        blocks: Option<ScaleLayout>,
    ) -> Result<Self> {
        let shape = element.and(blocks).map_or([rows, padded(cols)], |layout| layout.padded([rows, cols]));
        let values = Tensor::empty(device, element.map_or(DType::Bf16, |_| DType::U8), shape[0], shape[1])?;
        #[cfg(test)]
        tests::poison(&values)?;
        let Some(element) = element else { return Ok(Self { values, code: None }) };
        if shape[0] > rows {
            values.rows(rows..shape[0])?.zero()?;
        }
        let scales = match blocks {
            // The product reads the padding's too, and zero times a stray NaN is NaN.
            Some(layout) => Tensor::zeros(device, DType::U8, 1, layout.len(shape))?,
            None => Tensor::empty(device, DType::F32, 1, 1)?,
        };
        Ok(Self { values, code: Some(Code { element, scales, blocks }) })
    }

    /// Its values in bf16. Bytes must be on the CPU.
    pub fn decoded(&self) -> Result<Tensor> {
        self.code.as_ref().map_or_else(|| Ok(self.values.clone()), |code| cpu::decode(&self.values, code))
    }
}

impl<'a> Pass<'a> {
    fn measuring(x: &'a Source, element: Element, amax: &'a Tensor) -> Self {
        Self { x, element, blocks: None, expected: None, copies: [None; 2], seen: Some(amax) }
    }

    fn run(self) -> Result<()> {
        match self.x.device() {
            _ if self.x.shape().contains(&0) => Ok(()),
            Device::Cpu(_) => cpu::run(self),
            _ => gpu::run(self),
        }
    }
}
