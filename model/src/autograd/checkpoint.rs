//! Activation checkpointing: recomputing activations in the backward instead of keeping them.

use primus_rt_kernels::Tensor;

use super::ctx::Ctx;
use super::replay::{Kept, Replay};
use super::residual::Residual;
use super::saved::Saved;
use super::tape::Tape;
use super::var::Var;
use crate::error::Result;
use crate::options::Recompute;

impl Tape<'_> {
    /// Runs `forward`. Under full recompute the backward starts by running it again, so it saves only its input, and
    /// the results of [`Self::once`].
    pub fn checkpoint(
        &mut self,
        input: Residual,
        forward: impl Fn(&mut Tape, Residual) -> Result<Residual> + 'static,
    ) -> Result<Residual> {
        if self.recompute() != Some(Recompute::Full) {
            return forward(self, input);
        }
        let (x, dx) = input.into_output()?;
        let (unrecorded, _) = Residual::from_input(x.clone());
        let kept = Kept::default();
        let y = forward(&mut Tape::new(self.ctx, None).replaying(Replay::Later(kept.clone())), unrecorded)?.sum()?;
        let x = Saved::keep(x);
        let y = self.record(y, move |backward, dy| {
            let mut tape = Tape::new(backward.ctx, Some(Recompute::None)).replaying(Replay::Now(kept));
            let (input, dinput) = Residual::from_input(x.take(backward.ctx)?);
            forward(&mut tape, input)?.into_gradient().send(&dy)?;
            tape.finish().run(backward)?;
            dx.send(&dinput.take()?)
        });
        Ok(y.into())
    }

    /// Under selective recompute, lets the op that reads `y` save `compute` instead of the value.
    ///
    /// `compute` should be cheap and capture only what is saved anyway. It must read no weight matrix, since it may
    /// run with the postponed weight gradients.
    pub fn recomputable(&self, mut y: Var, compute: impl Fn(Ctx) -> Result<Tensor> + 'static) -> Var {
        if self.recompute() == Some(Recompute::Selective) {
            y.recompute = Some(Saved::recompute(compute));
        }
        y
    }
}
