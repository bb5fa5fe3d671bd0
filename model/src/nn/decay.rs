//! The gates of a recurrent layer: the log decay g, which fades its state, and β, which scales each write to it.

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::{self, Beta, DecayGrads};

use crate::autograd::{Ctx, Tape, Var};
use crate::error::Result;
use crate::params::{Declare, Dim, Init, ParamId};

/// `softplus(dt_bias)` is initialized log-uniformly in this range.
const INIT_TIME_STEP: [f32; 2] = [0.001, 0.1];

/// The parameters of the decay: a rate `A_log` for each head, and a bias `dt_bias` for each gate.
#[derive(Clone, Copy)]
pub(crate) struct Decay {
    a_log: ParamId,
    dt_bias: ParamId,
}

impl Decay {
    /// Declares the decay's parameters. `heads` and `gates` are the sizes before tensor parallelism. `exp(A_log)` is
    /// initialized uniformly in `init_rate`.
    pub fn new(declare: &mut Declare, heads: usize, gates: Dim, init_rate: [f64; 2]) -> Self {
        let heads = Dim::exact(heads).cut(declare.tp);
        let gates = gates.cut(declare.tp);
        Self {
            a_log: declare.vector("A_log", heads, Init::LogOfUniform(init_rate.map(|rate| rate as f32))),
            dt_bias: declare.vector("dt_bias", gates, Init::InverseSoftplusOfLogUniform(INIT_TIME_STEP)),
        }
    }

    fn weights(self, ctx: Ctx) -> Result<[Tensor; 2]> {
        Ok([ctx.params.weight(self.a_log)?, ctx.params.weight(self.dt_bias)?])
    }

    fn gradients(self, ctx: Ctx) -> Result<[Tensor; 2]> {
        Ok([ctx.gradient_or_scratch(self.a_log)?, ctx.gradient_or_scratch(self.dt_bias)?])
    }
}

impl Tape<'_> {
    /// The log decay of GDN and KDA: `−exp(A_log) softplus(a + dt_bias)`, or its bounded form with a `lower_bound`.
    pub fn log_decay(&mut self, a: Var, decay: Decay, lower_bound: Option<f32>) -> Result<Var> {
        let [a_log, dt_bias] = &decay.weights(self.ctx)?;
        let g = ops::Decay { a_log, dt_bias, lower_bound }.forward(&a.value)?;
        let (a, da) = a.keep();
        Ok(self.record(g, move |backward, dg| {
            let [a_log, dt_bias] = &decay.weights(backward.ctx)?;
            let [da_log, ddt_bias] = &decay.gradients(backward.ctx)?;
            let grads = DecayGrads { da: &da.open()?, da_log, ddt_bias };
            Ok(ops::Decay { a_log, dt_bias, lower_bound }.backward(&a.take(backward.ctx)?, &dg, &grads)?)
        }))
    }

    /// The write strength β of GDN and KDA: a scaled sigmoid of `b`.
    pub fn beta(&mut self, b: Var, op: Beta) -> Result<Var> {
        let beta = op.forward(&b.value)?;
        let (b, db) = b.keep();
        Ok(self.record(beta, move |backward, dbeta| Ok(op.backward(&b.take(backward.ctx)?, &dbeta, &db.open()?)?)))
    }

    /// Mamba2's log decay and β. Both come from the time step `softplus(dt + dt_bias)`, clamped to `limits`.
    pub fn time_step(&mut self, dt: Var, decay: Decay, limits: [f32; 2]) -> Result<[Var; 2]> {
        let [a_log, dt_bias] = &decay.weights(self.ctx)?;
        let [g, beta] = ops::TimeStep { a_log, dt_bias, limits }.forward(&dt.value)?;
        let (g, dg) = Var::new(g);
        let (dt, ddt) = dt.keep();
        let beta = self.record(beta, move |backward, dbeta| {
            let [a_log, dt_bias] = &decay.weights(backward.ctx)?;
            let [da_log, ddt_bias] = &decay.gradients(backward.ctx)?;
            let grads = DecayGrads { da: &ddt.open()?, da_log, ddt_bias };
            let op = ops::TimeStep { a_log, dt_bias, limits };
            Ok(op.backward(&dt.take(backward.ctx)?, [&dg.take()?, &dbeta], &grads)?)
        });
        Ok([g, beta])
    }
}
