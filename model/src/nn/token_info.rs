//! What the ops that mix tokens know of them: their documents, and where the earlier tokens are.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::Sequences;

use super::RouterTokens;
use crate::api::{ContextExchange, Tokens};
use crate::error::Result;
use crate::tokens::ZigzagLayout;

/// The tokens of one pass on one rank.
#[derive(Clone)]
pub(crate) struct Context {
    pub sequences: Sequences,
    pub earlier: SequenceMode,
    /// Present if routers count them.
    pub owners: Option<RouterTokens>,
    /// Absent in a decoder.
    pub tokens: Option<Tokens>,
}

/// What comes before those sequences.
#[derive(Clone)]
pub(crate) enum SequenceMode {
    Local,
    /// There is one sequence, it continues the cached tokens, and the pass has no backward.
    Decode(Rc<Cache>),
    /// The sequences are runs of longer ones, under context parallelism.
    ContextParallel {
        runs: ZigzagLayout,
        /// The documents of this ring rank's segments.
        segments: Rc<[Sequences]>,
        exchange: Arc<dyn ContextExchange>,
    },
}

impl Context {
    pub(crate) fn runs(&self) -> Option<ZigzagLayout> {
        if let SequenceMode::ContextParallel { runs, .. } = self.earlier { Some(runs) } else { None }
    }
}

/// The state that a sequence's tokens leave for later ones. Ops run in one order, which is all that tells whose is whose.
pub(crate) struct Cache {
    /// How many tokens it can take.
    pub capacity: usize,
    tokens: Cell<usize>,
    tensors: RefCell<Vec<Tensor>>,
    turn: Cell<usize>,
}

impl Cache {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, tokens: Cell::new(0), tensors: RefCell::default(), turn: Cell::new(0) }
    }

    /// How many it has taken.
    pub fn tokens(&self) -> usize {
        self.tokens.get()
    }

    /// The calling op's tensor, for it to change in place. In the first pass `create` makes it.
    pub(crate) fn next(&self, create: impl FnOnce() -> primus_rt_kernels::Result<Tensor>) -> Result<Tensor> {
        let (mut tensors, turn) = (self.tensors.borrow_mut(), self.turn.replace(self.turn.get() + 1));
        if turn == tensors.len() {
            tensors.push(create()?);
        }
        Ok(tensors[turn].clone())
    }

    /// Ends a pass over this many tokens.
    pub fn advance(&self, tokens: usize) {
        self.tokens.update(|taken| taken + tokens);
        self.turn.set(0);
    }
}
