//! The KV cache, recurrent states and convolution inputs that decoding carries from one token to the next.

use std::cell::{Cell, RefCell};

use primus_rt_kernels::Tensor;

use crate::error::Result;

/// The cached tensors of one sequence. Ops find their own by calling [`Self::next`] in the same order in every pass.
pub(crate) struct DecodeCache {
    /// The most tokens that the sequence may have.
    pub capacity: usize,
    tokens: Cell<usize>,
    tensors: RefCell<Vec<Tensor>>,
    next_index: Cell<usize>,
}

impl DecodeCache {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, tokens: Cell::new(0), tensors: RefCell::default(), next_index: Cell::new(0) }
    }

    /// The number of tokens that earlier passes have cached.
    pub fn tokens(&self) -> usize {
        self.tokens.get()
    }

    /// The calling op's tensor, which the op updates in place. In the first pass `create` allocates it.
    pub(super) fn next(&self, create: impl FnOnce() -> primus_rt_kernels::Result<Tensor>) -> Result<Tensor> {
        let index = self.next_index.replace(self.next_index.get() + 1);
        let mut tensors = self.tensors.borrow_mut();
        if index == tensors.len() {
            tensors.push(create()?);
        }
        Ok(tensors[index].clone())
    }

    /// Ends a pass over this many new `tokens`.
    pub fn advance(&self, tokens: usize) {
        self.tokens.update(|cached| cached + tokens);
        self.next_index.set(0);
    }
}
