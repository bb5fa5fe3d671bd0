use super::Beta;
use crate::device::cpu::scalar::{sigmoid, sigmoid_slope};
use crate::device::cpu::{fill_rows, read};
use crate::{DType, Result, Tensor};

pub(super) fn forward(op: &Beta, b: &Tensor) -> Result<Tensor> {
    let beta = Tensor::empty(b.device(), DType::F32, b.height(), op.heads)?;
    let b = read(b)?;
    fill_rows(
        [&beta],
        #[inline(always)]
        |token, [beta]| {
            for (beta, &b) in beta.iter_mut().zip(b.row(token)) {
                *beta = op.max * sigmoid(b);
            }
        },
    )?;
    Ok(beta)
}

pub(super) fn backward(op: &Beta, b: &Tensor, dbeta: &Tensor, db: &Tensor) -> Result<()> {
    let b = read(b)?;
    let dbeta = read(dbeta)?;
    fill_rows(
        [db],
        #[inline(always)]
        |token, [db]| {
            db[op.heads..].fill(0.0);
            for ((db, &b), dbeta) in db.iter_mut().zip(b.row(token)).zip(dbeta.row(token)) {
                *db = dbeta * op.max * sigmoid_slope(b);
            }
        },
    )
}
