//! A fault for tests of whatever should notice one.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use primus_rt_kernels::Device;

use super::Group;
use crate::backend::{Backend, InFlight, Label, Work};
use crate::{Mesh, Result};

impl Mesh {
    /// The same ranks, which leave out their `nth` all-reduce or reduce-scatter, counted from 0 over all groups.
    #[doc(hidden)]
    pub fn dropping_reduction(&self, nth: usize) -> Self {
        let wrap = |inner| Arc::new(Dropping { inner, nth, seen: Arc::default() }) as _;
        Self::data_parallel(Group { backend: self.world().backend.clone().map(wrap), ..self.world().clone() })
    }
}

struct Dropping {
    inner: Arc<dyn Backend>,
    nth: usize,
    seen: Arc<AtomicUsize>,
}

impl Backend for Dropping {
    fn start(&self, label: Label, work: Work) -> Result<Option<Arc<dyn InFlight>>> {
        let reduces = matches!(work, Work::AllReduce(..) | Work::ReduceScatter(_));
        if reduces && self.seen.fetch_add(1, Ordering::Relaxed) == self.nth {
            return Ok(None);
        }
        self.inner.start(label, work)
    }

    fn split(&self, members: &[usize], rank: usize) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Self { inner: self.inner.split(members, rank)?, nth: self.nth, seen: self.seen.clone() }))
    }

    fn device(&self) -> Device {
        self.inner.device()
    }
}
