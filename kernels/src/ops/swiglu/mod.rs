//! SwiGLU together with the products that make its inputs. `z` is `gate | up`.
//!
//! Hopper does each pair in one kernel. It too rounds the product first, so the results are those of the ops apart.

mod hopper;
#[cfg(test)]
mod tests;

use super::linear::Fused;
use super::{Activate, Activation, linear_input_grad, linear_into};
use crate::validate::Check;
use crate::{Result, Tensor};

/// Returns `silu(gate) ∘ up`.
pub fn swiglu(z: &Tensor) -> Result<Tensor> {
    activation(&halves(z)?).forward()
}

/// Returns the gradient of `z`, from that of its [`swiglu`].
pub(crate) fn swiglu_grad(z: &Tensor, dy: &Tensor) -> Result<Tensor> {
    let dz = z.empty_like()?;
    let [dgate, dup] = halves(&dz)?;
    activation(&halves(z)?).backward(dy, &dgate, Some(&dup)).map(|()| dz)
}

/// Returns `z = x weightᵀ`, and its [`swiglu`].
pub fn linear_swiglu(x: &Tensor, weight: &Tensor) -> Result<[Tensor; 2]> {
    let z = Tensor::empty(x.device(), x.dtype(), x.height(), weight.height())?;
    Check::new("linear_swiglu", x)
        .activation("x", x, x.shape())?
        .activation("weight", weight, [z.width(), x.width()])?
        .activation("up", &halves(&z)?[1], [x.height(), z.width() / 2])?;
    let y = if Fused::takes(x, weight) {
        hopper::forward(x, weight, &z)?
    } else {
        linear_into(x, weight, &z)?;
        swiglu(&z)?
    };
    Ok([z, y])
}

/// Returns the gradient of `z`, from that of `y = swiglu(z) weightᵀ`.
pub fn swiglu_input_grad(dy: &Tensor, weight: &Tensor, z: &Tensor) -> Result<Tensor> {
    Check::new("swiglu_input_grad", dy)
        .activation("dy", dy, dy.shape())?
        .activation("weight", weight, [dy.width(), weight.width()])?
        .activation("z", z, [dy.height(), 2 * weight.width()])?;
    if Fused::takes(dy, weight) {
        return hopper::backward(dy, weight, z);
    }
    let dinner = Tensor::empty(dy.device(), dy.dtype(), dy.height(), weight.width())?;
    linear_input_grad(dy, weight, &dinner)?;
    swiglu_grad(z, &dinner)
}

/// The gate, and the up projection.
pub(crate) fn halves(z: &Tensor) -> Result<[Tensor; 2]> {
    let middle = z.width() / 2;
    Ok([z.columns(0..middle)?, z.columns(middle..z.width())?])
}

fn activation([gate, up]: &[Tensor; 2]) -> Activate<'_> {
    Activate { activation: Activation::Silu, z: gate, factor: Some(up) }
}
