//! The device that computes nothing. It runs the GPU's host code, so it sees the same allocations and kernels.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use crate::gpu::{Limits, Program};
use crate::lock;
use crate::pool::{Block, Pool};

/// A stand-in for a GPU, for dry runs.
#[derive(Clone)]
pub struct Meta {
    pub(crate) limits: Limits,
    pool: Arc<Mutex<Pool>>,
    programs: Arc<Mutex<HashSet<Program>>>,
}

impl Meta {
    pub(crate) fn new(limits: Limits) -> Self {
        Self { limits, pool: Arc::default(), programs: Arc::default() }
    }

    pub(crate) fn allocate(&self, bytes: usize) -> Block {
        let Ok(block) = lock(&self.pool).take(bytes, |_| Ok::<_, std::convert::Infallible>(0));
        block
    }

    pub(crate) fn free(&self, block: Block) {
        lock(&self.pool).give_back(block);
    }

    pub(crate) fn peak_memory(&self) -> u64 {
        lock(&self.pool).peak()
    }

    pub(crate) fn record(&self, program: &Program) {
        lock(&self.programs).insert(program.clone());
    }

    /// Every program that a GPU would have needed so far.
    pub(crate) fn programs(&self) -> Vec<Program> {
        lock(&self.programs).iter().cloned().collect()
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.pool, &other.pool)
    }
}
