//! The dense MLP.

use primus_rt_kernels::ops::{self, Activation};

use super::{Sublayer, output};
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::nn::{self, Linear, LinearInput, TokenInfo};
use crate::params::{Declare, Dim};
use crate::spec::{DenseSpec, MlpActivation, ModelSpec};

/// `down(activation(gate x) ∘ up x)` if it is gated, and otherwise `down(activation(up x))`.
pub(super) struct Mlp(nn::Mlp);

impl Sublayer for Mlp {
    fn forward(&self, t: &mut Tape, x: LinearInput, _: &TokenInfo) -> Result<Var> {
        t.mlp(x, self.0)
    }

    fn input_projection(&self) -> Option<Linear> {
        Some(self.0.up)
    }
}

impl Mlp {
    pub fn new(declare: &mut Declare, model: &ModelSpec, dense: DenseSpec) -> Self {
        let function = match dense.activation {
            MlpActivation::Silu => Activation::Silu,
            MlpActivation::GeluTanh => Activation::GeluTanh,
        };
        let inner = Dim::part(dense.size, declare.tp);
        let inputs = [("gate_proj", inner), ("up_proj", inner)];
        let inputs = if dense.gated { &inputs } else { &inputs[1..] };
        let input = Linear::new(declare, inputs, Dim::padded(model.hidden_size), dense.bias);
        let activation = ops::MlpActivation { function, gated: dense.gated };
        Self(nn::Mlp::new(input, activation, output(declare, model, "down_proj", inner, dense.bias)))
    }
}
