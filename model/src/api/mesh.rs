//! Ranks, groups and collectives.

use primus_rt_collectives::{self as collectives, Axis, Layout, Reduce};

use super::error::Public;
use super::{Device, Error, Result, Tensor};
use crate::contiguous::dense_as;
use crate::parallel::{all_gather_rows, reduce_scatter_rows};

/// One rank's view of a job: its device, all ranks, and its group along each [`Axis`]. Cheap to clone.
#[derive(Clone)]
pub struct Mesh {
    pub(super) inner: collectives::Mesh,
    pub(super) device: Device,
}

impl Mesh {
    /// The device on which this rank computes.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The degrees of parallelism.
    pub fn layout(&self) -> Layout {
        self.inner.layout()
    }

    /// The same ranks in another layout. Every rank must call it.
    pub fn with_layout(&self, layout: Layout) -> Result<Self> {
        Ok(Self { inner: self.inner.with_layout(layout).public()?, device: self.device.clone() })
    }

    /// The group of all ranks.
    pub fn world(&self) -> Group {
        Group(self.inner.world().clone())
    }

    /// The ranks that differ from this one along `axis` alone.
    pub fn group(&self, axis: Axis) -> Group {
        Group(self.inner.group(axis).clone())
    }
}

/// A process group, as one of its ranks sees it. It uses the job's back end: threads, MPI or NCCL. Cheap to clone.
///
/// Every member must make the same calls in the same order, on tensors of the same shape and dtype. Any call may block
/// until its peers have made theirs, so a rank's order of calls, over all its groups, must be free of deadlock even if
/// each one does. No collective changes its input.
#[derive(Clone)]
pub struct Group(pub(super) collectives::Group);

impl Group {
    /// This rank's place in the group, from 0.
    pub fn rank(&self) -> usize {
        self.0.rank()
    }

    /// The number of ranks in the group.
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// The subgroup of the members that `part_of` maps to the same number as this rank. Subgroups may differ in size.
    ///
    /// Every member must call it, with the same function. A split that was made before costs nothing.
    pub fn split(&self, part_of: impl Fn(usize) -> usize) -> Result<Self> {
        self.0.split(part_of).map(Self).public()
    }

    /// Blocks the host until every member has called it.
    pub fn barrier(&self) -> Result<()> {
        self.0.barrier().public()
    }

    /// The sum or the maximum of all members' tensors.
    pub fn all_reduce(&self, tensor: &Tensor, reduce: Reduce) -> Result<Pending<Tensor>> {
        let pending = self.0.all_reduce(tensor.copied(tensor.dtype())?.0, reduce).public()?;
        Ok(Pending::new(|| pending.wait().map(Tensor).public()))
    }

    /// Every member's rows, in rank order.
    pub fn all_gather(&self, own: &Tensor) -> Result<Pending<Tensor>> {
        let own = if self.size() == 1 { own.copied(own.dtype())? } else { own.clone() };
        let rows = all_gather_rows(&self.0, &own.0).public()?;
        Ok(Pending::new(|| rows.wait().map(Tensor).public()))
    }

    /// This member's equal share of the rows of the sum of all members' tensors: the transpose of an all-gather.
    pub fn reduce_scatter(&self, all: &Tensor) -> Result<Pending<Tensor>> {
        self.rows_each(all)?;
        let rows = reduce_scatter_rows(&self.0, all.copied(all.dtype())?.0).public()?;
        Ok(Pending::new(|| rows.wait().map(Tensor).public()))
    }

    /// Sends each member an equal share of the rows, and yields what they send, in rank order. It is its own transpose.
    pub fn all_to_all(&self, tensor: &Tensor) -> Result<Pending<Tensor>> {
        let each = self.rows_each(tensor)?;
        let result = Tensor(tensor.0.empty_like().public()?);
        let shares = |all: &Tensor| -> Result<Vec<_>> {
            (0..self.size()).map(|peer| Ok((peer, all.rows(peer * each..(peer + 1) * each)?))).collect()
        };
        let pending = self.exchange(shares(tensor)?, shares(&result)?)?;
        Ok(Pending::new(|| pending.wait().map(|_| result)))
    }

    /// One batch of sends and receives, each with its peer's rank. It fills the tensors of `receives`, and yields them.
    ///
    /// Only the members named take part, and each must answer with one batch that mirrors this one. What one sends to
    /// another arrives in order. Receive into whole tensors or rows of them, and change nothing sent before the wait.
    pub fn exchange(
        &self,
        sends: Vec<(usize, Tensor)>,
        receives: Vec<(usize, Tensor)>,
    ) -> Result<Pending<Vec<Tensor>>> {
        let sends = sends.into_iter().map(|(peer, Tensor(sent))| Ok((peer, dense_as(&sent, sent.dtype())?)));
        let receives = receives.into_iter().map(|(peer, tensor)| (peer, tensor.0)).collect();
        let pending = self.0.exchange(sends.collect::<crate::Result<_>>().public()?, receives).public()?;
        Ok(Pending::new(|| Ok(pending.wait().public()?.into_iter().map(Tensor).collect())))
    }

    fn rows_each(&self, tensor: &Tensor) -> Result<usize> {
        let [rows, columns] = tensor.shape();
        let size = self.size();
        if !rows.is_multiple_of(size) || columns == 0 {
            return Err(Error::failed(format!("{size} ranks cannot share the rows of [{rows}, {columns}] equally")));
        }
        Ok(rows / size)
    }
}

/// A collective that may still be running. Work that is issued before [`wait`](Self::wait) overlaps it on a GPU.
#[must_use = "wait for the collective to get its result"]
pub struct Pending<T>(Box<dyn FnOnce() -> Result<T>>);

impl<T> Pending<T> {
    fn new(wait: impl FnOnce() -> Result<T> + 'static) -> Self {
        Self(Box::new(wait))
    }

    /// Makes later work on the device follow the collective. On a GPU the host does not block.
    pub fn wait(self) -> Result<T> {
        (self.0)()
    }
}
