//! Rotary position embeddings (RoPE).

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::{self, NormGrads, Sequences};

use super::norm::Norm;
use super::token_info::TokenInfo;
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::spec::RopeSpec;

/// RoPE on some channels of each head.
#[derive(Clone, Copy)]
pub(crate) struct Rope {
    pub spec: RopeSpec,
    /// The width of a head, padding included.
    pub stored: usize,
    /// The first channel of a head that is rotated.
    pub first: usize,
}

impl Rope {
    fn op<'a>(self, frequencies: &'a Tensor, sequences: &'a Sequences) -> ops::Rope<'a> {
        let Self { spec, stored, first } = self;
        let scale = spec.magnification() as f32;
        ops::Rope { frequencies, stored, first, interleaved: spec.interleaved, scale, sequences }
    }
}

impl Tape<'_> {
    /// Rotates each head of `x` by its token's position in its document.
    pub fn rope(&mut self, x: Var, rope: Rope, tokens: &TokenInfo) -> Result<Var> {
        let frequencies = tokens.rope_frequencies.get(self.ctx.device, rope.spec)?;
        let sequences = tokens.sequences.clone();
        let y = rope.op(&frequencies, &sequences).forward(&x.value)?;
        Ok(self.record(y, move |_, dy| Ok(rope.op(&frequencies, &sequences).backward(&dy, &x.gradient.output()?)?)))
    }

    /// QK-norm and then RoPE, fused.
    pub fn norm_and_rope(&mut self, x: Var, norm: Norm, rope: Rope, tokens: &TokenInfo) -> Result<Var> {
        let frequencies = tokens.rope_frequencies.get(self.ctx.device, rope.spec)?;
        let sequences = tokens.sequences.clone();
        let y = norm.with_op(self.ctx, None, |op| op.forward_rotated(&x.value, &rope.op(&frequencies, &sequences)))?;
        let (x, dx) = x.keep();
        Ok(self.record(y, move |backward, dy| {
            let ctx = backward.ctx;
            let x = x.take(ctx)?;
            let (dweight, dbias) = &norm.gradients(ctx)?;
            let grads =
                NormGrads { dy: &dy, bypass: None, dx: &dx.output()?, dz: None, dweight, dbias: dbias.as_ref() };
            norm.with_op(ctx, None, |op| op.backward_rotated(&x, &rope.op(&frequencies, &sequences), &grads))
        }))
    }
}
