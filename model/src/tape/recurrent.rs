//! The ops of recurrent mixers.

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::{self, Beta, CausalConv, ConvGrads, DecayGrads, DeltaInputs, DeltaRule, Sequences, Skip};

use super::var::Outbox;
use super::{Cache, Context, Tape, Var};
use crate::error::Result;
use crate::params::{Axis, Declare, Init, ParamId, Shards};

/// `softplus(dt_bias)` starts log-uniform in this range.
const INIT_TIME_STEP: [f32; 2] = [0.001, 0.1];

/// A causal depthwise convolution, if there is a filter, and then SiLU.
#[derive(Clone, Copy)]
pub(crate) struct Conv {
    pub filter: Option<ParamId>,
    pub bias: Option<ParamId>,
}

impl Conv {
    fn with_op<T>(
        self,
        shards: &Shards,
        sequences: &Sequences,
        run: impl FnOnce(CausalConv) -> primus_rt_kernels::Result<T>,
    ) -> Result<T> {
        let (weight, bias) = (shards.optional_weight(self.filter)?, shards.optional_weight(self.bias)?);
        Ok(run(CausalConv { weight: weight.as_ref(), bias: bias.as_ref(), sequences })?)
    }

    /// Runs over the last inputs, which start as zeros, and then `x`.
    fn resume(self, shards: &Shards, x: &Tensor, cache: &Cache) -> Result<Tensor> {
        let (kept, new) = (ops::MAX_CONV_WIDTH, x.height());
        let history = cache.next(|| Tensor::zeros(x.device(), x.dtype(), kept, x.width()))?;
        let joined = Tensor::empty(x.device(), x.dtype(), kept + new, x.width())?;
        ops::copy(&history, &joined.rows(0..kept)?)?;
        ops::copy(x, &joined.rows(kept..kept + new)?)?;
        ops::copy(&joined.rows(new..kept + new)?, &history)?;
        let sequences = Sequences::new(x.device(), kept + new, &(0..).take(kept + new).collect::<Vec<_>>())?;
        self.with_op(shards, &sequences, |op| op.forward(&joined)?.rows(kept..kept + new))
    }
}

/// The parameters that set how fast a state fades: a rate per head, and a bias per gate.
#[derive(Clone, Copy)]
pub(crate) struct Decay {
    a_log: ParamId,
    dt_bias: ParamId,
}

impl Decay {
    /// `exp(A_log)` starts uniform in `init_rate`.
    pub fn new(declare: &mut Declare, heads: usize, gates: Axis, init_rate: [f64; 2]) -> Self {
        Self {
            a_log: declare.vector("A_log", Axis::exact(heads), Init::LogOfUniform(init_rate.map(|rate| rate as f32))),
            dt_bias: declare.vector("dt_bias", gates, Init::InverseSoftplusOfLogUniform(INIT_TIME_STEP)),
        }
    }

    fn weights(self, shards: &Shards) -> Result<[Tensor; 2]> {
        Ok([shards.weight(self.a_log)?, shards.weight(self.dt_bias)?])
    }

    fn gradients(self, shards: &Shards) -> Result<[Tensor; 2]> {
        Ok([shards.gradient(self.a_log)?, shards.gradient(self.dt_bias)?])
    }
}

impl Tape<'_> {
    pub fn conv_silu(&mut self, x: Var, conv: Conv, context: Context) -> Result<Var> {
        let sequences = context.sequences.clone();
        let y = match context.cache {
            Some(cache) => conv.resume(self.shards, &x.value, cache)?,
            None => conv.with_op(self.shards, &sequences, |op| op.forward(&x.value))?,
        };
        Ok(self.record(y, move |backward, dy| {
            let shards = backward.shards;
            let (dweight, dbias) = (shards.optional_gradient(conv.filter)?, shards.optional_gradient(conv.bias)?);
            let grads = ConvGrads { dx: &x.gradient.open()?, dweight: dweight.as_ref(), dbias: dbias.as_ref() };
            conv.with_op(shards, &sequences, |op| op.backward(&x.value, &dy, &grads))
        }))
    }

    pub fn log_decay(&mut self, a: Var, decay: Decay, lower_bound: Option<f32>) -> Result<Var> {
        let [a_log, dt_bias] = &decay.weights(self.shards)?;
        let g = ops::Decay { a_log, dt_bias, lower_bound }.forward(&a.value)?;
        Ok(self.record(g, move |backward, dg| {
            let [a_log, dt_bias] = &decay.weights(backward.shards)?;
            let [da_log, ddt_bias] = &decay.gradients(backward.shards)?;
            let grads = DecayGrads { da: &a.gradient.open()?, da_log, ddt_bias };
            Ok(ops::Decay { a_log, dt_bias, lower_bound }.backward(&a.value, &dg, &grads)?)
        }))
    }

    pub fn beta(&mut self, b: Var, op: Beta) -> Result<Var> {
        let beta = op.forward(&b.value)?;
        Ok(self.record(beta, move |_, dbeta| Ok(op.backward(&b.value, &dbeta, &b.gradient.open()?)?)))
    }

    /// Mamba2's log decay and β, which both come from one step within `limits`.
    pub fn time_step(&mut self, dt: Var, decay: Decay, limits: [f32; 2]) -> Result<[Var; 2]> {
        let [a_log, dt_bias] = &decay.weights(self.shards)?;
        let [g, beta] = ops::TimeStep { a_log, dt_bias, limits }.forward(&dt.value)?;
        let (g, dg) = Var::new(g);
        let beta = self.record(beta, move |backward, dbeta| {
            let [a_log, dt_bias] = &decay.weights(backward.shards)?;
            let [da_log, ddt_bias] = &decay.gradients(backward.shards)?;
            let grads = DecayGrads { da: &dt.gradient.open()?, da_log, ddt_bias };
            Ok(ops::TimeStep { a_log, dt_bias, limits }.backward(&dt.value, [&dg.take()?, &dbeta], &grads)?)
        });
        Ok([g, beta])
    }

    /// `inputs` are q, k, v, the log decay and β. With a `skip`, each head's v times that weight is added.
    pub fn recur(&mut self, inputs: [Var; 5], op: DeltaRule, skip: Option<ParamId>, context: Context) -> Result<Var> {
        let [q, k, v, g, beta] = inputs.each_ref().map(|input| input.value.clone());
        let (values, gradients) = (DeltaInputs { q, k, v, g, beta }, inputs.map(|input| input.gradient));
        let (sequences, weight) = (context.sequences.clone(), self.shards.optional_weight(skip)?);
        let add_skip = |o| match &weight {
            Some(weight) => Skip { weight, x: &values.v }.forward(&o),
            None => Ok(o),
        };
        if let Some(cache) = context.cache {
            let state = cache.next(|| op.zero_state(self.shards.device(), 1))?;
            return Ok(Var::new(add_skip(op.resume(&values, &sequences, &state)?)?).0);
        }
        let (o, saved) = op.forward(&values, &sequences)?;
        let y = add_skip(o)?;
        Ok(self.record(y, move |backward, dy| {
            let [q, k, v, g, beta] = gradients.map(Outbox::open);
            let grads = DeltaInputs { q: q?, k: k?, v: v?, g: g?, beta: beta? };
            op.backward(&values, &sequences, &saved, &dy, &grads)?;
            if let Some(skip) = skip {
                let op = Skip { weight: &backward.shards.weight(skip)?, x: &values.v };
                op.backward(&dy, &grads.v, &backward.shards.gradient(skip)?)?;
            }
            Ok(())
        }))
    }
}
