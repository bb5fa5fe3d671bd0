//! Ops that take each token alone.

use primus_rt_kernels::ops::{self, Activate, Activation};

use super::var::Outbox;
use super::{Tape, Var};
use crate::error::Result;
use crate::params::{Axis, Declare, ParamId, Parts};

/// `y = x weightᵀ + bias`.
#[derive(Clone, Copy)]
pub(crate) struct Linear {
    weight: ParamId,
    bias: Option<ParamId>,
}

impl Linear {
    /// One product for all of `outputs`, whose results lie side by side.
    pub fn new(declare: &mut Declare, outputs: Parts, input: Axis, bias: bool) -> Self {
        Self { weight: declare.matrix(outputs, input), bias: bias.then(|| declare.bias(outputs)) }
    }
}

impl Tape<'_> {
    pub fn linear(&mut self, x: Var, Linear { weight, bias }: Linear) -> Result<Var> {
        let y = ops::linear(&x.value, &self.shards.weight(weight)?)?;
        if let Some(bias) = bias {
            ops::add_bias(&self.shards.weight(bias)?, &y)?;
        }
        Ok(self.record(y, move |backward, dy| {
            ops::linear_input_grad(&dy, &backward.shards.weight(weight)?, &x.gradient.open()?)?;
            backward.for_weights(move |shards| {
                if let Some(bias) = bias {
                    ops::add_column_sums(&dy, &shards.gradient(bias)?)?;
                }
                Ok(ops::linear_weight_grad(&dy, &x.value, &shards.gradient(weight)?)?)
            });
            Ok(())
        }))
    }

    /// `activation(z)`, times `factor` if there is one.
    pub fn activate(&mut self, activation: Activation, z: Var, factor: Option<Var>) -> Result<Var> {
        let (factor, dfactor) = factor.map(|factor| (factor.value, factor.gradient)).unzip();
        let y = Activate { activation, z: &z.value, factor: factor.as_ref() }.forward()?;
        Ok(self.record(y, move |_, dy| {
            let (dz, dfactor) = (z.gradient.open()?, dfactor.map(Outbox::open).transpose()?);
            Ok(Activate { activation, z: &z.value, factor: factor.as_ref() }.backward(&dy, &dz, dfactor.as_ref())?)
        }))
    }
}
