//! The short causal convolution in front of a recurrent layer, and the gated one that is a mixer itself.

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::{self, CausalConv, ConvGrads, Sequences};
use primus_rt_kernels::quantize::Output;

use super::decode_cache::DecodeCache;
use super::token_info::{SequenceMode, TokenInfo};
use crate::autograd::{Ctx, GradWriter, Saved, Tape, Var};
use crate::contiguous::dense_copy;
use crate::error::Result;
use crate::params::ParamId;

/// A causal depthwise convolution. Without a filter it is the identity.
#[derive(Clone, Copy)]
pub(crate) struct Conv {
    pub filter: Option<ParamId>,
    pub bias: Option<ParamId>,
}

impl Conv {
    /// The halo of `x`: the inputs just before each of its sequences, from the decode cache or from another rank.
    fn halo(self, ctx: Ctx, x: &Tensor, tokens: &TokenInfo) -> Result<Option<Tensor>> {
        let rows = self.filter.map_or(0, |filter| filter.shape()[1] - 1);
        match &tokens.mode {
            SequenceMode::Decode(cache) if rows > 0 => slide(cache, x, rows).map(Some),
            SequenceMode::ContextParallel { zigzag, .. } if rows > 0 => zigzag.exchange_halo(ctx, x, rows).map(Some),
            _ => Ok(None),
        }
    }
}

/// Returns the cached `halo` rows before `x`, which start as zeros, and caches the last `halo` rows including `x`.
fn slide(cache: &DecodeCache, x: &Tensor, halo: usize) -> Result<Tensor> {
    let cached = cache.next(|| Tensor::zeros(x.device(), x.dtype(), halo, x.width()))?;
    let before = dense_copy(&cached)?;
    let new = x.height().min(halo);
    ops::copy(&before.rows(new..halo)?, &cached.rows(0..halo - new)?)?;
    ops::copy(&x.rows(x.height() - new..x.height())?, &cached.rows(halo - new..halo)?)?;
    Ok(before)
}

/// One call of a convolution with its saved inputs, from which the forward, its recompute and the backward all run.
#[derive(Clone)]
struct ConvCall {
    conv: Conv,
    x: Saved,
    halo: Option<Saved>,
    gate: Option<Saved>,
    sequences: Sequences,
}

impl ConvCall {
    /// Calls `run` with the kernel's arguments and the input.
    fn with_op<T>(&self, ctx: Ctx, run: impl FnOnce(CausalConv, &Tensor) -> Result<T>) -> Result<T> {
        let weight = ctx.params.optional_weight(self.conv.filter)?;
        let bias = ctx.params.optional_weight(self.conv.bias)?;
        let halo = self.halo.as_ref().map(|halo| halo.get(ctx)).transpose()?;
        let gate = self.gate.as_ref().map(|gate| gate.get(ctx)).transpose()?;
        let op = CausalConv {
            weight: weight.as_ref(),
            bias: bias.as_ref(),
            history: halo.as_ref(),
            gate: gate.as_ref(),
            sequences: &self.sequences,
        };
        run(op, &self.x.get(ctx)?)
    }

    fn forward(&self, ctx: Ctx) -> Result<Tensor> {
        self.with_op(ctx, |op, x| Ok(op.forward(x)?))
    }
}

impl Tape<'_> {
    /// `silu(conv(x))`. The filter does not reach across document boundaries.
    pub fn conv_silu(&mut self, x: Var, conv: Conv, tokens: &TokenInfo) -> Result<Var> {
        self.record_conv(x, None, conv, tokens)
    }

    /// `gate ∘ conv(a ∘ b)` in one kernel, where `halves` is `a | b`.
    pub fn gated_conv(&mut self, halves: Var, gate: Var, conv: Conv, tokens: &TokenInfo) -> Result<Var> {
        self.record_conv(halves, Some(gate), conv, tokens)
    }

    fn record_conv(&mut self, x: Var, gate: Option<Var>, conv: Conv, tokens: &TokenInfo) -> Result<Var> {
        let zigzag = tokens.zigzag();
        let halo = self.once(|| conv.halo(self.ctx, &x.value, tokens))?.map(Saved::keep);
        let (x, dx) = x.keep();
        let (gate, dgate) = gate.map(Var::keep).unzip();
        let call = ConvCall { conv, x, halo, gate, sequences: tokens.sequences.clone() };
        let recompute = call.clone();
        let y = self.record(call.forward(self.ctx)?, move |backward, dy| {
            let ctx = backward.ctx;
            let dweight = ctx.optional_gradient_or_scratch(conv.filter)?;
            let dbias = ctx.optional_gradient_or_scratch(conv.bias)?;
            // Another rank's share of the halo's gradient is added to dx, so that cannot be quantized yet.
            let dx = &if zigzag.is_some() { Output::of(&dx.open()?) } else { dx.output()? };
            let dgate = dgate.map(GradWriter::output).transpose()?;
            call.with_op(ctx, |op, x| {
                let dhalo = op.history.map(Tensor::empty_like).transpose()?;
                let grads = ConvGrads {
                    dx,
                    dhistory: dhalo.as_ref(),
                    dweight: dweight.as_ref(),
                    dbias: dbias.as_ref(),
                    dgate: dgate.as_ref(),
                };
                op.backward(x, &dy, &grads)?;
                zigzag
                    .zip(dhalo)
                    .map_or(Ok(()), |(zigzag, dhalo)| zigzag.exchange_halo_backward(ctx, &dhalo, dx.plain()?))
            })
        });
        Ok(self.recomputable(y, move |ctx| recompute.forward(ctx)))
    }
}
