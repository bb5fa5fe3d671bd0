//! Quantising a matrix to eight bits, along the axis that a product sums over.

mod cpu;
mod element;
mod gpu;
mod packing;
mod source;
#[cfg(test)]
mod tests;

pub use self::element::{Element, Rule};
pub use self::packing::{Packing, Sharing, Stretch};
pub use self::source::Source;
use super::check::Check;
use crate::{DType, Device, Result, Tensor, padded};

/// The neighbours that share a scale in MXFP8.
const BLOCK: usize = 32;
/// The rows, and the columns, whose scales make one tile.
const TILE: usize = 128;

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
    /// One f32, or an E8M0 byte for each block of each row, [in tiles](tiled).
    pub scales: Tensor,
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

impl Quantiser {
    /// Whether `device` multiplies the bytes themselves. If not, it gets the same result through bf16.
    pub(crate) fn is_native(&self, device: &Device) -> bool {
        if self.blocks().is_some() { device.multiplies_mxfp8() } else { device.multiplies_fp8() }
    }

    /// Makes a copy of `x` for each of `transposed`, in one pass. They are bytes if `coded`.
    pub(crate) fn copies<const N: usize>(&self, x: &Source, transposed: [bool; N], coded: bool) -> Result<[Factor; N]> {
        self.check(x)?;
        let [rows, cols] = x.shape();
        let factors = transposed
            .iter()
            .map(|&transposed| self.allocate(x.device(), if transposed { [cols, rows] } else { [rows, cols] }, coded));
        let factors = factors.collect::<Result<Vec<_>>>()?;
        let copies = [false, true].map(|kind| transposed.iter().position(|&t| t == kind).map(|index| &factors[index]));
        let (element, blocks, expected) = (self.element, self.blocks(), self.expected(x)?);
        Pass { x, element, blocks, expected: expected.as_ref(), copies, seen: self.seen.as_ref() }.run()?;
        Ok(std::array::from_fn(|index| factors[index].clone()))
    }

    fn check(&self, source: &Source) -> Result<()> {
        let check = Check::new("quantise", &source.x);
        source.check(&check, self.blocks().is_some())?;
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

    fn allocate(&self, device: &Device, [rows, cols]: [usize; 2], coded: bool) -> Result<Factor> {
        let is_tiled = coded && self.blocks().is_some();
        let cols = if is_tiled { cols.next_multiple_of(BLOCK) } else { padded(cols) };
        let values = Tensor::empty(device, if coded { DType::U8 } else { DType::Bf16 }, rows, cols)?;
        #[cfg(test)]
        tests::poison(&values)?;
        let scales = match (coded, is_tiled) {
            (false, _) => None,
            (true, false) => Some(Tensor::empty(device, DType::F32, 1, 1)?),
            // The product reads whole tiles, and zero times a stray NaN is NaN.
            (true, true) => Some(Tensor::zeros(device, DType::U8, 1, tiled(cols, rows.next_multiple_of(TILE), 0))?),
        };
        Ok(Factor { values, code: scales.map(|scales| Code { element: self.element, scales }) })
    }
}

/// Where the scale of a `block` of a `row` lies, for a matrix of `cols` columns, as Blackwell's tensor cores want it.
///
/// Tiles go row by row. Each has four scales of 128 rows, and keeps rows that are 32 apart side by side.
fn tiled(cols: usize, row: usize, block: usize) -> usize {
    let tile = row / TILE * cols.div_ceil(TILE) + block / 4;
    tile * TILE * 4 + row % 32 * 16 + row % TILE / 32 * 4 + block % 4
}

impl Code {
    pub fn is_by_blocks(&self) -> bool {
        self.scales.dtype() == DType::U8
    }
}

impl Factor {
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
