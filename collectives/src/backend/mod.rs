//! The back ends that move a [`Group`](crate::Group)'s data, and the traits that they implement.

mod delay;
pub(crate) mod host;
pub(crate) mod links;
pub(crate) mod meta;
#[cfg(feature = "mpi")]
pub(crate) mod mpi;
pub(crate) mod nccl;
pub(crate) mod rehearsal;
pub(crate) mod threads;

use std::fmt;
use std::sync::Arc;

use primus_rt_kernels::{Device, Tensor};

pub use self::delay::Delay;
use crate::{Axis, Result};

/// How an all-reduce combines the ranks' values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduce {
    /// The sum.
    Sum,
    /// The maximum. What becomes of a NaN depends on the back end.
    Max,
}

/// The name of a collective. All ranks that take part in one give it the same label.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label {
    /// The operation, such as `all-reduce`.
    pub kind: &'static str,
    /// The axis of the collective's group, or `None` for the group of all ranks.
    pub axis: Option<Axis>,
}

impl Label {
    pub(crate) fn group(&self) -> &'static str {
        self.axis.map_or("world", Axis::name)
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.kind, self.group())
    }
}

/// What a collective does. Its tensors are dense and not empty.
#[derive(Clone, Copy)]
pub enum Work<'a> {
    /// An all-reduce of the tensor, in place.
    AllReduce(&'a Tensor, Reduce),
    /// A sum of the tensor into this rank's shard of it.
    ReduceScatter(&'a Tensor),
    /// A gather of every rank's shard into the tensor.
    AllGather(&'a Tensor),
    /// Sends to and receives from other ranks of the group.
    Exchange {
        /// The tensors to send, each with its peer's rank.
        sends: &'a [(usize, Tensor)],
        /// The tensors to receive into, each with its peer's rank.
        receives: &'a [(usize, Tensor)],
    },
}

impl<'a> Work<'a> {
    pub(crate) fn tensors(self) -> Vec<&'a Tensor> {
        match self {
            Self::AllReduce(whole, _) | Self::ReduceScatter(whole) | Self::AllGather(whole) => vec![whole],
            Self::Exchange { sends, receives } => sends.iter().chain(receives).map(|(_, tensor)| tensor).collect(),
        }
    }

    /// The collective's name in a trace, with the bytes of all of its tensors.
    pub(crate) fn title(self, label: Label) -> String {
        format!("{}, {} bytes", label.kind, self.tensors().into_iter().map(bytes_of).sum::<usize>())
    }

    /// The bytes that one of `size` ranks sends, if they form a ring.
    pub(crate) fn sent_bytes(self, size: usize) -> usize {
        match self {
            Self::AllReduce(whole, _) => 2 * bytes_of(whole) * (size - 1) / size,
            Self::ReduceScatter(whole) | Self::AllGather(whole) => bytes_of(whole) / size * (size - 1),
            Self::Exchange { sends, .. } => sends.iter().map(|(_, tensor)| bytes_of(tensor)).sum(),
        }
    }
}

fn bytes_of(tensor: &Tensor) -> usize {
    tensor.len() * tensor.dtype().size()
}

/// One rank's communicator for one group.
pub trait Backend: Send + Sync {
    /// Starts `work` after the device's work so far. Returns `None` if the collective has already ended.
    fn start(&self, label: Label, work: Work) -> Result<Option<Arc<dyn InFlight>>>;

    /// The group of `members`, given by their ranks in this one, in which this rank will be `rank`. All ranks call it
    /// together, each naming the part that it is in.
    fn split(&self, members: &[usize], rank: usize) -> Result<Arc<dyn Backend>>;

    /// The device to which host data must be copied before it can be sent to other ranks.
    fn device(&self) -> Device {
        Device::cpu()
    }

    /// Fails if a collective may have been cut short without an error of its own.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// The same back end, but delaying a stream at every collective; `None` if it has no streams.
    fn with_delay(&self, _: Delay) -> Option<Arc<dyn Backend>> {
        None
    }

    /// Whether the other ranks are only imagined, so that nothing that is received comes from them.
    #[doc(hidden)]
    fn is_simulated(&self) -> bool {
        false
    }

    /// How the back end has been used, if it is a dry run's.
    #[doc(hidden)]
    fn used(&self) -> meta::Used {
        meta::Used::default()
    }

    /// The bytes of `work` that this rank sends out of its node, if the back end has a model of the links.
    #[doc(hidden)]
    fn network_bytes(&self, _: Label, _: Work) -> usize {
        0
    }
}

/// A collective on a stream of its own.
pub trait InFlight: Send + Sync {
    /// Makes the device's later work wait for the collective.
    fn wait(&self) -> Result<()>;

    /// Whether the device has done the work that came before the collective.
    fn is_due(&self) -> bool;

    /// Whether the collective has ended.
    fn has_ended(&self) -> bool;
}

/// The library state behind all the groups of a process, which outlives them so that a failing rank tears nothing down.
pub(crate) trait Session: Send + Sync {
    /// A failure of the network that has stopped a collective without failing any call. It never blocks, and is called
    /// from another thread than the collectives'.
    fn fault(&self) -> Option<String> {
        None
    }

    /// Makes running and later collectives fail. It is called from another thread than theirs.
    fn abort(&self);

    /// Releases the library's state. The thread that opened the session calls it, once every rank has succeeded.
    fn close(&self) -> Result<()>;
}
