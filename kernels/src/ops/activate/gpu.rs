//! Launches `activate.cu`.

use super::{Activate, Activation};
use crate::device::gpu::{Argument, Grid, Program, Source, arguments, source};
use crate::{Result, Tensor};

const SOURCE: Source = source!("activate.cu");
const VECTOR: usize = 8;

impl Activation {
    /// The activation's number for `activation` in `common.cuh`, where 0 is none.
    pub(crate) fn gpu_code(self) -> usize {
        match self {
            Self::Silu => 1,
            Self::Sigmoid => 2,
            Self::GeluTanh => 3,
            Self::Gelu => 4,
            Self::Relu => 5,
            Self::ReluSquared => 6,
        }
    }
}

pub(super) fn forward(op: &Activate, weights: Option<&Tensor>) -> Result<Tensor> {
    let y = op.z.empty_like()?;
    launch(op, "activate", y.len() / VECTOR, arguments![op.z, op.factor, weights, &y, y.height(), y.width()])?;
    Ok(y)
}

pub(super) fn backward(
    op: &Activate,
    weights: Option<&Tensor>,
    dy: &Tensor,
    dz: &Tensor,
    dfactor: Option<&Tensor>,
) -> Result<()> {
    let arguments = arguments![op.z, op.factor, weights, dy, dz, dfactor, dy.height(), dy.width()];
    launch(op, "activate_backward", dy.len() / VECTOR, arguments)
}

pub(super) fn weights_grad(op: &Activate, dy: &Tensor, dweights: &Tensor) -> Result<()> {
    let threads = dy.height() * dy.device().limits().arch.warp();
    launch(op, "activate_weights_grad", threads, arguments![op.z, op.factor, dy, dweights, dy.height(), dy.width()])
}

fn launch(op: &Activate, kernel: &'static str, threads: usize, arguments: &[Argument]) -> Result<()> {
    let defines =
        [("VECTOR", VECTOR), ("ACTIVATION", op.activation.gpu_code()), ("FACTOR", op.factor.is_some().into())];
    Program::new(&SOURCE, &defines).launch(op.z.device(), kernel, Grid::covering(threads), arguments)
}
