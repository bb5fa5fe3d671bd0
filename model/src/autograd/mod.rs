//! The tape: a forward is written once, and each of its ops records its own backward.
//!
//! A recorded step owns the tensors that it saved, and names weights only by [`ParamId`](crate::params::ParamId).
//! So memory is released as the backward goes, and weights need not outlive their use. A collective is an op like
//! any other, whose backward is its transpose.

mod custom;
mod residual;
mod var;

use std::rc::Rc;

use primus_rt_kernels::Tensor;

pub(crate) use self::residual::{Residual, SumGradient};
pub(crate) use self::var::{GradReader, GradWriter, Saved, Var};
use crate::error::Result;
use crate::options::Recompute;
use crate::zero::ShardedParams;

type Step = Box<dyn FnOnce(&mut Backward) -> Result<()>>;
type WeightStep = Box<dyn FnOnce(&ShardedParams) -> Result<()>>;

/// ZigzagLayout one block's ops.
pub(crate) struct Tape<'a> {
    pub shards: &'a ShardedParams,
    /// Absent in evaluation, which saves nothing.
    pub recompute: Option<Recompute>,
    steps: Vec<Step>,
}

impl<'a> Tape<'a> {
    pub fn new(shards: &'a ShardedParams, recompute: Option<Recompute>) -> Self {
        Self { shards, recompute, steps: Vec::new() }
    }

    pub fn finish(self) -> Recording {
        Recording(self.steps)
    }

    /// ZigzagLayout `forward`. Under full recompute only its input is kept, and the backward starts by running it again.
    pub fn checkpoint(
        &mut self,
        stream: Residual,
        forward: impl Fn(&mut Tape, Residual) -> Result<Residual> + 'static,
    ) -> Result<Residual> {
        if self.recompute != Some(Recompute::Full) {
            return forward(self, stream);
        }
        let (x, dx) = stream.leave()?;
        let y = forward(&mut Tape::new(self.shards, None), Residual::entering(x.clone()).0)?.sum()?;
        let y = self.record(y, move |backward, dy| {
            let (mut tape, (input, dinput)) =
                (Tape::new(backward.shards, Some(Recompute::None)), Residual::entering(x));
            forward(&mut tape, input)?.into_gradient().send(&dy)?;
            tape.finish().run(backward)?;
            dx.send(&dinput.take()?)
        });
        Ok(y.into())
    }

    /// Makes `output` a variable, whose gradient `backward` will get.
    pub fn record(
        &mut self,
        output: Tensor,
        backward: impl FnOnce(&mut Backward, Tensor) -> Result<()> + 'static,
    ) -> Var {
        let (output, gradient) = Var::new(output);
        self.record_step(move |context| backward(context, gradient.take()?));
        output
    }

    pub fn record_step(&mut self, step: impl FnOnce(&mut Backward) -> Result<()> + 'static) {
        if self.recompute.is_some() {
            self.steps.push(Box::new(step));
        }
    }

    /// Offers selective recompute a cheap way to `y`, from what its op saves anyway. It may read no matrix.
    pub fn recomputable(&self, mut y: Var, remake: impl Fn(&ShardedParams) -> Result<Tensor> + 'static) -> Var {
        if self.recompute == Some(Recompute::Selective) {
            y.remake = Some(Rc::new(remake));
        }
        y
    }
}

/// One block's backward.
pub(crate) struct Recording(Vec<Step>);

impl Recording {
    pub fn backward(self, shards: &ShardedParams) -> Result<()> {
        self.run(&mut Backward { shards, put_off: None })
    }

    /// ZigzagLayout only what leads to the input's gradient, and returns the rest.
    pub fn backward_inputs(self, shards: &ShardedParams) -> Result<WeightSteps> {
        let mut backward = Backward { shards, put_off: Some(Vec::new()) };
        self.run(&mut backward)?;
        Ok(WeightSteps(backward.put_off.unwrap_or_default()))
    }

    fn run(self, backward: &mut Backward) -> Result<()> {
        self.0.into_iter().rev().try_for_each(|step| step(backward))
    }
}

/// The work of one block's backward that only makes weight gradients.
pub(crate) struct WeightSteps(Vec<WeightStep>);

impl WeightSteps {
    pub fn run(self, shards: &ShardedParams) -> Result<()> {
        self.0.into_iter().try_for_each(|step| step(shards))
    }
}

/// What a step of the backward works with.
pub(crate) struct Backward<'a> {
    pub shards: &'a ShardedParams,
    /// Present if weight gradients are for later.
    pub put_off: Option<Vec<WeightStep>>,
}

impl Backward<'_> {
    /// ZigzagLayout or puts off work that only makes weight gradients. It may read no matrix.
    pub fn for_weights(&mut self, step: impl FnOnce(&ShardedParams) -> Result<()> + 'static) -> Result<()> {
        match &mut self.put_off {
            Some(steps) => steps.push(Box::new(step)),
            None => step(self.shards)?,
        }
        Ok(())
    }
}
