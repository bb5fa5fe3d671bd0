//! Summing the gradients of parameters that several ranks hold, each of which sees only part of their use.

use primus_rt_collectives::Group;
use primus_rt_kernels::{Tensor, ops};

use crate::error::Result;

/// A gradient of one row, and the ranks that have it, this one included.
pub(super) struct ReplicatedGrad {
    pub gradient: Tensor,
    pub ranks: Vec<usize>,
}

/// Replaces each gradient with the sum of its copies.
///
/// Every rank adds them in the same order, which an all-reduce does not promise across groups. So copies never drift.
pub(super) fn sum(group: &Group, all: &[ReplicatedGrad]) -> Result<()> {
    let (mut sends, mut receives) = (Vec::new(), Vec::new());
    for ReplicatedGrad { gradient, ranks } in all {
        for &rank in ranks {
            sends.push((rank, gradient.clone()));
            receives.push((rank, gradient.empty_like()?));
        }
    }
    let mut terms = group.exchange(sends, receives)?.wait()?.into_iter();
    for ReplicatedGrad { gradient, ranks } in all {
        gradient.zero()?;
        terms.by_ref().take(ranks.len()).try_for_each(|term| ops::add(&term, gradient))?;
    }
    Ok(())
}
