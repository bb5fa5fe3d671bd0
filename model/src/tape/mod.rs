//! The tape: a forward is written once, and each of its ops records its own backward.
//!
//! A recorded step owns the tensors that it saved, and names weights only by [`ParamId`](crate::params::ParamId).
//! So memory is released as the backward goes, and weights need not outlive their use. A collective is an op like
//! any other, whose backward is its transpose.

mod attention;
mod context;
mod custom;
mod dense;
mod dispatch;
mod ends;
mod experts;
mod heads;
mod loss;
mod norm;
mod product;
mod recurrent;
mod relay;
mod ring;
mod route;
mod rows;
mod stack;
mod stream;
mod var;
mod weight;
mod wide_norm;

use std::rc::Rc;

use primus_rt_kernels::Tensor;

pub(crate) use self::attention::Rope;
pub(crate) use self::context::{Cache, Context, Earlier};
pub(crate) use self::dense::Linear;
pub(crate) use self::ends::Embedding;
pub(crate) use self::experts::Experts;
pub(crate) use self::heads::SharedHeads;
pub(crate) use self::loss::{Head, Targets};
pub(crate) use self::norm::Norm;
pub(crate) use self::recurrent::{Conv, Decay};
pub(crate) use self::route::{Owners, Router};
pub(crate) use self::rows::{RowCut, dense_as};
pub(crate) use self::stack::Stack;
pub(crate) use self::stream::{Stream, SumGradient};
pub(crate) use self::var::{Inbox, Var};
pub(crate) use self::wide_norm::WideNorm;
use crate::error::Result;
use crate::options::Recompute;
use crate::zero::ShardedParams;

type Step = Box<dyn FnOnce(&mut Backward) -> Result<()>>;
type WeightStep = Box<dyn FnOnce(&ShardedParams) -> Result<()>>;

/// Runs one block's ops.
pub(crate) struct Tape<'a> {
    shards: &'a ShardedParams,
    /// Absent in evaluation, which saves nothing.
    recompute: Option<Recompute>,
    steps: Vec<Step>,
}

impl<'a> Tape<'a> {
    pub fn new(shards: &'a ShardedParams, recompute: Option<Recompute>) -> Self {
        Self { shards, recompute, steps: Vec::new() }
    }

    pub fn finish(self) -> Recording {
        Recording(self.steps)
    }

    /// Runs `forward`. Under full recompute only its input is kept, and the backward starts by running it again.
    pub fn replayable(
        &mut self,
        stream: Stream,
        forward: impl Fn(&mut Tape, Stream) -> Result<Stream> + 'static,
    ) -> Result<Stream> {
        if self.recompute != Some(Recompute::Full) {
            return forward(self, stream);
        }
        let (x, dx) = stream.leave()?;
        let y = forward(&mut Tape::new(self.shards, None), Stream::entering(x.clone()).0)?.sum()?;
        let y = self.record(y, move |backward, dy| {
            let (mut tape, (input, dinput)) = (Tape::new(backward.shards, Some(Recompute::None)), Stream::entering(x));
            forward(&mut tape, input)?.into_gradient().send(&dy)?;
            tape.finish().run(backward)?;
            dx.send(&dinput.take()?)
        });
        Ok(y.into())
    }

    /// Makes `output` a variable, whose gradient `backward` will get.
    fn record(&mut self, output: Tensor, backward: impl FnOnce(&mut Backward, Tensor) -> Result<()> + 'static) -> Var {
        let (output, gradient) = Var::new(output);
        self.record_step(move |context| backward(context, gradient.take()?));
        output
    }

    fn record_step(&mut self, step: impl FnOnce(&mut Backward) -> Result<()> + 'static) {
        if self.recompute.is_some() {
            self.steps.push(Box::new(step));
        }
    }

    /// Offers selective recompute a cheap way to `y`, from what its op saves anyway. It may read no matrix.
    fn remakeable(&self, mut y: Var, remake: impl Fn(&ShardedParams) -> Result<Tensor> + 'static) -> Var {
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

    /// Runs only what leads to the input's gradient, and returns the rest.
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
struct Backward<'a> {
    shards: &'a ShardedParams,
    /// Present if weight gradients are for later.
    put_off: Option<Vec<WeightStep>>,
}

impl Backward<'_> {
    /// Runs or puts off work that only makes weight gradients. It may read no matrix.
    fn for_weights(&mut self, step: impl FnOnce(&ShardedParams) -> Result<()> + 'static) -> Result<()> {
        match &mut self.put_off {
            Some(steps) => steps.push(Box::new(step)),
            None => step(self.shards)?,
        }
        Ok(())
    }
}
