//! Launches `decay.cu`.

use super::{Decay, DecayGrads};
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::ops::add_column_sums;
use crate::{DType, Result, Tensor};

const SOURCE: Source = source!("decay.cu");
/// Tokens per thread.
const RUN: usize = 32;

fn program(decay: &Decay) -> Program {
    let heads = decay.heads();
    let channels = decay.gates() / decay.heads();
    let bounded = decay.lower_bound.is_some().into();
    Program::new(&SOURCE, &[("HEADS", heads), ("CHANNELS", channels), ("BOUNDED", bounded), ("RUN", RUN)])
}

pub(super) fn forward(decay: &Decay, a: &Tensor) -> Result<Tensor> {
    let g = Tensor::empty(a.device(), DType::F32, a.height(), decay.gates())?;
    let arguments = arguments![a, decay.a_log, decay.dt_bias, &g, a.height(), decay.lower_bound.unwrap_or(0.0)];
    program(decay).launch(a.device(), "decay", Grid::covering(a.height().div_ceil(RUN) * g.width()), arguments)?;
    Ok(g)
}

pub(super) fn backward(decay: &Decay, a: &Tensor, dg: &Tensor, grads: &DecayGrads) -> Result<()> {
    let device = a.device();
    let runs = a.height().div_ceil(RUN);
    let bound = decay.lower_bound.unwrap_or(0.0);
    let da_log = Tensor::empty(device, DType::F32, runs * decay.gates() / decay.heads(), decay.heads())?;
    let ddt_bias = Tensor::empty(device, DType::F32, runs, decay.gates())?;
    let arguments =
        arguments![a, decay.a_log, decay.dt_bias, dg, grads.da, &da_log, &ddt_bias, a.height(), a.width(), bound];
    program(decay).launch(device, "decay_backward", Grid::covering(runs * a.width()), arguments)?;
    add_column_sums(&da_log, grads.da_log)?;
    add_column_sums(&ddt_bias, grads.ddt_bias)
}
