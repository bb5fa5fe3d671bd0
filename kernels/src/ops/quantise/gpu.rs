//! Launches `quantise.cu`.

use super::source::Producer;
use super::{Element, Pass, Rule};
use crate::gpu::{Grid, Program, Source, arguments, source};
use crate::{Result, Tensor};

pub(super) const FP8: Source = source!("fp8.cuh");
const SOURCE: Source = source!("quantise.cu", FP8);
const SIDE: usize = 64;

pub(super) fn run(Pass { x: source, element, blocks, expected, copies, seen }: Pass) -> Result<()> {
    let (x, dy) = (&source.x, source.dy());
    let (producer, [rows, cols]) = match source.producer {
        Producer::None => (0, x.shape()),
        Producer::SwiGlu => (1, source.half_shape()),
        Producer::SwiGluGrad(_) => (2, source.half_shape()),
    };
    let [plain, transposed] = copies.map(|copy| copy.map(|copy| &copy.values));
    let [plain_scales, transposed_scales] = copies.map(|copy| copy?.code.as_ref().map(|code| &code.scales));
    let own = [
        ("BYTES", x.dtype().size()),
        ("BLOCKS", blocks.is_some().into()),
        ("CODED", copies.iter().flatten().all(|copy| copy.code.is_some()).into()),
        ("PRODUCER", producer),
        ("SIDE", SIDE),
    ];
    let program = Program::new(&SOURCE, &[&own[..], &defines(element, blocks.unwrap_or(Rule::RoundUp))].concat());
    let [width, turned_width] = [plain, transposed].map(|copy| copy.map_or(0, Tensor::width));
    let arguments = arguments![
        x,
        dy,
        rows,
        cols,
        plain,
        plain_scales,
        width,
        transposed,
        transposed_scales,
        turned_width,
        expected,
        seen
    ];
    program.launch(x.device(), "quantise", Grid::new(rows.div_ceil(SIDE) * cols.div_ceil(SIDE), 256), arguments)
}

/// What `fp8.cuh` needs.
pub(super) fn defines(element: Element, rule: Rule) -> [(&'static str, usize); 4] {
    [
        ("FRACTION_BITS", element.fraction_bits()),
        ("BIAS", element.bias()),
        ("TOP_EXPONENT", element.top_exponent()),
        ("CARRY", rule.carry()),
    ]
    .map(|(name, value)| (name, value as usize))
}
