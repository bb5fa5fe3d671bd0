//! A group of ranks and its collectives.

mod bytes;
mod exchange;
mod pending;
mod split;

use std::sync::{Arc, Mutex};

use primus_rt_kernels::Tensor;

pub use self::pending::Pending;
use self::split::Splits;
use crate::backend::meta::Used;
use crate::backend::{Backend, InFlight, Label, Work};
use crate::{Axis, Delay, Error, Monitor, Reduce, Result, lock};

/// The communication that one rank has started in one group. A group of one counts nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The number of collectives, and of batches of sends and receives.
    pub calls: u64,
    /// The number of bytes that the rank has sent, assuming ring algorithms.
    pub bytes: u64,
    /// How many of those bytes left the rank's node. Only a job with simulated links counts them.
    pub network_bytes: u64,
}

/// Ranks that communicate, as one of them sees it. Cheap to clone.
///
/// Every member must make the same calls in the same order, on dense tensors of the same size and dtype. All
/// collectives work in place, so a group of one copies nothing. Any call may block until its peers have made theirs,
/// so a rank's order of calls, over all its groups, must be free of deadlock even if each one does.
#[derive(Clone)]
pub struct Group {
    rank: usize,
    size: usize,
    /// The group's axis, or `None` for the group of all ranks.
    axis: Option<Axis>,
    /// What moves the data. Absent if the group has one member.
    backend: Option<Arc<dyn Backend>>,
    /// A second back end for reduce-scatters, if the other collectives must not queue behind them.
    reducer: Option<Arc<dyn Backend>>,
    overlap: bool,
    traffic: Arc<Mutex<Traffic>>,
    monitor: Monitor,
    splits: Splits,
}

impl Group {
    /// The group of all ranks of a job.
    pub(crate) fn new(rank: usize, size: usize, backend: Arc<dyn Backend>) -> Self {
        Self { rank, size, backend: (size > 1).then_some(backend), ..Self::single() }
    }

    pub(crate) fn single() -> Self {
        Self {
            rank: 0,
            size: 1,
            axis: None,
            backend: None,
            reducer: None,
            overlap: true,
            traffic: Arc::default(),
            monitor: Monitor::default(),
            splits: Splits::default(),
        }
    }

