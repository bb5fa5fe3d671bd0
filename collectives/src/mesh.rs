//! The grid of ranks, and the groups that are its slices.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::str::FromStr;
use std::sync::{Arc, Mutex};

use crate::backend::meta::{Links, Meta};
use crate::{Control, Error, Group, Result, Traffic, lock};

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
    /// Ranks that hold different experts. It divides `dp * ring * ulysses / replicas`.
    pub ep: usize,
}

impl Default for Layout {
    fn default() -> Self {
        Self { pp: 1, ring: 1, ulysses: 1, tp: 1, replicas: 1, ep: 1 }
    }
}

/// An axis of the grid, outermost first. The ranks of `Dp`, `Ring` and `Ulysses` hold the same weights, and
/// `Replicas` and `Shard` are a second view of those three. `Context` is `Ring` and `Ulysses` as one, and `Ep`
/// is the inner part of `Shard`.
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
    /// All parts of a sequence. A rank is `ring_rank * ulysses + ulysses_rank`.
    Context,
    /// Different experts.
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

    /// What messages call it.
    pub fn name(self) -> &'static str {
        ["pp", "dp", "ring", "ulysses", "tp", "replicas", "shard", "context", "ep"][self as usize]
    }
}

/// A GPU's stream to hold up at every collective, in a test that the results do not depend on timing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delay {
    /// Collectives run late, which exposes ops that do not wait for them.
    Communication,
    /// Ops run late, which exposes collectives that do not wait for them.
    Compute,
}

impl FromStr for Delay {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "communication" => Ok(Self::Communication),
            "compute" => Ok(Self::Compute),
            _ => Err(Error::Refused(format!("there is no stream {name:?} to delay; use communication or compute"))),
        }
    }
}

/// Groups with the same members and lane share a communicator, on which collectives run one after another.
///
/// NCCL also launches a rank's collectives in one order over all communicators, so one that is queued behind another
/// holds up all later ones. A pass waits for its activations at once, so the state's long transfers must not queue.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Lane {
    /// Activations, and everything in a layout that sends none.
    Main,
    /// Gathers of weights, and sums across replicas.
    State,
    /// Reduce-scatters of gradients, which ZeRO 3 starts just ahead of a gather.
    Reductions,
}

/// The arguments of [`Group::slice`], and a lane.
type Slice = ([usize; 3], Lane);

/// A rank's view of the job: all ranks, and its group along each [`Axis`]. Cheap to clone.
#[derive(Clone)]
pub struct Mesh {
    world: Group,
    layout: Layout,
    control: Control,
    /// Indexed by [`Axis`].
    groups: Arc<[Group]>,
    /// What counts the traffic of [`Self::expert_shard`].
    expert_counter: Group,
    /// The slices of `world` made so far, for all layouts: a communicator costs hundreds of megabytes of a GPU.
    slices: Arc<Mutex<HashMap<Slice, Group>>>,
}

impl Mesh {
    /// Data parallelism over all of `world`.
    pub(crate) fn new(world: Group) -> Self {
        let alone = world.alone();
        let group = |&axis| world.axis(axis, if matches!(axis, Axis::Dp | Axis::Shard) { &world } else { &alone });
        let groups = Axis::ALL.iter().map(group).collect();
        let (expert_counter, control) = (world.axis(Axis::Shard, &alone), Control::single());
        Self { world, layout: Layout::default(), control, groups, expert_counter, slices: Arc::default() }
    }

    pub(crate) fn with_control(self, control: Control) -> Self {
        Self { control, ..self }
    }

    /// A job of one rank.
    pub fn single() -> Self {
        Self::new(Group::single())
    }

    /// One rank of an imagined job, for dry runs. Collectives are counted but move nothing, and in an all-gather of
    /// bytes or values every peer answers as this rank does.
    pub fn meta(size: usize, rank: usize) -> Result<Self> {
        Self::imagined(size, rank, Meta::default())
    }

    /// The same, where a meta device that waits for a collective along one of `axes` idles until `links` would end it.
    pub fn meta_timed(size: usize, rank: usize, links: Links, axes: &'static [Axis]) -> Result<Self> {
        Self::imagined(size, rank, Meta::timed(links, axes, [size, size.min(links.node_size)]))
    }

    fn imagined(size: usize, rank: usize, backend: Meta) -> Result<Self> {
        if rank >= size {
            return Err(Error::Misuse(format!("a job of {size} ranks has no rank {rank}")));
        }
        Ok(Self::new(Group::new(rank, size, Arc::new(backend))))
    }

    /// The same ranks in another layout, whose axes have no [traffic](Group::traffic) yet. Every rank must call it.
    pub fn with_layout(&self, layout: Layout) -> Result<Self> {
        let mut groups = Vec::new();
        for (&axis, (size, stride)) in Axis::ALL.iter().zip(slices(layout, self.world.size())?) {
            let on = |lane| self.slice(layout, [size, stride, 1], lane);
            let slice = match axis {
                Axis::Shard => on(Lane::State)?.reducing_in(on(Lane::Reductions)?),
                Axis::Dp | Axis::Replicas => on(Lane::State)?,
                Axis::Pp | Axis::Ring | Axis::Ulysses | Axis::Tp | Axis::Context | Axis::Ep => on(Lane::Main)?,
            };
            groups.push(self.world.axis(axis, &slice));
        }
        let expert_counter = self.world.axis(Axis::Shard, &self.world.alone());
        Ok(Self { layout, groups: groups.into(), expert_counter, ..self.clone() })
    }

    /// The ranks of one replica that hold the same experts, and shard their state. Every rank must call it.
    ///
    /// Experts are not cut by `tp`, so those ranks are among them. It is no [`Axis`], to spare dense models its memory.
    pub fn expert_shard(&self) -> Result<Group> {
        let Layout { tp, ep, .. } = self.layout;
        let on = |lane| self.slice(self.layout, [self.shard().size() / ep * tp, ep * tp, tp], lane);
        let group = self.world.axis(Axis::Shard, &on(Lane::State)?.reducing_in(on(Lane::Reductions)?));
        Ok(group.counted_by(&self.expert_counter))
    }

    /// The [traffic](Group::traffic) of all that [`Self::expert_shard`] has returned.
    pub fn expert_shard_traffic(&self) -> Traffic {
        self.expert_counter.traffic()
    }

    fn slice(&self, layout: Layout, shape @ [size, stride, run]: [usize; 3], lane: Lane) -> Result<Group> {
        let sends_activations = Layout { replicas: 1, ..layout } != Layout::default();
        let lane = if sends_activations { lane } else { Lane::Main };
        if (size, lane) == (self.world.size(), Lane::Main) {
            return Ok(self.world.clone());
        }
        Ok(match lock(&self.slices).entry((shape, lane)) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(place) => place.insert(self.world.slice(size, stride, run)?).clone(),
        })
    }

    /// The same groups, in which the device waits for each collective as soon as it is started.
    pub fn without_overlap(&self) -> Self {
        let groups = self.groups.iter().map(Group::without_overlap).collect();
        Self { world: self.world.without_overlap(), groups, ..self.clone() }
    }

    /// For tests: from now on, every collective of this rank holds up a stream. It does nothing on the CPU.
    pub fn delay(&self, delay: Delay) {
        self.world.delay(delay);
    }

    /// The degrees of parallelism.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// This rank's end of the job's control channel.
    pub fn control(&self) -> &Control {
        &self.control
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
fn slices(layout: Layout, world: usize) -> Result<[(usize, usize); Axis::ALL.len()]> {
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
