//! All-gather and reduce-scatter along the rows of a matrix.

use primus_rt_collectives::{Group, Pending};
use primus_rt_kernels::{Tensor, ops};

use crate::contiguous::dense_copy;
use crate::error::Result;

/// The result of an all-gather or a reduce-scatter, which may still be running.
#[must_use]
pub(crate) enum PendingRows {
    Ready(Tensor),
    Gathering(Pending<Tensor>),
    Scattering { pending: Pending<Tensor>, width: usize },
}

/// Starts concatenating every rank's `own` rows, in rank order.
pub(crate) fn all_gather_rows(group: &Group, own: &Tensor) -> Result<PendingRows> {
    if group.size() == 1 {
        return Ok(PendingRows::Ready(own.clone()));
    }
    let all = Tensor::empty(own.device(), own.dtype(), group.size() * own.height(), own.width())?;
    ops::copy(own, &group.shard_of(&all)?.reshape(own.height(), own.width())?)?;
    Ok(PendingRows::Gathering(group.all_gather(all)?))
}

/// Starts summing every rank's `all`, and yields this rank's equal share of the rows. It overwrites `all`.
pub(crate) fn reduce_scatter_rows(group: &Group, all: Tensor) -> Result<PendingRows> {
    if group.size() == 1 {
        return Ok(PendingRows::Ready(all));
    }
    Ok(PendingRows::Scattering { width: all.width(), pending: group.reduce_scatter(all)? })
}

impl PendingRows {
    pub fn wait(self) -> Result<Tensor> {
        let is_view = matches!(self, Self::Scattering { .. });
        let rows = self.wait_for_view()?;
        if is_view { dense_copy(&rows) } else { Ok(rows) }
    }

    /// As [`Self::wait`], but a reduce-scatter's result is a view, which keeps the other ranks' rows alive.
    pub fn wait_for_view(self) -> Result<Tensor> {
        match self {
            Self::Ready(rows) => Ok(rows),
            Self::Gathering(pending) => Ok(pending.wait()?),
            Self::Scattering { pending, width } => {
                let own = pending.wait()?;
                Ok(own.reshape(own.len() / width, width)?)
            }
        }
    }
}
