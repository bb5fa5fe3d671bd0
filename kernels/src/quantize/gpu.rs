//! Launches `quantize.cu`.

use super::source::{Normed, Producer, Softmax};
use super::{Element, Pass, Rule, ScaleLayout};
use crate::device::gpu::{Argument, Grid, Program, Source, arguments, source};
use crate::{Result, Tensor};

pub(super) const FP8: Source = source!("fp8.cuh");
const SOURCE: Source = source!("quantize.cu", FP8, source!("producers.cuh"));
/// A block's part of the matrix. Other shapes are no faster: all reach 2.8 to 3.0 TB/s on an H100.
const ROWS: usize = 128;
const COLS: usize = 64;

pub(super) fn run(Pass { x: source, element, blocks, expected, copies, seen }: Pass) -> Result<()> {
    let (x, (producer, ingredients)) = (&source.x, ingredients(&source.producer));
    let halves = if matches!(source.producer, Producer::SwiGluGrad(_)) { 2 } else { 1 };
    let [rows, cols] = source.shape();
    let codes = copies.map(|copy| copy?.code.as_ref());
    let own = [
        ("BYTES", x.dtype().size()),
        ("BLOCKS", blocks.is_some().into()),
        ("CODED", copies.iter().flatten().all(|copy| copy.code.is_some()).into()),
        ("TILED", codes.iter().flatten().any(|code| code.blocks == Some(ScaleLayout::Tiles)).into()),
        ("PLAIN", copies[0].is_some().into()),
        ("TRANSPOSED", copies[1].is_some().into()),
        ("SEEN", seen.is_some().into()),
        ("PRODUCER", producer),
        ("ROWS", ROWS),
        ("COLS", COLS),
    ];
    let program = Program::new(&SOURCE, &[&own[..], &defines(element, blocks.unwrap_or(Rule::RoundUp))].concat());

    let [plain, transposed] = copies.map(|copy| copy.map(|copy| &copy.values));
    let [plain_scales, transposed_scales] = codes.map(|code| code.map(|code| &code.scales));
    let [width, turned_width] = [plain, transposed].map(|copy| copy.map_or(0, Tensor::width));
    let across = (cols / halves + width.saturating_sub(cols)).div_ceil(COLS);
    let down = rows.max(turned_width).div_ceil(ROWS);
    let arguments = [
        &arguments![x][..],
        &ingredients,
        arguments![rows, cols / halves, across],
        arguments![plain, plain_scales, width],
        arguments![transposed, transposed_scales, turned_width],
        arguments![expected, seen],
    ];
    program.launch(x.device(), "quantize", Grid::new(down * across, 256), &arguments.concat())
}

/// Its `Kind` in `producers.cuh`, and the kernel's parameters from `dy` to `classes`.
fn ingredients(producer: &Producer) -> (usize, [Argument; 7]) {
    let none = None::<&Tensor>;
    match producer {
        Producer::None => (0, *arguments![none, none, none, none, 0.0, 0, 0]),
        Producer::SwiGlu => (1, *arguments![none, none, none, none, 0.0, 0, 0]),
        Producer::SwiGluGrad(dy) => (2, *arguments![dy, none, none, none, 0.0, 0, 0]),
        Producer::Norm(Normed { scales, weight, weight_offset, .. }) => {
            (3, *arguments![none, scales, weight, none, *weight_offset, 0, 0])
        }
        Producer::Softmax(Softmax { log_sums, targets, scale, classes }) => {
            (4, *arguments![none, log_sums, none, targets, *scale, classes.start, classes.len()])
        }
    }
}

/// What `fp8.cuh` needs.
pub(super) fn defines(element: Element, rule: Rule) -> [(&'static str, usize); 5] {
    [
        ("FRACTION_BITS", element.fraction_bits()),
        ("BIAS", element.bias()),
        ("TOP_BITS", element.top().to_bits()),
        ("FNUZ", element.is_fnuz().into()),
        ("CARRY", element.carry(rule)),
    ]
    .map(|(name, value)| (name, value as usize))
}
