//! Tensors whose rows are cut among ranks, as the stream's are under tensor parallelism.

use primus_rt_collectives::{Axis, Group, Pending};
use primus_rt_kernels::{DType, Tensor, ops};

use crate::autograd::Tape;
use crate::error::Result;
use crate::zero::ShardedParams;

/// The ranks that share the rows equally, in order, if there are several.
#[derive(Clone)]
pub(crate) struct SequenceParallel(Option<Group>);

/// The result of a gather or a scatter, which may be on its way.
#[must_use]
pub(crate) enum Rows {
    Here(Tensor),
    Gathering(Pending<Tensor>),
    Scattering { pending: Pending<Tensor>, width: usize },
}

impl SequenceParallel {
    pub const NONE: Self = Self(None);

    pub fn along(axis: Axis, shards: &ShardedParams) -> Self {
        Self::among(shards.group(axis))
    }

    pub fn among(group: &Group) -> Self {
        Self((group.size() > 1).then(|| group.clone()))
    }

    /// Whether this rank has them all.
    pub fn is_whole(&self) -> bool {
        self.0.is_none()
    }

    /// Every rank's rows.
    pub fn gather(&self, own: &Tensor) -> Result<Rows> {
        let Some(group) = &self.0 else { return Ok(Rows::Here(own.clone())) };
        let all = Tensor::empty(own.device(), own.dtype(), group.size() * own.height(), own.width())?;
        ops::copy(own, &group.shard_of(&all)?.reshape(own.height(), own.width())?)?;
        Ok(Rows::Gathering(group.all_gather(all)?))
    }

    /// This rank's rows of the sum of every rank's `all`, which is used up. It is the transpose of a gather.
    pub fn scatter(&self, all: Tensor) -> Result<Rows> {
        let Some(group) = &self.0 else { return Ok(Rows::Here(all)) };
        Ok(Rows::Scattering { width: all.width(), pending: group.reduce_scatter(all)? })
    }
}

impl Rows {
    pub fn wait(self) -> Result<Tensor> {
        match self {
            Self::Here(rows) => Ok(rows),
            Self::Gathering(pending) => Ok(pending.wait()?),
            Self::Scattering { pending, width } => {
                // A view would keep all the other rows alive.
                let own = pending.wait()?;
                dense_copy(&own.reshape(own.len() / width, width)?)
            }
        }
    }
}

impl Tape<'_> {
    /// All tensor-parallel ranks' rows, with no backward.
    pub fn gather_rows(&self, own: &Tensor) -> Result<Tensor> {
        self.sequence_cut().gather(own)?.wait()
    }

    pub(crate) fn sequence_cut(&self) -> SequenceParallel {
        SequenceParallel::along(Axis::Tp, self.shards)
    }
}

/// `source` itself, if it is dense and of this type.
pub(crate) fn dense_as(source: &Tensor, dtype: DType) -> Result<Tensor> {
    if source.is_dense() && source.dtype() == dtype {
        return Ok(source.clone());
    }
    let copy = Tensor::empty(source.device(), dtype, source.height(), source.width())?;
    ops::copy(source, &copy)?;
    Ok(copy)
}

pub(crate) fn dense_copy(source: &Tensor) -> Result<Tensor> {
    let copy = source.empty_like()?;
    ops::copy(source, &copy)?;
    Ok(copy)
}
