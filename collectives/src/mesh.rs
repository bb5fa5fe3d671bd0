//! The grid of ranks, and the groups that are its slices.

use std::sync::Arc;

use crate::backend::Meta;
use crate::{Error, Group, Result};

/// The degrees of parallelism. Data parallelism takes the ranks that are left; the default is nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layout {
    /// Pipeline stages.
    pub pp: usize,
    /// Ranks in a ring of context parallelism.
    pub ring: usize,
    /// Ranks that trade tokens for heads, inside the ring.
    pub ulysses: usize,
    /// Ranks that cut each weight.
    pub tp: usize,
    /// Copies of the sharded state. It divides `dp * ring * ulysses`.
    pub replicas: usize,
}

impl Default for Layout {
    fn default() -> Self {
        Self { pp: 1, ring: 1, ulysses: 1, tp: 1, replicas: 1 }
    }
}

/// An axis of the grid, outermost first. The ranks of `Dp`, `Ring` and `Ulysses` hold the same weights, and
/// `Replicas` and `Shard` are a second view of those three.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Axis {
    /// Pipeline stages.
    Pp,
    /// Different sequences.
    Dp,
    /// Different parts of a sequence.
    Ring,
    /// Different parts of a sequence, or different heads.
    Ulysses,
    /// Different parts of each weight.
    Tp,
    /// Copies of one shard of the state.
    Replicas,
    /// The shards of one copy of the state.
    Shard,
}

/// A rank's view of the job: all ranks, and its group along each [`Axis`]. Cheap to clone.
#[derive(Clone)]
pub struct Mesh {
    world: Group,
    /// Indexed by [`Axis`].
    groups: Arc<[Group]>,
}

impl Mesh {
    /// Data parallelism over all of `world`.
    pub(crate) fn new(world: Group) -> Self {
        let spans = |axis| axis == Axis::Dp as usize || axis == Axis::Shard as usize;
        let groups = (0..=Axis::Shard as usize).map(|axis| if spans(axis) { world.clone() } else { Group::single() });
        Self { groups: groups.collect(), world }
    }

    /// A job of one rank.
    pub fn single() -> Self {
        Self::new(Group::single())
    }

    /// One rank of an imagined job, for dry runs. Collectives move nothing, and every peer answers as this rank does.
    pub fn meta(size: usize, rank: usize) -> Result<Self> {
        if rank >= size {
            return Err(Error::Misuse(format!("a job of {size} ranks has no rank {rank}")));
        }
        Ok(Self::new(Group::new(rank, size, Arc::new(Meta { size }))))
    }

    /// The same ranks in another layout. Every rank must call it.
    pub fn with_layout(&self, layout: Layout) -> Result<Self> {
        let slices = slices(layout, self.world.size())?;
        let mut groups: Vec<Group> = Vec::new();
        for &(size, stride) in &slices {
            // A communicator costs hundreds of megabytes of a GPU, so axes with the same members share one.
            let same = slices.iter().zip(&groups).find(|(slice, _)| **slice == (size, stride));
            groups.push(match same {
                Some((_, group)) => group.clone(),
                None => self.world.slice(size, stride)?,
            });
        }
        Ok(Self { world: self.world.clone(), groups: groups.into() })
    }

    /// All ranks.
    pub fn world(&self) -> &Group {
        &self.world
    }

    /// The ranks among which one copy of the optimizer's state is sharded.
    pub fn shard(&self) -> &Group {
        self.group(Axis::Shard)
    }

    /// The ranks that differ from this one along `axis` alone.
    pub fn group(&self, axis: Axis) -> &Group {
        &self.groups[axis as usize]
    }
}

/// The size and the stride of each [`Axis`].
fn slices(layout: Layout, world: usize) -> Result<[(usize, usize); 7]> {
    let Layout { pp, ring, ulysses, tp, replicas } = layout;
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
    Ok([
        (pp, holders * tp),
        (dp, ring * ulysses * tp),
        (ring, ulysses * tp),
        (ulysses, tp),
        (tp, 1),
        (replicas, shard * tp),
        (shard, tp),
    ])
}
