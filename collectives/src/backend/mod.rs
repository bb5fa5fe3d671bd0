//! What a [`Group`](crate::Group) asks of whatever moves its data.

pub(crate) mod host;
#[cfg(feature = "mpi")]
pub(crate) mod mpi;
pub(crate) mod nccl;
pub(crate) mod threads;

use std::sync::Arc;

use primus_rt_kernels::Tensor;

use crate::{Reduce, Result};

/// An exchange in place on one flat tensor.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Collective {
    AllReduce(Reduce),
    ReduceScatter,
    AllGather,
}

/// One rank's end of one group.
pub(crate) trait Backend: Send + Sync {
    /// Starts `collective` on the dense, non-empty `whole`, after the work already given to its device. Returns
    /// nothing if it has already ended.
    fn start(&self, collective: Collective, whole: &Tensor) -> Result<Option<Box<dyn InFlight>>>;

    /// Every rank's `bytes`, joined in rank order. All give the same length, a positive multiple of 4.
    fn all_gather_host(&self, bytes: &[u8]) -> Result<Vec<u8>>;

    /// The group of `members`, given by their ranks in this one, in which this rank will be `rank`. All ranks call it
    /// together, each naming the part that it is in.
    fn split(&self, members: &[usize], rank: usize) -> Result<Arc<dyn Backend>>;
}

/// A collective on a stream of its own.
pub(crate) trait InFlight: Send {
    /// Makes the device's later work follow it.
    fn wait(self: Box<Self>) -> Result<()>;
}

/// The library state behind all the groups of a process, which outlives them so that a failing rank tears nothing down.
pub(crate) trait Session: Send + Sync {
    /// From another thread: makes running and later collectives give up.
    fn abort(&self);

    /// From the thread that opened it, once every rank has succeeded.
    fn close(&self) -> Result<()>;
}

/// Moves nothing.
pub(crate) struct Meta {
    pub size: usize,
}

impl Backend for Meta {
    fn start(&self, _: Collective, _: &Tensor) -> Result<Option<Box<dyn InFlight>>> {
        Ok(None)
    }

    fn all_gather_host(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        Ok(bytes.repeat(self.size))
    }

    fn split(&self, members: &[usize], _: usize) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Self { size: members.len() }))
    }
}
