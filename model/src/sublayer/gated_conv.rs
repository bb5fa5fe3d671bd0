//! The gated short convolution, a mixer that sees only a few tokens back.

use super::{Sublayer, output};
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::nn::{Conv, Linear, LinearInput, TokenInfo};
use crate::params::{Declare, Dim};
use crate::spec::{ConvSpec, ModelSpec};

/// `o_proj(C ∘ conv(B ∘ x))`, where x, B and C are projections as wide as the model.
pub(super) struct GatedConv {
    /// The fused projection to `x | B | C`.
    input: Linear,
    /// The padded width of this rank's channels of each.
    width: usize,
    conv: Conv,
    output: Linear,
}

impl Sublayer for GatedConv {
    fn forward(&self, t: &mut Tape, x: LinearInput, tokens: &TokenInfo) -> Result<Var> {
        let [xb, c] = t.column_linear(x, self.input)?.split([2 * self.width, self.width])?;
        let y = t.gated_conv(xb, c, self.conv, tokens)?;
        t.row_linear(y, self.output)
    }

    fn input_projection(&self) -> Option<Linear> {
        Some(self.input)
    }
}

impl GatedConv {
    pub fn new(declare: &mut Declare, model: &ModelSpec, &ConvSpec { size, bias }: &ConvSpec) -> Self {
        let channels = Dim::part(model.hidden_size, declare.tp);
        let inputs = ["x_proj", "b_proj", "c_proj"].map(|name| (name, channels));
        let filters = [("conv1d", channels)];
        Self {
            input: Linear::new(declare, &inputs, Dim::padded(model.hidden_size), bias),
            width: channels.stored(),
            conv: Conv { filter: Some(declare.filter(&filters, size)), bias: bias.then(|| declare.bias(&filters)) },
            output: output(declare, model, "o_proj", channels, bias),
        }
    }
}
