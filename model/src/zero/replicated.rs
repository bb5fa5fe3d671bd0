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
    // NCCL takes some 200 MB for each peer in a node that it sends to, and nothing more for an all-gather.
    let (everywhere, all): (Vec<_>, Vec<_>) = all.iter().partition(|replicated| replicated.ranks.len() == group.size());
    for ReplicatedGrad { gradient, .. } in everywhere {
        let terms = Tensor::empty(gradient.device(), gradient.dtype(), group.size(), gradient.len())?;
        ops::copy(gradient, &group.shard_of(&terms)?)?;
        let terms = group.all_gather(terms)?.wait()?;
        gradient.zero()?;
        (0..group.size()).try_for_each(|rank| ops::add(&terms.rows(rank..rank + 1)?, gradient))?;
    }
    let mut sends = Vec::new();
    let mut receives = Vec::new();
    for ReplicatedGrad { gradient, ranks } in &all {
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
