//! The degrees of parallelism, and the axes of the grid of ranks that they give.

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The degrees of parallelism. Data parallelism takes the ranks that are left, and by default all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layout {
    /// The number of pipeline stages.
    pub pp: usize,
    /// The degree of ring context parallelism.
    pub ring: usize,
    /// The degree of Ulysses context parallelism, inside the ring.
    pub ulysses: usize,
    /// The degree of tensor parallelism.
    pub tp: usize,
    /// The number of replicas of the sharded state (HSDP). It divides `dp * ring * ulysses`.
    pub replicas: usize,
    /// The degree of expert parallelism. It divides `dp * ring * ulysses / replicas`.
    pub ep: usize,
}

impl Layout {
    /// Whether a layer's passes wait for collectives.
    pub fn communicates_in_passes(self) -> bool {
        self.tp * self.ulysses * self.ring * self.ep > 1
    }
}

impl Default for Layout {
    fn default() -> Self {
        Self { pp: 1, ring: 1, ulysses: 1, tp: 1, replicas: 1, ep: 1 }
    }
}

/// An axis of the grid, outermost first. The ranks of `Dp`, `Ring` and `Ulysses` hold the same weights, and
/// `Replicas` and `Shard` are a second view of those three. `Context` is `Ring` and `Ulysses` as one, and `Ep`
/// is the inner part of `Shard`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Axis {
    /// Pipeline parallelism: ranks with different layers.
    Pp,
    /// Data parallelism: ranks with different sequences.
    Dp,
    /// Ring context parallelism: ranks with different parts of a sequence.
    Ring,
    /// Ulysses: ranks with different parts of a sequence, or inside attention with different heads.
    Ulysses,
    /// Tensor parallelism: ranks with different parts of each weight.
    Tp,
    /// HSDP: ranks with copies of the same shard of the state.
    Replicas,
    /// ZeRO and FSDP: the shards of one copy of the state.
    Shard,
    /// Context parallelism: all parts of a sequence. A rank is `ring_rank * ulysses + ulysses_rank`.
    Context,
    /// Expert parallelism: ranks with different experts.
    Ep,
}

impl Axis {
    /// Every axis.
    pub const ALL: &[Self] = &[
        Self::Pp,
        Self::Dp,
        Self::Ring,
        Self::Ulysses,
        Self::Tp,
        Self::Replicas,
        Self::Shard,
        Self::Context,
        Self::Ep,
    ];

    /// The axis's name in messages.
    pub fn name(self) -> &'static str {
        ["pp", "dp", "ring", "ulysses", "tp", "replicas", "shard", "context", "ep"][self as usize]
    }
}

/// The size and the stride of each [`Axis`].
pub(crate) fn axis_slices(layout: Layout, world: usize) -> Result<[(usize, usize); Axis::ALL.len()]> {
    let Layout { pp, ring, ulysses, tp, replicas, ep } = layout;
    let divide = |ranks: usize, degree: usize| ranks.is_multiple_of(degree).then(|| ranks / degree);
    let Some(dp) = [pp, ring, ulysses, tp].into_iter().try_fold(world, divide) else {
        return Err(Error::Refused(format!(
            "pp * ring * ulysses * tp = {pp} * {ring} * {ulysses} * {tp} does not divide the {world} ranks; \
             change a degree or the number of ranks"
        )));
    };
    let holders = dp * ring * ulysses;
    let Some(shard) = divide(holders, replicas) else {
        return Err(Error::Refused(format!("replicas = {replicas}: use a divisor of dp * ring * ulysses = {holders}")));
    };
    if divide(shard, ep).is_none() {
        return Err(Error::Refused(format!("ep = {ep}: use a divisor of dp * ring * ulysses / replicas = {shard}")));
    }
    Ok([
        (pp, holders * tp),
        (dp, ring * ulysses * tp),
        (ring, ulysses * tp),
        (ulysses, tp),
        (tp, 1),
        (replicas, shard * tp),
        (shard, tp),
        (ring * ulysses, tp),
        (ep, tp),
    ])
}