    /// This rank's place in the group, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks the group has.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The name of the group's axis, or `world`.
    pub fn name(&self) -> &'static str {
        self.label("").group()
    }

    /// Whether the other ranks are only imagined, as in a dry run or a rehearsal. What is received from them is then
    /// made up, and cannot serve as an index.
    #[doc(hidden)]
    pub fn is_simulated(&self) -> bool {
        self.backend.as_ref().is_some_and(|backend| backend.is_simulated())
    }

    /// The traffic that this rank has started along this axis. Each axis is counted separately, even if two have the
    /// same members.
    pub fn traffic(&self) -> Traffic {
        *lock(&self.traffic)
    }

    /// The monitor of this rank's collectives, in all of its groups.
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    /// This rank's equal slice of a dense tensor of `n` elements, as a view `[1, n / size]`.
    pub fn shard_of(&self, whole: &Tensor) -> Result<Tensor> {
        let elements = whole.len();
        if !elements.is_multiple_of(self.size) {
            return Err(Error::Misuse(format!("{} ranks cannot share {elements} elements equally", self.size)));
        }
        Ok(whole.reshape(self.size, elements / self.size)?.rows(self.rank..self.rank + 1)?)
    }

    /// Replaces `tensor` on every rank with the sum or the maximum over all ranks.
    pub fn all_reduce(&self, tensor: Tensor, reduce: Reduce) -> Result<Pending<Tensor>> {
        let kind = if reduce == Reduce::Sum { "all-reduce" } else { "all-reduce (max)" };
        ensure_dense(kind, &tensor)?;
        Ok(Pending::new(self.start(kind, Work::AllReduce(&tensor, reduce))?, tensor))
    }

    /// Replaces this rank's [shard](Self::shard_of) of `whole` with its sum over all ranks, and yields that shard.
    /// The rest of `whole` stays as it was.
    pub fn reduce_scatter(&self, whole: Tensor) -> Result<Pending<Tensor>> {
        // A view keeps all of its buffer out of the pool.
        let shard = self.shard_of(&whole)?;
        Ok(Pending::new(self.start("reduce-scatter", Work::ReduceScatter(&whole))?, shard))
    }

    /// Fills `whole` on every rank with each rank's own [shard](Self::shard_of) of it.
    pub fn all_gather(&self, whole: Tensor) -> Result<Pending<Tensor>> {
        self.shard_of(&whole)?;
        Ok(Pending::new(self.start("all-gather", Work::AllGather(&whole))?, whole))
    }

    /// Starts a collective, counts it, and returns what is left to wait for. Every collective passes here.
    fn start(&self, kind: &'static str, work: Work) -> Result<Option<Arc<dyn InFlight>>> {
        let moves_data = || work.tensors().iter().any(|tensor| !tensor.is_empty());
        let Some(backend) = self.backend.as_ref().filter(|_| moves_data()) else { return Ok(None) };
        let backend = self.reducer.as_ref().filter(|_| matches!(work, Work::ReduceScatter(_))).unwrap_or(backend);
        let label = self.label(kind);
        let in_flight = self.monitor.follow(label, || backend.start(label, work))?;
        let mut traffic = lock(&self.traffic);
        traffic.calls += 1;
        traffic.bytes = traffic.bytes.saturating_add(work.sent_bytes(self.size) as u64);
        traffic.network_bytes = traffic.network_bytes.saturating_add(backend.network_bytes(label, work) as u64);
        match in_flight {
            Some(in_flight) if !self.overlap => in_flight.wait().map(|()| None),
            in_flight => Ok(in_flight),
        }
    }

    /// How a dry run has used the group's communicator.
    pub(crate) fn used(&self) -> Used {
        self.backend.as_ref().map(|backend| backend.used()).unwrap_or_default()
    }

    fn label(&self, kind: &'static str) -> Label {
        Label { kind, axis: self.axis }
    }

    /// The subgroup of `size` ranks that includes this one. Its members are runs of `run` consecutive ranks, which
    /// start `stride` apart. Every member of this group must call it.
    pub(crate) fn slice(&self, size: usize, stride: usize, run: usize) -> Result<Self> {
        let Some(backend) = self.backend.as_ref().filter(|_| size > 1) else { return Ok(self.alone()) };
        let rank = self.rank / stride % (size / run) * run + self.rank % run;
        let place = |member: usize| member / run * stride + member % run;
        let members: Vec<usize> = (0..size).map(|member| self.rank - place(rank) + place(member)).collect();
        let backend = self.part(&**backend, &members, rank)?;
        Ok(Self { rank, size, backend, splits: Splits::default(), ..self.clone() })
    }

    pub(crate) fn alone(&self) -> Self {
        Self { rank: 0, size: 1, backend: None, splits: Splits::default(), ..self.clone() }
    }

    /// The group `slice`, labelled as `axis` and with a fresh traffic count.
    pub(crate) fn axis(&self, axis: Axis, slice: &Self) -> Self {
        Self { axis: Some(axis), overlap: self.overlap, traffic: Arc::default(), ..slice.clone() }
    }

    /// The same group, with its reduce-scatters on the communicator of `twin`, which has the same members.
    pub(crate) fn reducing_in(self, twin: Self) -> Self {
        Self { reducer: twin.backend, ..self }
    }

    pub(crate) fn counted_by(self, counter: &Self) -> Self {
        Self { traffic: counter.traffic.clone(), ..self }
    }

    pub(crate) fn without_overlap(&self) -> Self {
        Self { overlap: false, ..self.clone() }
    }

    /// The same group, but delaying a stream at every collective, as will the groups that are later made from it.
    pub(crate) fn with_delay(&self, delay: Delay) -> Self {
        let delayed = |backend: &Arc<dyn Backend>| backend.with_delay(delay).unwrap_or_else(|| backend.clone());
        Self { backend: self.backend.as_ref().map(delayed), splits: Splits::default(), ..self.clone() }
    }
}

fn ensure_dense(kind: &str, tensor: &Tensor) -> Result<()> {
    if tensor.is_dense() { Ok(()) } else { Err(Error::Misuse(format!("{kind} was given {tensor:?}, which has gaps"))) }
}
