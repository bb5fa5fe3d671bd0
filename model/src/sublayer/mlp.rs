//! The dense MLP.

use primus_rt_kernels::ops::Activation;

use super::{Sublayer, output};
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::nn::{Linear, LinearInput, TokenInfo};
use crate::params::{Declare, Dim};
use crate::spec::{DenseSpec, MlpActivation, ModelSpec};

/// `down(activation(gate x) ∘ up x)` if it is gated, and otherwise `down(activation(up x))`.
pub(super) struct Mlp {
    activation: Activation,
    gated: bool,
    /// This rank's share of the inner width, with its padding.
    width: usize,
    /// The fused projection to `gate | up`, or to `up` alone.
    input: Linear,
    down: Linear,
}

impl Sublayer for Mlp {
    fn forward(&self, t: &mut Tape, x: LinearInput, _: &TokenInfo) -> Result<Var> {
        if self.gated && self.activation == Activation::Silu {
            return t.swiglu(x, self.input, self.down);
        }
        let x = t.column_linear(x, self.input)?;
        let y = if self.gated {
            let [gate, up] = x.split([self.width; 2])?;
            t.activate(self.activation, gate, Some(up))?
        } else {
            t.activate(self.activation, x, None)?
        };
        t.row_linear(y, self.down)
    }

    fn input_projection(&self) -> Option<Linear> {
        Some(self.input)
    }
}

impl Mlp {
    pub fn new(declare: &mut Declare, model: &ModelSpec, dense: DenseSpec) -> Self {
        let activation = match dense.activation {
            MlpActivation::Silu => Activation::Silu,
            MlpActivation::GeluTanh => Activation::GeluTanh,
        };
        let inner = Dim::part(dense.size, declare.tp);
        let inputs = [("gate_proj", inner), ("up_proj", inner)];
        let inputs = if dense.gated { &inputs } else { &inputs[1..] };
        let input = Linear::new(declare, inputs, Dim::padded(model.hidden_size), dense.bias);
        Self {
            activation,
            gated: dense.gated,
            width: inner.stored(),
            input,
            down: output(declare, model, "down_proj", inner, dense.bias),
        }
    }
}
