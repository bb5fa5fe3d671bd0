//! The dense MLP.

use primus_rt_kernels::ops::Activation;

use super::{Sublayer, output};
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::nn::{Linear, LinearInput, TokenInfo};
use crate::params::{Declare, Dim};
use crate::spec::{DenseSpec, ModelSpec};

/// `down(silu(gate x) ∘ up x)`, or `down(gelu(up x))`.
pub(super) struct Mlp {
    gated: bool,
    /// The fused projection to `gate | up`, or to `up` alone.
    input: Linear,
    down: Linear,
}

impl Sublayer for Mlp {
    fn forward(&self, t: &mut Tape, x: LinearInput, _: &TokenInfo) -> Result<Var> {
        if self.gated {
            return t.swiglu(x, self.input, self.down);
        }
        let x = t.column_linear(x, self.input)?;
        let y = t.activate(Activation::GeluTanh, x, None)?;
        t.row_linear(y, self.down)
    }

    fn input_projection(&self) -> Option<Linear> {
        Some(self.input)
    }
}

impl Mlp {
    pub fn new(declare: &mut Declare, model: &ModelSpec, dense: DenseSpec, gated: bool) -> Self {
        let inner = Dim::part(dense.size, declare.tp);
        let inputs = [("gate_proj", inner), ("up_proj", inner)];
        let inputs = if gated { &inputs } else { &inputs[1..] };
        let input = Linear::new(declare, inputs, Dim::padded(model.hidden_size), dense.bias);
        Self { gated, input, down: output(declare, model, "down_proj", inner, dense.bias) }
    }
}
