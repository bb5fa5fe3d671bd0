//! A group of ranks and its collectives.

use std::sync::Arc;

use primus_rt_kernels::Tensor;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::backend::{Backend, Collective, InFlight};
use crate::{Error, Result};

/// How [`Group::all_reduce`] combines the ranks' values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduce {
    /// Their sum.
    Sum,
    /// The largest. What becomes of a NaN depends on the back end.
    Max,
}

/// Ranks that communicate, as one of them sees it. Cheap to clone.
///
/// Every member must make the same calls in the same order, on dense tensors of the same size and dtype. All
/// collectives work in place, so a group of one copies nothing.
#[derive(Clone)]
pub struct Group {
    rank: usize,
    size: usize,
    /// Absent if the group has one member.
    backend: Option<Arc<dyn Backend>>,
}

impl Group {
    pub(crate) fn new(rank: usize, size: usize, backend: Arc<dyn Backend>) -> Self {
        Self { rank, size, backend: (size > 1).then_some(backend) }
    }

    pub(crate) fn single() -> Self {
        Self { rank: 0, size: 1, backend: None }
    }

    /// This rank's place in the group, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks the group has.
    pub fn size(&self) -> usize {
        self.size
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
        self.start(Collective::AllReduce(reduce), &tensor, tensor.clone())
    }

    /// Replaces this rank's [shard](Self::shard_of) of `whole` with its sum over all ranks, and yields that shard.
    /// The rest of `whole` stays as it was.
    pub fn reduce_scatter(&self, whole: Tensor) -> Result<Pending<Tensor>> {
        self.start(Collective::ReduceScatter, &whole, self.shard_of(&whole)?)
    }

    /// Fills `whole` on every rank with each rank's own [shard](Self::shard_of) of it.
    pub fn all_gather(&self, whole: Tensor) -> Result<Pending<Tensor>> {
        self.shard_of(&whole)?;
        self.start(Collective::AllGather, &whole, whole.clone())
    }

    /// `result` is a view of `whole`, so holding it keeps all of the memory out of the pool.
    fn start(&self, collective: Collective, whole: &Tensor, result: Tensor) -> Result<Pending<Tensor>> {
        let flat = whole.reshape(1, whole.len())?;
        let in_flight = match &self.backend {
            Some(backend) if !flat.is_empty() => backend.start(collective, &flat)?,
            _ => None,
        };
        Ok(Pending { in_flight: Order(in_flight), value: result })
    }

    /// Blocks the host until every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.all_gather_bytes(&[]).map(drop)
    }

    /// Every rank's bytes, in rank order. Lengths may differ. It blocks the host, so it is for use between steps.
    pub fn all_gather_bytes(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let Some(backend) = &self.backend else { return Ok(vec![bytes.to_vec()]) };
        let lengths = backend.all_gather_host(&(bytes.len() as u64).to_le_bytes())?;
        let lengths: Vec<usize> = lengths.as_chunks().0.iter().map(|&length| u64::from_le_bytes(length) as _).collect();
        let slot = lengths.iter().max().unwrap_or(&0).next_multiple_of(4);
        let mut padded = bytes.to_vec();
        padded.resize(slot, 0);
        let all = if slot == 0 { padded } else { backend.all_gather_host(&padded)? };
        Ok(lengths.iter().enumerate().map(|(rank, &length)| all[rank * slot..][..length].to_vec()).collect())
    }

    /// Every rank's value, in rank order, by way of [`Self::all_gather_bytes`]. Floats keep their bits.
    pub fn all_gather_values<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let misuse = |error: &dyn std::fmt::Display| Error::Misuse(format!("a value cannot cross ranks: {error}"));
        let bytes = rmp_serde::to_vec_named(value).map_err(|error| misuse(&error))?;
        let all = self.all_gather_bytes(&bytes)?;
        all.iter().map(|bytes| rmp_serde::from_slice(bytes).map_err(|error| misuse(&error))).collect()
    }

    /// The group of the `size` ranks that lie `stride` apart and include this one. Every member must call it.
    pub(crate) fn slice(&self, size: usize, stride: usize) -> Result<Self> {
        let Some(backend) = self.backend.as_ref().filter(|_| size > 1) else { return Ok(Self::single()) };
        if size == self.size {
            return Ok(self.clone());
        }
        let rank = self.rank / stride % size;
        let members: Vec<usize> = (0..size).map(|member| self.rank - rank * stride + member * stride).collect();
        Ok(Self::new(rank, size, backend.split(&members, rank)?))
    }
}

/// A collective that may still be running. It holds its tensors until it is waited for; dropping it waits too.
#[must_use = "wait for the collective before using its tensors"]
pub struct Pending<T> {
    // Declared first, so dropped first: the pool must not get the memory back before the streams are ordered.
    in_flight: Order,
    value: T,
}

impl<T> Pending<T> {
    /// Makes later work on the device follow the collective. On a GPU the host does not block.
    pub fn wait(mut self) -> Result<T> {
        self.in_flight.wait()?;
        Ok(self.value)
    }
}

struct Order(Option<Box<dyn InFlight>>);

impl Order {
    fn wait(&mut self) -> Result<()> {
        self.0.take().map_or(Ok(()), InFlight::wait)
    }
}

impl Drop for Order {
    fn drop(&mut self) {
        // Only a broken device fails here, and its next call says so.
        let _ = self.wait();
    }
}
