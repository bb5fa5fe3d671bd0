//! The ops of recurrent mixers.

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::{self, Beta, CausalConv, DecayGrads, DeltaInputs, DeltaRule, Sequences};

use super::var::Outbox;
use super::{Tape, Var};
use crate::error::Result;
use crate::params::ParamId;

/// The parameters that turn `a` into a log decay.
#[derive(Clone, Copy)]
pub(crate) struct Decay {
    pub a_log: ParamId,
    pub dt_bias: ParamId,
    pub lower_bound: Option<f32>,
}

impl Decay {
    fn op<'a>(self, a_log: &'a Tensor, dt_bias: &'a Tensor) -> ops::Decay<'a> {
        ops::Decay { a_log, dt_bias, lower_bound: self.lower_bound }
    }
}

impl Tape<'_> {
    /// A causal depthwise convolution, if there is a `filter`, and then SiLU.
    pub fn conv_silu(&mut self, x: Var, filter: Option<ParamId>, sequences: &Sequences) -> Result<Var> {
        let weight = filter.map(|filter| self.shards.weight(filter)).transpose()?;
        let y = CausalConv { weight: weight.as_ref(), sequences }.forward(&x.value)?;
        let sequences = sequences.clone();
        Ok(self.record(y, move |backward, dy| {
            let weight = filter.map(|filter| backward.shards.weight(filter)).transpose()?;
            let dweight = filter.map(|filter| backward.shards.gradient(filter)).transpose()?;
            let op = CausalConv { weight: weight.as_ref(), sequences: &sequences };
            Ok(op.backward(&x.value, &dy, &x.gradient.open()?, dweight.as_ref())?)
        }))
    }

    pub fn log_decay(&mut self, a: Var, decay: Decay) -> Result<Var> {
        let Decay { a_log, dt_bias, .. } = decay;
        let g = decay.op(&self.shards.weight(a_log)?, &self.shards.weight(dt_bias)?).forward(&a.value)?;
        Ok(self.record(g, move |backward, dg| {
            let shards = backward.shards;
            let (da, da_log, ddt_bias) = (&a.gradient.open()?, &shards.gradient(a_log)?, &shards.gradient(dt_bias)?);
            let (a_log, dt_bias) = (shards.weight(a_log)?, shards.weight(dt_bias)?);
            Ok(decay.op(&a_log, &dt_bias).backward(&a.value, &dg, &DecayGrads { da, da_log, ddt_bias })?)
        }))
    }

    pub fn beta(&mut self, b: Var, op: Beta) -> Result<Var> {
        let beta = op.forward(&b.value)?;
        Ok(self.record(beta, move |_, dbeta| Ok(op.backward(&b.value, &dbeta, &b.gradient.open()?)?)))
    }

    /// `inputs` are q, k, v, the log decay and β.
    pub fn delta_rule(&mut self, inputs: [Var; 5], op: DeltaRule, sequences: &Sequences) -> Result<Var> {
        let [q, k, v, g, beta] = inputs.each_ref().map(|input| input.value.clone());
        let (values, gradients) = (DeltaInputs { q, k, v, g, beta }, inputs.map(|input| input.gradient));
        let (o, saved) = op.forward(&values, sequences)?;
        let sequences = sequences.clone();
        Ok(self.record(o, move |_, d_o| {
            let [q, k, v, g, beta] = gradients.map(Outbox::open);
            let grads = DeltaInputs { q: q?, k: k?, v: v?, g: g?, beta: beta? };
            Ok(op.backward(&values, &sequences, &saved, &d_o, &grads)?)
        }))
    }
}
