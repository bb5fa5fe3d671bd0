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

    fn replay(&self, t: &mut Tape, x: LinearInput, _: &TokenInfo) -> Result<Var> {
        t.mlp(x, self.0.without_output())
    }

    fn input_projection(&self) -> Option<Linear> {
        Some(self.0.up)
    }
}

impl Mlp {
    pub fn new(declare: &mut Declare, model: &ModelSpec, dense: DenseSpec) -> Self {
        let inner = Dim::part(dense.size, declare.tp);
        let inputs = Vec::from_iter(input_names(dense.gated).iter().map(|&name| (name, inner)));
        let input = Linear::new(declare, &inputs, Dim::padded(model.hidden_size), dense.bias);
        let activation = activation_op(dense.activation, dense.gated);
        Self(nn::Mlp::new(input, activation, output(declare, model, "down_proj", inner, dense.bias)))
    }
}

/// The projections that an MLP's first GEMM stacks.
pub(super) fn input_names(gated: bool) -> &'static [&'static str] {
    if gated { &["gate_proj", "up_proj"] } else { &["up_proj"] }
}

/// The kernels' form of an MLP's activation.
pub(super) fn activation_op(activation: MlpActivation, gated: bool) -> ops::MlpActivation {
    let function = match activation {
        MlpActivation::Silu => Activation::Silu,
        MlpActivation::GeluTanh => Activation::GeluTanh,
        MlpActivation::Gelu => Activation::Gelu,
        MlpActivation::Relu => Activation::Relu,
        MlpActivation::ReluSquared => Activation::ReluSquared,
    };
    ops::MlpActivation { function, gated }
}
