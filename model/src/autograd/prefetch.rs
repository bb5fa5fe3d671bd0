//! Starting what a weight gradient will wait for, such as the all-gather of a saved input, well before it.

use super::backward::Backward;
use super::ctx::Ctx;
use crate::error::Result;

type Prefetch = Box<dyn FnOnce(Ctx) -> Result<()>>;

/// Work that earlier ops have asked a later op's backward to start for them.
#[derive(Default)]
pub(crate) struct Prefetches(Vec<Prefetch>);

impl Prefetches {
    pub(super) fn add(&mut self, start: impl FnOnce(Ctx) -> Result<()> + 'static) {
        self.0.push(Box::new(start));
    }

    /// Starts them now or, if the weight gradients are postponed, ahead of those. It then runs the steps that the next
    /// sublayer's backward held back, which hide the all-gather that this one has just started.
    pub fn start(self, backward: &mut Backward) -> Result<()> {
        self.0.into_iter().try_for_each(|start| backward.for_weights(start))?;
        backward.run_held_steps()
    }
}
