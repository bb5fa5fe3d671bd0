//! Sums the gradients of replicated parameters: norm gains under tensor parallelism, shared key-value heads, and an
//! embedding that is tied across pipeline stages. Each replica sees only part of the parameter's use.

use primus_rt_collectives::Group;
use primus_rt_kernels::{Tensor, ops};

use crate::error::Result;

/// The gradient of a replicated parameter, as one row.
pub(super) struct ReplicatedGrad {
    pub gradient: Tensor,
    /// The ranks that hold a replica, this one included.
    pub ranks: Vec<usize>,
}

/// Replaces each gradient with the sum over its replicas.
///
/// Every rank adds the terms in the same order, which an all-reduce does not promise across groups. So the replicas
/// keep the same bits.
pub(super) fn sum(group: &Group, all: &[ReplicatedGrad]) -> Result<()> {
    let mut sends = Vec::new();
    let mut receives = Vec::new();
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
