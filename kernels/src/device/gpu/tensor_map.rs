//! Describing tensors to Hopper's copy engine.

use super::Argument;
use super::vendor::TensorMap;
use crate::{Device, Result, Tensor};

/// The width of a box: a panel of `Swizzled`, in `hopper_warpgroup.cuh`.
const PANEL_BYTES: usize = 128;

/// The `TensorMap` from which `Swizzled::fetch` copies one head of `tokens` tokens. `tensor` is an activation in bf16.
pub(crate) fn head_boxes(tensor: &Tensor, sequences: usize, heads: usize, tokens: usize) -> Result<Argument> {
    let (length, channels, stride) = (tensor.height() / sequences, tensor.width() / heads, stride(tensor));
    let (sizes, strides) = ([channels, heads, length, sequences], [channels, stride, stride * length]);
    encode(tensor, sizes, strides, [1, tokens])
}

/// For boxes of this `height` in the first `rows` rows of each of some stacked `matrices`, by column, row and matrix.
pub(crate) fn stack_boxes(tensor: &Tensor, matrices: usize, rows: usize, height: usize) -> Result<Argument> {
    let (stride, apart) = (stride(tensor), tensor.height() / matrices * stride(tensor));
    encode(tensor, [tensor.width(), rows, matrices, 1], [stride, apart, apart], [height, 1])
}

/// For boxes that are cut short at any row. With L = 2³⁰, place (y, z, L) is row `y + z − L`, and y ends at L. So the
/// box at (L − n, r + n, L) has the n rows from r on, and its others lie outside.
///
/// The last stride subtracts those L rows, as addresses wrap at 2⁶⁴. A load can fault if a map starts before its tensor.
pub(crate) fn run_boxes(tensor: &Tensor, height: usize) -> Result<Argument> {
    let (sizes, stride) = ([tensor.width(), 1 << 30, 0x7fff_0000, 0x7fff_0000], stride(tensor));
    encode(tensor, sizes, [stride, stride, (1 << 34) - stride], [height, 1])
}

/// A single row may have any stride.
fn stride(tensor: &Tensor) -> usize {
    if tensor.is_dense() { tensor.width() } else { tensor.stride() }
}

/// A box has `inner` entries of its second and third dimensions.
fn encode(tensor: &Tensor, sizes: [usize; 4], strides: [usize; 3], inner: [usize; 2]) -> Result<Argument> {
    let (Device::Gpu(gpu), dtype) = (tensor.device(), tensor.dtype()) else { return Ok(tensor.into()) };
    let address = tensor.address();
    let map =
        TensorMap { address, dtype, sizes, strides, box_sizes: [PANEL_BYTES / dtype.size(), inner[0], inner[1], 1] };
    map.encode(&gpu.0.context).map(Argument::of)
}
