//! The gradient of a linear layer's output, on its way from the kernels that write it to the layer's GEMMs.

use primus_rt_kernels::quantize::{Fp8Reader, Written};
use primus_rt_kernels::{Tensor, ops};

use super::arriving::{Arriving, Role};
use super::linear::{Linear, biased_columns};
use super::operands::Operands;
use crate::autograd::{Ctx, GradWriter, Var};
use crate::error::Result;
use crate::parallel::TokenLayout;

/// What reads the gradient of a linear layer's output: its GEMMs, its bias, and any residual that it added.
pub(super) struct OutputGradient {
    linear: Linear,
    layout: TokenLayout,
    residual: Option<GradWriter>,
}

impl OutputGradient {
    pub fn new(linear: Linear, layout: &TokenLayout, residual: Option<Var>) -> Self {
        Self { linear, layout: layout.clone(), residual: residual.map(|residual| residual.gradient) }
    }

    /// How the gradient of the output `y` is read, if the kernels that compute it can write it in FP8.
    pub fn reader(&self, ctx: Ctx, y: &Tensor) -> Result<Option<Fp8Reader>> {
        let Linear { weight, bias } = self.linear;
        let quantizer = weight.gradient_quantizer(ctx)?.filter(|_| matches!(self.layout, TokenLayout::Local));
        let shape = [y.height(), weight.fp8_rows()];
        let reads_plain = bias.is_some() || self.residual.is_some();
        Ok(quantizer.and_then(|quantizer| Fp8Reader::new(ctx.device, quantizer, shape, reads_plain)))
    }

    /// Passes `dy` to the bias and the residual, and starts reading each of its chunks as an operand.
    pub fn start(self, ctx: Ctx, mut dy: Written) -> Result<Vec<Arriving>> {
        let Linear { weight, bias } = self.linear;
        if let Some(dbias) = ctx.params.optional_gradient(bias)? {
            ops::add_column_sums(&biased_columns(&dbias, &dy.plain()?)?, &dbias)?;
        }
        if let Some(residual) = self.residual {
            residual.send(dy.plain()?)?;
        }
        let Some(quantized) = dy.quantized.take() else {
            return Arriving::start(ctx, dy.plain()?, &self.layout, weight, Role::OutputGradient);
        };
        let plain = (!weight.is_all_fp8()).then(|| dy.plain().and_then(|dy| dy.columns(weight.fp8_rows()..dy.width())));
        let operands = Operands { plain: plain.transpose()?, ..weight.fp8_operand(quantized, false) };
        Ok(vec![Arriving::Ready(weight.gradient_copies(ctx, operands)?)])
    }
}
