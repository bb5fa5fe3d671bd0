//! Running a recorded backward: whole, or split into input gradients and weight gradients for zero-bubble schedules.

use super::ctx::Ctx;
use crate::error::Result;

/// The backward of one op.
pub(super) type Step = Box<dyn FnOnce(&mut Backward) -> Result<()>>;
type WeightStep = Box<dyn FnOnce(Ctx) -> Result<()>>;

/// The backward steps of one unit (the embedding, a layer or the head), in the order of the forward.
pub(crate) struct Recording(pub(super) Vec<Step>);

impl Recording {
    /// Computes the input's gradient and all weight gradients.
    pub fn backward(self, ctx: Ctx) -> Result<()> {
        self.run(&mut Backward { ctx, postponed: None, held: Vec::new() })
    }

    /// Computes the input's gradient, and returns the work that is left for the weight gradients.
    pub fn backward_inputs(self, ctx: Ctx) -> Result<WeightSteps> {
        let mut backward = Backward { ctx, postponed: Some(Vec::new()), held: Vec::new() };
        self.run(&mut backward)?;
        Ok(WeightSteps(backward.postponed.unwrap_or_default()))
    }

    pub(super) fn run(self, backward: &mut Backward) -> Result<()> {
        self.0.into_iter().rev().try_for_each(|step| step(backward))?;
        backward.run_held_steps()
    }
}

/// The postponed part of one unit's backward, which computes only weight gradients.
pub(crate) struct WeightSteps(Vec<WeightStep>);

impl WeightSteps {
    pub fn run(self, ctx: Ctx) -> Result<()> {
        self.0.into_iter().try_for_each(|step| step(ctx))
    }
}

/// The state of a running backward, which each op's step is given.
pub(crate) struct Backward<'a> {
    pub ctx: Ctx<'a>,
    /// The weight-gradient steps so far, if the schedule runs them later.
    postponed: Option<Vec<WeightStep>>,
    /// The weight-gradient steps that wait for a collective to overlap.
    held: Vec<WeightStep>,
}

impl Backward<'_> {
    /// Whether [`Self::for_weights`] postpones its work.
    pub fn postpones_weight_gradients(&self) -> bool {
        self.postponed.is_some()
    }

    /// Runs or postpones a `step` that computes only weight gradients.
    ///
    /// The step must read no weight matrix, since FSDP does not all-gather them for postponed work.
    pub fn for_weights(&mut self, step: impl FnOnce(Ctx) -> Result<()> + 'static) -> Result<()> {
        match &mut self.postponed {
            Some(steps) => steps.push(Box::new(step)),
            None => step(self.ctx)?,
        }
        Ok(())
    }

    /// Runs `work`, but holds its weight-gradient steps back until [`Self::run_held_steps`] or the unit's end. No step
    /// before then may add to the same gradients, so that the order of their sums stays.
    pub fn hold_weight_steps(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if self.postpones_weight_gradients() {
            return work(self);
        }
        self.postponed = Some(Vec::new());
        let result = work(self);
        self.held.extend(self.postponed.take().into_iter().flatten());
        result
    }

    /// Runs the steps that were [held back](Self::hold_weight_steps).
    pub fn run_held_steps(&mut self) -> Result<()> {
        WeightSteps(std::mem::take(&mut self.held)).run(self.ctx)
    }
}
