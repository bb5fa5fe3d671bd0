//! Launches `time_step.cu`.

use super::TimeStep;
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::ops::{DecayGrads, add_column_sums_to_each};
use crate::{DType, Result, Tensor};

const SOURCE: Source = source!("time_step.cu");
/// The tokens for each thread of the backward.
const RUN: usize = 8;

pub(super) fn forward(op: &TimeStep, a: &Tensor) -> Result<[Tensor; 2]> {
    let g = Tensor::empty(a.device(), DType::F32, a.height(), op.a_log.len())?;
    let beta = g.empty_like()?;
    let [least, most] = op.limits;
    let arguments = arguments![a, op.a_log, op.dt_bias, &g, &beta, a.height(), g.width(), least, most];
    Program::new(&SOURCE, &[("RUN", RUN)]).launch(a.device(), "time_step", Grid::covering(g.len()), arguments)?;
    Ok([g, beta])
}

pub(super) fn backward(op: &TimeStep, a: &Tensor, [dg, dbeta]: [&Tensor; 2], grads: &DecayGrads) -> Result<()> {
    let partial = Tensor::empty(a.device(), DType::F32, a.height().div_ceil(RUN), 2 * op.a_log.len())?;
    let [least, most] = op.limits;
    let [tokens, cols] = a.shape();
    let arguments =
        arguments![a, op.a_log, op.dt_bias, dg, dbeta, grads.da, &partial, tokens, cols, dg.width(), least, most];
    Program::new(&SOURCE, &[("RUN", RUN)]).launch(
        a.device(),
        "time_step_backward",
        Grid::covering(partial.height() * cols),
        arguments,
    )?;
    add_column_sums_to_each(&partial, [grads.da_log, grads.ddt_bias].map(Some))
}
