//! Launches `beta.cu`.

use super::Beta;
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::{DType, Result, Tensor};

const SOURCE: Source = source!("beta.cu");

pub(super) fn forward(op: &Beta, b: &Tensor) -> Result<Tensor> {
    let beta = Tensor::empty(b.device(), DType::F32, b.height(), op.heads)?;
    let arguments = arguments![b, &beta, b.height(), op.heads, op.max];
    Program::new(&SOURCE, &[]).launch(b.device(), "beta", Grid::covering(beta.len()), arguments)?;
    Ok(beta)
}

pub(super) fn backward(op: &Beta, b: &Tensor, dbeta: &Tensor, db: &Tensor) -> Result<()> {
    let arguments = arguments![b, dbeta, db, b.height(), b.width(), op.heads, op.max];
    Program::new(&SOURCE, &[]).launch(b.device(), "beta_backward", Grid::covering(db.len()), arguments)
}
