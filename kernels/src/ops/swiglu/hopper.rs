//! Launches `hopper_swiglu.cu`.

use crate::device::gpu::{Source, arguments, source};
use crate::ops::linear::{FUSED, Fused};
use crate::{Result, Tensor};

const SOURCE: Source = source!("hopper_swiglu.cu", FUSED);

pub(super) fn forward(x: &Tensor, weight: &Tensor, z: &Tensor) -> Result<Tensor> {
    let y = Tensor::empty(x.device(), x.dtype(), x.height(), z.width() / 2)?;
    let (kernel, moved) = ("linear_swiglu", z.bytes() + y.bytes());
    Fused { source: &SOURCE, kernel, a: x, b: weight, transpose_b: true, parts: 2, moved }.launch(arguments![z, &y])?;
    Ok(y)
}

pub(super) fn backward(dy: &Tensor, weight: &Tensor, z: &Tensor) -> Result<Tensor> {
    let dz = z.empty_like()?;
    let (kernel, moved) = ("swiglu_input_grad", z.bytes() + dz.bytes());
    Fused { source: &SOURCE, kernel, a: dy, b: weight, transpose_b: false, parts: 1, moved }
        .launch(arguments![z, &dz])?;
    Ok(dz)
}
