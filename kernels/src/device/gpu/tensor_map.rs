//! TMA tensor maps, as kernel arguments. A box is the block of elements that one TMA copy moves.

use super::Argument;
use super::vendor::TensorMap;
use crate::{Device, Result, Tensor};

/// The width of a box: a panel of `Swizzled`, in `hopper_warpgroup.cuh`.
const PANEL_BYTES: usize = 128;

/// The tensor map through which `Swizzled::tma_load_head` loads one head of `tokens` tokens of a bf16 activation.
pub(crate) fn head_tensor_map(tensor: &Tensor, sequences: usize, heads: usize, tokens: usize) -> Result<Argument> {
    let length = tensor.height() / sequences;
    let channels = tensor.width() / heads;
    let stride = stride(tensor);
    encode(tensor, [channels, heads, length, sequences], [channels, stride, stride * length], [1, tokens])
}

/// A tensor map of matrices of `[rows, cols]` within `tensor`, indexed by column, row and two `outer` dimensions. Each
/// of those is a count and a stride in elements. Its boxes have `height` rows.
pub(crate) fn matrix_tensor_map(
    tensor: &Tensor,
    [rows, cols]: [usize; 2],
    outer: [(usize, usize); 2],
    height: usize,
) -> Result<Argument> {
    let stride = stride(tensor);
    let [third, fourth] = outer.map(|(count, apart)| if count == 1 { stride } else { apart });
    encode(tensor, [cols, rows, outer[0].0, outer[1].0], [stride, third, fourth], [height, 1])
}

/// A tensor map for ragged groups of rows, whose boxes can be cut short at any row. With L = 2³⁰, coordinates (y, z, L)
/// are row `y + z − L`, and y ends at L. So the box at (L − n, r + n, L) has the n rows from r on, and its other rows
/// are out of bounds.
///
/// The last stride subtracts those L rows, as addresses wrap at 2⁶⁴.
/// A load can fault if a map starts before its tensor.
pub(crate) fn ragged_tensor_map(tensor: &Tensor, height: usize) -> Result<Argument> {
    let sizes = [tensor.width(), 1 << 30, 0x7fff_0000, 0x7fff_0000];
    let stride = stride(tensor);
    encode(tensor, sizes, [stride, stride, (1 << 34) - stride], [height, 1])
}

/// The row stride to give TMA. A tensor of one row may carry any stride, which TMA could refuse.
fn stride(tensor: &Tensor) -> usize {
    if tensor.is_dense() { tensor.width() } else { tensor.stride() }
}

/// Encodes a tensor map whose box is one panel wide, and has `inner` entries of the second and third dimensions.
fn encode(tensor: &Tensor, sizes: [usize; 4], strides: [usize; 3], inner: [usize; 2]) -> Result<Argument> {
    let Device::Gpu(gpu) = tensor.device() else { return Ok(Argument::tensor_map(tensor, [0; 16])) };
    let dtype = tensor.dtype();
    let address = tensor.address();
    let map =
        TensorMap { address, dtype, sizes, strides, box_sizes: [PANEL_BYTES / dtype.size(), inner[0], inner[1], 1] };
    map.encode(&gpu.0.context).map(|encoded| Argument::tensor_map(tensor, encoded))
}
