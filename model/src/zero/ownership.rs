//! A shard as it lies in memory, and the regions of whole tensors that are in it.

use std::ops::Range;
use std::sync::Arc;

use primus_rt_kernels::Tensor;

use crate::params::{BufferLayout, Parameter, Region};
use crate::partition::Partition;

/// One rank's part of a flat buffer.
#[derive(Clone)]
pub(super) struct Holding {
    pub layout: Arc<BufferLayout>,
    pub range: Range<usize>,
    pub tp: Partition,
    /// Whether it is this rank, and no other replica or stage, that counts and saves this part.
    pub speaks_for_replicas: bool,
}

impl Holding {
    /// The tensor-parallel ranks that hold the same piece as this one, of a tensor in so many `pieces`.
    pub fn copies(&self, pieces: usize) -> Range<usize> {
        let count = self.tp.of / pieces;
        let first = self.tp.rank - self.tp.rank % count;
        first..first + count
    }

    /// Of all the ranks that hold an element, one owns it.
    pub fn owns(&self, pieces: usize) -> bool {
        self.speaks_for_replicas && self.copies(pieces).start == self.tp.rank
    }

    /// The held part, cut wherever the parameters' `property` changes, and counted from its own start.
    pub fn runs<T: PartialEq>(&self, property: fn(&Parameter) -> T) -> impl Iterator<Item = (Range<usize>, T)> {
        let (runs, origin) = (self.layout.runs(&self.range, property), self.range.start);
        runs.into_iter().map(move |(range, value)| (range.start - origin..range.end - origin, value))
    }

    pub fn held(&self) -> impl Iterator<Item = (&Parameter, Region)> {
        self.layout.regions(&self.range)
    }

    pub fn owned(&self) -> impl Iterator<Item = (&Parameter, Region)> {
        self.held().filter(|(parameter, _)| self.owns(parameter.pieces()))
    }
}

/// One flat tensor of a rank's state. Another thread can make regions out of a copy of it on the host.
pub struct Stored {
    pub(super) tensor: Tensor,
    pub(super) holding: Holding,
}

impl Stored {
    /// One row on the rank's device, f32 in training. It stays as it is until the next update.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// The regions in it that this rank owns.
    pub fn regions(&self) -> Vec<Region> {
        self.holding.owned().map(|(_, region)| region).collect()
    }

    /// Those regions with their values, out of `host`, which must be a copy of the tensor.
    pub fn unpack(&self, host: &[f32]) -> impl Iterator<Item = (Region, Vec<f32>)> {
        self.holding.owned().map(move |(parameter, region)| {
            let values = parameter.unpack(&region, host, self.holding.range.start);
            (region, values)
        })
    }
}
