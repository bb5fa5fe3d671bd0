//! The tape: a forward is written once, and each of its ops records its own backward.
//!
//! A recorded step owns the tensors that it saved, and names weights only by [`ParamId`](crate::params::ParamId).
//! So memory is released as the backward goes, and weights need not outlive their use.

mod attention;
mod context;
mod dense;
mod ends;
mod norm;
mod recurrent;
mod var;

use primus_rt_kernels::Tensor;

pub(crate) use self::attention::Rope;
pub(crate) use self::context::{Cache, Context};
pub(crate) use self::dense::Linear;
pub(crate) use self::ends::{Embedding, Head, Targets};
pub(crate) use self::norm::{Norm, Stream};
pub(crate) use self::recurrent::{Conv, Decay};
pub(crate) use self::var::Var;
use crate::error::Result;
use crate::params::Shards;

type Step = Box<dyn FnOnce(&mut Backward) -> Result<()>>;
type WeightStep = Box<dyn FnOnce(&Shards) -> Result<()>>;

/// Runs one block's ops.
pub(crate) struct Tape<'a> {
    shards: &'a Shards,
    /// Absent in evaluation, which saves nothing.
    steps: Option<Vec<Step>>,
}

impl Tape<'_> {
    /// Makes `output` a variable, whose gradient `backward` will get.
    fn record(&mut self, output: Tensor, backward: impl FnOnce(&mut Backward, Tensor) -> Result<()> + 'static) -> Var {
        let (output, gradient) = Var::new(output);
        self.push(move |context| backward(context, gradient.take()?));
        output
    }

    fn push(&mut self, step: impl FnOnce(&mut Backward) -> Result<()> + 'static) {
        if let Some(steps) = &mut self.steps {
            steps.push(Box::new(step));
        }
    }
}

/// What a step of the backward works with.
struct Backward<'a> {
    shards: &'a Shards,
    weight_steps: Vec<WeightStep>,
}

impl Backward<'_> {
    /// Sets apart work that only makes weight gradients. No other step depends on it, so it may run at any later time.
    fn for_weights(&mut self, step: impl FnOnce(&Shards) -> Result<()> + 'static) {
        self.weight_steps.push(Box::new(step));
    }
}

/// A micro-batch whose forward has run: what its backward needs, block by block.
#[must_use = "a forward has already added to the head's gradient, so its backward must follow"]
pub struct Pass {
    records: bool,
    blocks: Vec<Vec<Step>>,
}

impl Pass {
    pub(crate) fn new(records: bool) -> Self {
        Self { records, blocks: Vec::new() }
    }

    /// Runs the forward of the next block.
    pub(crate) fn block<T>(&mut self, shards: &mut Shards, forward: impl FnOnce(&mut Tape) -> Result<T>) -> Result<T> {
        shards.acquire(self.blocks.len())?;
        let mut tape = Tape { shards, steps: self.records.then(Vec::new) };
        let output = forward(&mut tape)?;
        self.blocks.push(tape.steps.unwrap_or_default());
        Ok(output)
    }

    /// Adds this micro-batch's gradients to those in `shards`.
    ///
    /// If it is the step's `last`, each block's sum over the ranks starts as soon as that block is done.
    pub fn backward(self, shards: &mut Shards, last: bool) -> Result<()> {
        for (block, steps) in self.blocks.into_iter().enumerate().rev() {
            let mut context = Backward { shards, weight_steps: Vec::new() };
            for step in steps.into_iter().rev() {
                step(&mut context)?;
                context.weight_steps.drain(..).try_for_each(|step| step(context.shards))?;
            }
            if last {
                shards.reduce(block)?;
            }
        }
        Ok(())
    }
}
