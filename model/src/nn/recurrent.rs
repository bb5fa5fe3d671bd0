//! The ops of recurrent mixers.

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::{
    self, Beta, CausalConv, ConvGrads, DecayGrads, DeltaInputs, DeltaRule, DeltaSaved, Sequences, Skip,
};

use super::{Cache, Context, SequenceMode};
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::options::Recompute;
use crate::parallel::Toward;
use crate::parallel::dense_copy;
use crate::params::{Declare, Dim, Init, ParamId};
use crate::zero::ShardedParams;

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
        shards: &ShardedParams,
        sequences: &Sequences,
        history: Option<&Tensor>,
        run: impl FnOnce(CausalConv) -> primus_rt_kernels::Result<T>,
    ) -> Result<T> {
        let (weight, bias) = (shards.optional_weight(self.filter)?, shards.optional_weight(self.bias)?);
        Ok(run(CausalConv { weight: weight.as_ref(), bias: bias.as_ref(), history, sequences })?)
    }

    /// The inputs just before each sequence of `x`, if there are any and the filter reads them.
    fn history(self, x: &Tensor, context: &Context, shards: &ShardedParams) -> Result<Option<Tensor>> {
        let halo = shards.optional_weight(self.filter)?.map_or(0, |filter| filter.width() - 1);
        match &context.earlier {
            SequenceMode::Decode(cache) if halo > 0 => slide(cache, x, halo).map(Some),
            SequenceMode::ContextParallel { runs, .. } if halo > 0 => runs.history(x, halo, shards).map(Some),
            _ => Ok(None),
        }
    }
}

/// Returns the last `halo` rows before `x`, which start as zeros, and caches the last ones with it.
fn slide(cache: &Cache, x: &Tensor, halo: usize) -> Result<Tensor> {
    let cached = cache.next(|| Tensor::zeros(x.device(), x.dtype(), halo, x.width()))?;
    let (before, new) = (dense_copy(&cached)?, x.height().min(halo));
    ops::copy(&before.rows(new..halo)?, &cached.rows(0..halo - new)?)?;
    ops::copy(&x.rows(x.height() - new..x.height())?, &cached.rows(halo - new..halo)?)?;
    Ok(before)
}

/// The parameters that set how fast a state fades: a rate per head, and a bias per gate.
#[derive(Clone, Copy)]
pub(crate) struct Decay {
    a_log: ParamId,
    dt_bias: ParamId,
}

impl Decay {
    /// `heads` and `gates` are those of the whole model. `exp(A_log)` starts uniform in `init_rate`.
    pub fn new(declare: &mut Declare, heads: usize, gates: Dim, init_rate: [f64; 2]) -> Self {
        let (heads, gates) = (Dim::exact(heads).cut(declare.tp), gates.cut(declare.tp));
        Self {
            a_log: declare.vector("A_log", heads, Init::LogOfUniform(init_rate.map(|rate| rate as f32))),
            dt_bias: declare.vector("dt_bias", gates, Init::InverseSoftplusOfLogUniform(INIT_TIME_STEP)),
        }
    }

    fn weights(self, shards: &ShardedParams) -> Result<[Tensor; 2]> {
        Ok([shards.weight(self.a_log)?, shards.weight(self.dt_bias)?])
    }

    fn gradients(self, shards: &ShardedParams) -> Result<[Tensor; 2]> {
        Ok([shards.gradient(self.a_log)?, shards.gradient(self.dt_bias)?])
    }
}

/// What the recurrence keeps of its forward.
enum Kept {
    All(DeltaSaved),
    /// Only the states that came from other ranks, if any did.
    Start(Option<Tensor>),
}

impl Kept {
    fn for_backward(self, op: DeltaRule, values: &DeltaInputs, sequences: &Sequences) -> Result<DeltaSaved> {
        Ok(match self {
            Self::All(saved) => saved,
            Self::Start(None) => op.forward(values, sequences)?.1,
            Self::Start(Some(states)) => {
                op.forward_from(values, sequences, op.summarize(values, sequences)?.1, &states)?.1
            }
        })
    }
}

