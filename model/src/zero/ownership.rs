//! Which elements of a flat buffer a rank holds and owns, and how they map to regions of whole tensors.
//!
//! Several ranks may *hold* an element, always with the same bits. Exactly one rank of the world *owns* it: that rank
//! counts it in the gradient norm and writes it to checkpoints.

use std::ops::Range;
use std::sync::Arc;

use primus_rt_kernels::Tensor;

use crate::error::{Error, Result};
use crate::params::{BufferLayout, Parameter, Region, State};
use crate::partition::Partition;

/// One rank's shard of a flat buffer: where it lies, and which of its parameters the rank owns.
#[derive(Clone)]
pub(crate) struct Ownership {
    pub(super) layout: Arc<BufferLayout>,
    /// The shard's elements within the whole buffer.
    pub(super) range: Range<usize>,
    pub(super) tp: Partition,
    /// Whether this rank owns the shard, rather than an HSDP replica or the other stage of a tied embedding.
    pub(super) is_owning_replica: bool,
}

impl Ownership {
    /// The number of elements in the shard, padding included.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// The shard's elements within the whole buffer.
    pub fn range(&self) -> &Range<usize> {
        &self.range
    }

    /// All parameters of the buffer, whether or not the shard has elements of them.
    pub fn parameters(&self) -> &[Parameter] {
        &self.layout.parameters
    }

    /// A part of the shard. The range counts from the shard's start.
    pub fn within(&self, part: Range<usize>) -> Self {
        Self { range: self.range.start + part.start..self.range.start + part.end, ..self.clone() }
    }

    /// The shard, split wherever the parameters' `property` changes. The ranges count from the shard's start.
    pub fn runs<T: PartialEq>(&self, property: fn(&Parameter) -> T) -> impl Iterator<Item = (Range<usize>, T)> {
        let origin = self.range.start;
        let runs = self.layout.runs(&self.range, property);
        runs.into_iter().map(move |(range, value)| (range.start - origin..range.end - origin, value))
    }

    /// The shard of `state` as it lies in memory, from the `values` of each held region. The padding is zero.
    pub fn pack<E: From<Error>>(
        &self,
        state: State,
        mut values: impl FnMut(&Parameter, &Region) -> Result<Vec<f32>, E>,
    ) -> Result<Vec<f32>, E> {
        let mut shard = vec![0.0; self.len()];
        for (parameter, region) in self.held(state) {
            let values = values(parameter, &region)?;
            if values.len() != region.elements() {
                return Err(Error::Misuse(format!("{} values do not fill {region:?}", values.len())).into());
            }
            parameter.pack(&region, &values, &mut shard, self.range.start);
        }
        Ok(shard)
    }

    /// A handle on `tensor`, the shard of `state`, unless this rank owns nothing in it.
    pub fn stored(&self, state: State, tensor: &Tensor) -> Option<Stored> {
        self.owned(state).next().map(|_| Stored { state, tensor: tensor.clone(), ownership: self.clone() })
    }

    /// The tensor-parallel ranks that hold the same piece as this one, of a tensor that is split into `pieces`.
    pub(super) fn tp_replicas(&self, pieces: usize) -> Range<usize> {
        let count = self.tp.of / pieces;
        let first = self.tp.rank - self.tp.rank % count;
        first..first + count
    }

    /// Whether this rank owns what it holds of a tensor that tensor parallelism splits into `pieces`.
    pub(super) fn owns(&self, pieces: usize) -> bool {
        self.is_owning_replica && self.tp_replicas(pieces).start == self.tp.rank
    }

    /// The regions in the shard that have `state`. Frozen parameters have weights alone.
    pub(super) fn held(&self, state: State) -> impl Iterator<Item = (&Parameter, Region)> {
        self.layout
            .regions(&self.range)
            .filter(move |(parameter, _)| state == State::Weights || parameter.is_trainable())
    }

    /// The regions that have `state` and that this rank owns.
    pub(super) fn owned(&self, state: State) -> impl Iterator<Item = (&Parameter, Region)> {
        self.held(state).filter(|(parameter, _)| self.owns(parameter.pieces()))
    }
}

/// One flat tensor of a rank's state. Another thread can turn a host copy of it into regions of whole tensors.
pub struct Stored {
    state: State,
    tensor: Tensor,
    ownership: Ownership,
}

impl Stored {
    /// The tensor: one row on the rank's device, f32 if it is being trained. It stays as it is until the next update.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// The regions in the tensor that this rank owns.
    pub fn regions(&self) -> Vec<Region> {
        self.ownership.owned(self.state).map(|(_, region)| region).collect()
    }

    /// The owned regions with their values, out of `host`, which must be a copy of the tensor.
    pub fn unpack(&self, host: &[f32]) -> impl Iterator<Item = (Region, Vec<f32>)> {
        self.ownership.owned(self.state).map(move |(parameter, region)| {
            let values = parameter.unpack(&region, host, self.ownership.range.start);
            (region, values)
        })
    }

    /// The owned regions with their values, copied from the device. It waits for the device.
    pub fn read(&self) -> Result<Vec<(Region, Vec<f32>)>> {
        Ok(self.unpack(&self.tensor.to_f32()?).collect())
    }
}
