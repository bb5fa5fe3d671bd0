//! Launches `time_step.cu`.

use super::TimeStep;
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::ops::{DecayGrads, add_column_sums};
use crate::{DType, Result, Tensor};

const SOURCE: Source = source!("time_step.cu");

pub(super) fn forward(op: &TimeStep, a: &Tensor) -> Result<[Tensor; 2]> {
    let [g, beta] = per_token_and_head(op, a)?;
    let [least, most] = op.limits;
    let arguments = arguments![a, op.a_log, op.dt_bias, &g, &beta, a.height(), g.width(), least, most];
    Program::new(&SOURCE, &[]).launch(a.device(), "time_step", Grid::covering(g.len()), arguments)?;
    Ok([g, beta])
}

pub(super) fn backward(op: &TimeStep, a: &Tensor, [dg, dbeta]: [&Tensor; 2], grads: &DecayGrads) -> Result<()> {
    let [da_log, ddt_bias] = per_token_and_head(op, a)?;
    let [least, most] = op.limits;
    let [tokens, cols] = a.shape();
    let arguments = arguments![
        a,
        op.a_log,
        op.dt_bias,
        dg,
        dbeta,
        grads.da,
        &da_log,
        &ddt_bias,
        tokens,
        cols,
        dg.width(),
        least,
        most
    ];
    Program::new(&SOURCE, &[]).launch(a.device(), "time_step_backward", Grid::covering(a.len()), arguments)?;
    add_column_sums(&da_log, grads.da_log)?;
    add_column_sums(&ddt_bias, grads.ddt_bias)
}

fn per_token_and_head(op: &TimeStep, a: &Tensor) -> Result<[Tensor; 2]> {
    let first = Tensor::empty(a.device(), DType::F32, a.height(), op.a_log.len())?;
    Ok([first.empty_like()?, first])
}