impl Tape<'_> {
    pub fn conv_silu(&mut self, x: Var, conv: Conv, context: &Context) -> Result<Var> {
        let (sequences, runs) = (context.sequences.clone(), context.runs());
        let history = conv.history(&x.value, context, self.shards)?;
        let forward = {
            let (x, sequences, history) = (x.value.clone(), sequences.clone(), history.clone());
            move |shards: &ShardedParams| conv.with_op(shards, &sequences, history.as_ref(), |op| op.forward(&x))
        };
        let y = self.record(forward(self.shards)?, move |backward, dy| {
            let shards = backward.shards;
            let (dweight, dbias) = (shards.optional_gradient(conv.filter)?, shards.optional_gradient(conv.bias)?);
            let (dx, dhistory) = (&x.gradient.open()?, history.as_ref().map(Tensor::empty_like).transpose()?);
            let grads = ConvGrads { dx, dhistory: dhistory.as_ref(), dweight: dweight.as_ref(), dbias: dbias.as_ref() };
            conv.with_op(shards, &sequences, history.as_ref(), |op| op.backward(&x.value, &dy, &grads))?;
            runs.zip(dhistory).map_or(Ok(()), |(runs, dhistory)| runs.return_history(&dhistory, dx, shards))
        });
        Ok(self.recomputable(y, forward))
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
    pub fn delta_rule(
        &mut self,
        inputs: [Var; 5],
        op: DeltaRule,
        skip: Option<ParamId>,
        context: &Context,
    ) -> Result<Var> {
        let [q, k, v, g, beta] = inputs.each_ref().map(|input| input.value.clone());
        let (values, inputs) = (DeltaInputs { q, k, v, g, beta }, inputs.map(Var::save));
        let (sequences, runs, weight) = (context.sequences.clone(), context.runs(), self.shards.optional_weight(skip)?);
        let add_skip = |o| match &weight {
            Some(weight) => Skip { weight, x: &values.v }.forward(&o),
            None => Ok(o),
        };
        let ((o, saved), states) = match &context.earlier {
            SequenceMode::Local => (op.forward(&values, &sequences)?, None),
            SequenceMode::Decode(cache) => {
                let state = cache.next(|| op.zero_state(self.shards.device(), 1))?;
                return Ok(Var::new(add_skip(op.resume(&values, &sequences, &state)?)?).0);
            }
            SequenceMode::ContextParallel { runs, .. } => {
                let (summaries, prepared) = op.summarize(&values, &sequences)?;
                let states = runs.states(op, &summaries, Toward::Later, self.shards)?;
                (op.forward_from(&values, &sequences, prepared, &states)?, Some(states))
            }
        };
        let kept = if self.recompute == Some(Recompute::Selective) { Kept::Start(states) } else { Kept::All(saved) };
        let y = add_skip(o)?;
        Ok(self.record(y, move |backward, dy| {
            let shards = backward.shards;
            let [q, k, v, g, beta] = inputs.each_ref().map(|(value, _)| value(shards));
            let values = DeltaInputs { q: q?, k: k?, v: v?, g: g?, beta: beta? };
            let saved = kept.for_backward(op, &values, &sequences)?;
            let [q, k, v, g, beta] = inputs.map(|(_, gradient)| gradient.open());
            let grads = DeltaInputs { q: q?, k: k?, v: v?, g: g?, beta: beta? };
            if let Some(runs) = runs {
                let summaries = op.summarize_backward(&values, &sequences, &saved, &dy)?;
                let d_states = runs.states(op, &summaries, Toward::Earlier, shards)?;
                op.backward_from(&values, &sequences, &saved, &dy, &d_states, &grads)?;
            } else {
                op.backward(&values, &sequences, &saved, &dy, &grads)?;
            }
            if let Some(skip) = skip {
                Skip { weight: &shards.weight(skip)?, x: &values.v }.backward(
                    &dy,
                    &grads.v,
                    &shards.gradient(skip)?,
                )?;
            }
            Ok(())
        }))
    }
}
