//! Results that full recompute keeps from a layer's first forward, since computing them again would cost far more than
//! their memory: attention's output, and what came from other context-parallel ranks.

use std::any::Any;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use crate::error::{Error, Result};

/// The kept results, in the order of the forward.
pub(super) type Kept = Rc<RefCell<VecDeque<Box<dyn Any>>>>;

/// Which of a checkpoint's two forwards a tape runs.
#[derive(Clone)]
pub(super) enum Replay {
    /// The forward runs only once.
    Never,
    /// It will run again, so the tape adds to the kept results.
    Later(Kept),
    /// It is running again, so the tape takes them.
    Now(Kept),
}

impl Replay {
    /// The result of `compute`, or in a replay the one that the first forward kept.
    pub fn once<T: Clone + 'static>(&self, compute: impl FnOnce() -> Result<T>) -> Result<T> {
        match self {
            Self::Never => compute(),
            Self::Later(kept) => compute().inspect(|result| kept.borrow_mut().push_back(Box::new(result.clone()))),
            Self::Now(kept) => {
                let result = kept.borrow_mut().pop_front().and_then(|result| result.downcast().ok());
                let way_out = "a sublayer must run the same ops on the same input every time";
                result
                    .map(|result| *result)
                    .ok_or_else(|| Error::failed(format!("a recomputed layer differs; {way_out}")))
            }
        }
    }
}
