//! The handle through which ops save activations for their backward.

use std::rc::Rc;

use primus_rt_kernels::Tensor;

use super::ctx::Ctx;
use crate::error::Result;

/// An activation that a backward needs: either kept in memory, or recomputed when it is asked for.
///
/// `T` is a tensor, or a kernel's own bundle of them. Index tables, such as document boundaries and the order of
/// routed tokens, are small and are captured directly.
#[derive(Clone)]
pub(crate) struct Saved<T = Tensor>(Storage<T>);

type Recompute<T> = Rc<dyn Fn(Ctx) -> Result<T>>;

#[derive(Clone)]
enum Storage<T> {
    Kept(T),
    Recomputed(Recompute<T>),
}

impl<T> Saved<T> {
    /// Keeps `value` in device memory until the handle and its clones are dropped.
    pub fn keep(value: T) -> Self {
        Self(Storage::Kept(value))
    }

    /// Keeps only what `compute` captures, and calls it for each read.
    pub fn recompute(compute: impl Fn(Ctx) -> Result<T> + 'static) -> Self {
        Self(Storage::Recomputed(Rc::new(compute)))
    }

    /// Reads the activation for the last time, and releases what the handle held.
    pub fn take(self, ctx: Ctx) -> Result<T> {
        match self.0 {
            Storage::Kept(value) => Ok(value),
            Storage::Recomputed(compute) => compute(ctx),
        }
    }
}

impl<T: Clone> Saved<T> {
    /// Reads the activation, and leaves the handle usable.
    pub fn get(&self, ctx: Ctx) -> Result<T> {
        self.clone().take(ctx)
    }
}
