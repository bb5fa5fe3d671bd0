//! Starting what a weight gradient will wait for, such as the all-gather of a saved input, well before it.

use super::backward::Backward;
use super::ctx::Ctx;
use super::tape::Tape;
use crate::error::Result;

type Prefetch = Box<dyn FnOnce(Ctx) -> Result<()>>;

/// Work that earlier ops have asked a later op's backward to start for them.
#[derive(Default)]
pub(crate) struct Prefetches(Vec<Prefetch>);

impl Tape<'_> {
    /// Offers `start` to the next op that [takes](Self::take_prefetches) it. There may be none, so the weight gradient
    /// must also work without it.
    pub fn prefetch_for_weight_grad(&mut self, start: impl FnOnce(Ctx) -> Result<()> + 'static) {
        self.prefetches.0.push(Box::new(start));
    }

    /// The prefetches so far, if this op `ends_sublayer`. Its backward is then the sublayer's first.
    pub fn take_prefetches(&mut self, ends_sublayer: bool) -> Prefetches {
        if ends_sublayer { std::mem::take(&mut self.prefetches) } else { Prefetches::default() }
    }
}

impl Prefetches {
    /// Starts them now or, if the weight gradients are postponed, ahead of those.
    pub fn start(self, backward: &mut Backward) -> Result<()> {
        self.0.into_iter().try_for_each(|start| backward.for_weights(start))
    }
}
