//! QK-norm followed by RoPE, which a GPU runs as one kernel each way.

use super::gpu::{self, Form};
use super::{Norm, NormGrads};
use crate::ops::Rope;
use crate::quantize::Output;
use crate::{Result, Tensor};

impl Norm<'_> {
    /// Returns `rope.forward(y)`.
    pub fn forward_rotated(&self, x: &Tensor, rope: &Rope) -> Result<Tensor> {
        if !self.fuses(rope, x) {
            return rope.forward(&self.forward(x)?);
        }
        self.check(x, &[])?;
        rope.check(x)?;
        let y = x.empty_like()?;
        gpu::launch_forward(self, Form::Rotated(rope), x, None, None, Some(&Output::of(&y))).map(|()| y)
    }

    /// The backward of [`Self::forward_rotated`].
    pub fn backward_rotated(&self, x: &Tensor, rope: &Rope, grads: &NormGrads) -> Result<()> {
        if !self.fuses(rope, x) {
            let dy = &grads.dy.empty_like()?;
            rope.backward(grads.dy, &Output::of(dy))?;
            return self.backward(x, &NormGrads { dy, ..*grads });
        }
        self.check_backward(x, grads)?;
        rope.check(x)?;
        gpu::launch_backward(self, Form::Rotated(rope), x, grads)
    }

    /// Whether one warp holds a whole head, and so can trade the pairs' channels by shuffles.
    fn fuses(&self, rope: &Rope, x: &Tensor) -> bool {
        !x.device().is_cpu() && rope.stored == self.stored && rope.has_partners_in_vectors()
    }
}
