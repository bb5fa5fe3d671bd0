//! What the ops that mix tokens know of them: their documents, and what earlier tokens have left.

use std::cell::{Cell, RefCell};

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::Sequences;

use crate::error::Result;

/// The tokens of one pass.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub sequences: &'a Sequences,
    /// If given, there is one sequence, it continues the cached tokens, and the pass has no backward.
    pub cache: Option<&'a Cache>,
}

/// The state that a sequence's tokens leave for later ones. Ops run in one order, which is all that tells whose is whose.
pub(crate) struct Cache {
    /// How many tokens it can take.
    pub capacity: usize,
    /// How many it has taken.
    pub tokens: usize,
    tensors: RefCell<Vec<Tensor>>,
    turn: Cell<usize>,
}

impl Cache {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, tokens: 0, tensors: RefCell::default(), turn: Cell::new(0) }
    }

    /// The calling op's tensor, for it to change in place. In the first pass `create` makes it.
    pub(super) fn next(&self, create: impl FnOnce() -> primus_rt_kernels::Result<Tensor>) -> Result<Tensor> {
        let (mut tensors, turn) = (self.tensors.borrow_mut(), self.turn.replace(self.turn.get() + 1));
        if turn == tensors.len() {
            tensors.push(create()?);
        }
        Ok(tensors[turn].clone())
    }

    /// Ends a pass over this many tokens.
    pub fn advance(&mut self, tokens: usize) {
        self.tokens += tokens;
        self.turn.set(0);
    }
}
