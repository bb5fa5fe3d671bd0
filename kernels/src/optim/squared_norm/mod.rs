//! The squared L2 norm of many tensors together, summed in a fixed order.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use crate::device::meta::Cost;
use crate::validate::Check;
use crate::{DType, Device, Result, Tensor};

/// Returns one f32: the sum of the squares of all elements of `tensors`, which are dense f32.
pub fn squared_norm(device: &Device, tensors: &[Tensor]) -> Result<Tensor> {
    let total = Tensor::zeros(device, DType::F32, 1, 1)?;
    let check = Check::new("squared_norm", &total);
    tensors.iter().try_for_each(|x| check.parameter("a tensor", x, x.len()).map(drop))?;
    let _cost = device.costs(|| Cost::Bytes(tensors.iter().map(Tensor::bytes).sum()));
    let add = if device.is_cpu() { cpu::add_squares } else { gpu::add_squares };
    add(tensors, &total).map(|()| total)
}
