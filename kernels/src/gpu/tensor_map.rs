//! Describing tensors to Hopper's copy engine.

use super::Argument;
use super::cuda::TensorMap;
use crate::{Device, Result, Tensor};

/// The columns of a panel of `Swizzled`, in `warpgroup.cuh`.
const PANEL: usize = 64;

/// The `TensorMap` from which `Swizzled::fetch` copies one head of `tokens` tokens. `tensor` is an activation in bf16.
pub(crate) fn head_boxes(tensor: &Tensor, sequences: usize, heads: usize, tokens: usize) -> Result<Argument> {
    let Device::Gpu(gpu) = tensor.device() else { return Ok(Argument::from(0)) };
    let (length, channels) = (tensor.height() / sequences, tensor.width() / heads);
    // A single row may have any stride.
    let stride = if tensor.is_dense() { tensor.width() } else { tensor.stride() };
    let map = TensorMap {
        address: tensor.address(),
        sizes: [channels, heads, length, sequences],
        strides: [channels, stride, stride * length],
        box_sizes: [PANEL, 1, tokens, 1],
    };
    gpu.bind_to_thread()?;
    map.encode().map(Argument::of)
}
