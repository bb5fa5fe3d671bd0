//! Launches `quantize.cu`.

use super::source::{Normed, Producer, Softmax};
use super::{Element, Pass, ScaleLayout};
use crate::device::gpu::{Argument, Grid, Program, Source, arguments, source};
use crate::{Result, Tensor};

pub(crate) const FP8_HEADER: Source = source!("fp8.cuh");
const SOURCE: Source = source!("quantize.cu", FP8_HEADER, source!("producers.cuh"));
/// The size of a block's tile. Other shapes are no faster: all reach 2.8 to 3.0 TB/s on an H100.
const ROWS: usize = 128;
const COLS: usize = 64;

pub(super) fn run(Pass { x: source, element, by_blocks, expected, copies, seen }: Pass) -> Result<()> {
    let x = &source.x;
    let (producer, producer_arguments) = producer_arguments(&source.producer);
    let (activation, is_weighted) = match &source.producer {
        Producer::Activation(activation, weights) | Producer::ActivationGrad(activation, weights, _) => {
            (Some(activation), weights.is_some())
        }
        _ => (None, false),
    };
    let encodings = copies.map(|copy| copy?.encoding.as_ref());
    let own = [
        ("BYTES", x.dtype().size()),
        ("BLOCKS", by_blocks.into()),
        ("CODED", copies.iter().flatten().all(|copy| copy.encoding.is_some()).into()),
        ("TILED", encodings.iter().flatten().any(|encoding| encoding.blocks == Some(ScaleLayout::Tiles)).into()),
        ("PLAIN", copies[0].is_some().into()),
        ("TRANSPOSED", copies[1].is_some().into()),
        ("SEEN", seen.is_some().into()),
        ("PRODUCER", producer),
        ("FUNCTION", activation.map_or(0, |activation| activation.function.gpu_code())),
        ("GATED", activation.is_some_and(|activation| activation.gated).into()),
        ("WEIGHTED", is_weighted.into()),
        ("ROWS", ROWS),
        ("COLS", COLS),
    ];
    let program = Program::new(&SOURCE, &[&own[..], &fp8_defines(element)].concat());

    let [rows, cols] = source.shape();
    let half_cols = cols / source.halves();
    let [rowwise, transposed] = copies.map(|copy| copy.map(|copy| &copy.values));
    let [rowwise_scales, transposed_scales] = encodings.map(|encoding| encoding.map(|encoding| &encoding.scales));
    let [rowwise_width, transposed_width] = [rowwise, transposed].map(|copy| copy.map_or(0, Tensor::width));
    let across = (half_cols + rowwise_width.saturating_sub(cols)).div_ceil(COLS);
    let down = rows.max(transposed_width).div_ceil(ROWS);
    let arguments = [
        &arguments![x][..],
        &producer_arguments,
        arguments![rows, half_cols, across],
        arguments![rowwise, rowwise_scales, rowwise_width],
        arguments![transposed, transposed_scales, transposed_width],
        arguments![expected, seen],
    ];
    program.launch(x.device(), "quantize", Grid::new(down * across, 256), &arguments.concat())
}

/// The producer's `Kind` in `producers.cuh`, and the kernel's arguments from `dy` to `classes`.
fn producer_arguments(producer: &Producer) -> (usize, [Argument; 7]) {
    let none = None::<&Tensor>;
    match producer {
        Producer::None => (0, *arguments![none, none, none, none, 0.0, 0, 0]),
        Producer::Activation(_, weights) => (1, *arguments![none, weights.as_ref(), none, none, 0.0, 0, 0]),
        Producer::ActivationGrad(_, weights, dy) => (2, *arguments![dy, weights.as_ref(), none, none, 0.0, 0, 0]),
        Producer::Norm(Normed { scales, weight, weight_offset, .. }) => {
            (3, *arguments![none, scales, weight, none, *weight_offset, 0, 0])
        }
        Producer::Softmax(Softmax { rows, targets, classes }) => {
            (4, *arguments![none, rows, none, targets, 0.0, classes.start, classes.len()])
        }
        Producer::Permuted(order) => (5, *arguments![none, none, none, &order.tokens, 0.0, 0, 0]),
    }
}

/// The constants that `fp8.cuh` needs.
pub(crate) fn fp8_defines(element: Element) -> [(&'static str, usize); 5] {
    [
        ("FRACTION_BITS", element.fraction_bits()),
        ("BIAS", element.bias()),
        ("TOP_BITS", element.top().to_bits()),
        ("FNUZ", element.is_fnuz().into()),
        ("CARRY", element.carry()),
    ]
    .map(|(name, value)| (name, value as usize))
}
