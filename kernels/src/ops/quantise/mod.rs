//! Quantising a matrix to eight bits, along the axis that a product sums over.

mod cpu;
mod element;
mod gpu;
mod packing;
#[cfg(test)]
mod tests;

pub use self::element::{Element, Rule};
pub use self::packing::{Packing, Sharing, Stretch};
use super::check::Check;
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

/// How a tensor is quantised.
#[derive(Clone)]
pub struct Quantiser {
    /// What each value becomes.
    pub element: Element,
    /// What it is divided by first.
    pub scaling: Scaling,
    /// One f32, which is raised to the tensor's largest magnitude, or to infinity by a NaN.
    pub seen: Option<Tensor>,
}

/// A quantised matrix whose rows run along the summed axis, padded with zeros.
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
    /// One f32, or an E8M0 byte for each block of each row.
    pub scales: Tensor,
}

/// One reading of a matrix.
#[derive(Clone, Copy)]
struct Pass<'a> {
    x: &'a Tensor,
    element: Element,
    /// Present if scales are by block. Otherwise a copy needs `expected`.
    blocks: Option<Rule>,
    expected: Option<&'a Tensor>,
    /// Along the rows, and along the columns.
    copies: [Option<&'a Factor>; 2],
    seen: Option<&'a Tensor>,
}

impl Quantiser {
    /// Whether `device` multiplies the bytes themselves. If not, it gets the same result through bf16.
    pub(crate) fn is_native(&self, device: &Device) -> bool {
        self.blocks().is_none() && device.multiplies_fp8()
    }

    /// Makes a copy of `x` for each of `transposed`, in one pass. They are bytes if `coded`.
    pub(crate) fn copies<const N: usize>(&self, x: &Tensor, transposed: [bool; N], coded: bool) -> Result<[Factor; N]> {
        self.check(x)?;
        let factors = transposed.iter().map(|&transposed| {
            self.allocate(x.device(), if transposed { [x.width(), padded(x.height())] } else { x.shape() }, coded)
        });
        let factors = factors.collect::<Result<Vec<_>>>()?;
        let copies = [false, true].map(|kind| transposed.iter().position(|&t| t == kind).map(|index| &factors[index]));
        let (element, blocks, expected) = (self.element, self.blocks(), self.expected(x)?);
        Pass { x, element, blocks, expected: expected.as_ref(), copies, seen: self.seen.as_ref() }.run()?;
        Ok(std::array::from_fn(|index| factors[index].clone()))
    }

    fn check(&self, x: &Tensor) -> Result<()> {
        let check = Check::new("quantise", x);
        check.floats("x", x, x.shape())?.that(x.width().is_multiple_of(16) && x.is_vectorised(), || {
            format!("x is {x:?}, but its rows must be padded to 16 elements and aligned to 8")
        })?;
        if let Scaling::Expected(expected) = &self.scaling {
            check.parameter("the expected magnitude", expected, 1)?;
        }
        self.seen.iter().try_for_each(|seen| check.parameter("seen", seen, 1).map(drop))
    }

    fn blocks(&self) -> Option<Rule> {
        if let Scaling::Blocks(rule) = self.scaling { Some(rule) } else { None }
    }

    fn expected(&self, x: &Tensor) -> Result<Option<Tensor>> {
        match &self.scaling {
            Scaling::Blocks(_) => Ok(None),
            Scaling::Expected(amax) => Ok(Some(amax.clone())),
            Scaling::Measured => {
                let amax = Tensor::zeros(x.device(), DType::F32, 1, 1)?;
                Pass::measuring(x, self.element, &amax).run().map(|()| Some(amax))
            }
        }
    }

    fn allocate(&self, device: &Device, [rows, cols]: [usize; 2], coded: bool) -> Result<Factor> {
        let values = Tensor::empty(device, if coded { DType::U8 } else { DType::Bf16 }, rows, cols)?;
        let scales = coded.then(|| match self.blocks() {
            Some(_) => Tensor::empty(device, DType::U8, rows, cols.div_ceil(BLOCK)),
            None => Tensor::empty(device, DType::F32, 1, 1),
        });
        let factor = Factor { values, code: scales.transpose()?.map(|scales| Code { element: self.element, scales }) };
        #[cfg(test)]
        tests::poison(&factor)?;
        Ok(factor)
    }
}

impl Factor {
    /// Its values in bf16. Bytes must be on the CPU, with one scale.
    pub fn decoded(&self) -> Result<Tensor> {
        self.code.as_ref().map_or_else(|| Ok(self.values.clone()), |code| cpu::decode(&self.values, code))
    }
}

impl<'a> Pass<'a> {
    fn measuring(x: &'a Tensor, element: Element, amax: &'a Tensor) -> Self {
        Self { x, element, blocks: None, expected: None, copies: [None; 2], seen: Some(amax) }
    }

    fn run(self) -> Result<()> {
        match self.x.device() {
            _ if self.x.is_empty() => Ok(()),
            Device::Cpu(_) => cpu::run(self),
            _ => gpu::run(self),
        }
    }
}
