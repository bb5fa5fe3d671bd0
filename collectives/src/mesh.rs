//! The grid of ranks, and the groups that are its slices.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use primus_rt_kernels::Device;

use crate::backend::Backend;
use crate::backend::links::{GroupLinks, Links};
use crate::backend::meta::Meta;
use crate::backend::rehearsal::{Rehearsal, Rehearsed};
use crate::layout::axis_slices;
use crate::{Axis, Control, Delay, Error, Group, Layout, Result, Traffic, lock};

/// The kind of data that a group carries. Groups with the same members and class share a communicator, on which
/// collectives run one after another.
///
/// NCCL also launches a rank's collectives in one order over all communicators, so one that is queued behind another
/// holds up all later ones. A pass waits for its activations at once, so the long transfers of weights and gradients
/// have communicators of their own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TrafficClass {
    /// Activations, and everything in a layout that sends none.
    Main,
    /// Gathers of weights, and sums across replicas.
    State,
    /// Reduce-scatters of gradients, which ZeRO 3 starts just ahead of a gather.
    Reductions,
}

/// The arguments of [`Group::slice`], and a traffic class.
pub(crate) type Slice = ([usize; 3], TrafficClass);

/// A rank's view of the job: all ranks, and its group along each [`Axis`]. Cheap to clone.
#[derive(Clone)]
pub struct Mesh {
    world: Group,
    layout: Layout,
    control: Control,
    /// A number for the node of each rank. Ranks that it does not list are on node 0.
    nodes: Arc<[usize]>,
    has_one_queue: bool,
    /// This rank's groups, indexed by [`Axis`].
    groups: Arc<[Group]>,
    /// A group of one that counts the traffic of [`Self::expert_shard`].
    expert_counter: Group,
    /// The subgroups of `world` made so far, cached across layouts: a communicator takes hundreds of megabytes on a
    /// GPU.
    slices: Arc<Mutex<BTreeMap<Slice, Group>>>,
}

impl Mesh {
    /// `rank` of a job of `size` ranks that communicate through `backend`, all of them data parallel.
    pub fn new(rank: usize, size: usize, backend: Arc<dyn Backend>) -> Self {
        Self::data_parallel(Group::new(rank, size, backend))
    }

    fn data_parallel(world: Group) -> Self {
        let alone = world.alone();
        let group = |&axis| world.axis(axis, if matches!(axis, Axis::Dp | Axis::Shard) { &world } else { &alone });
        let groups = Axis::ALL.iter().map(group).collect();
        let expert_counter = world.axis(Axis::Shard, &alone);
        let control = Control::single();
        Self {
            world,
            layout: Layout::default(),
            control,
            nodes: Arc::default(),
            has_one_queue: false,
            groups,
            expert_counter,
            slices: Arc::default(),
        }
    }

    pub(crate) fn with_control(self, control: Control) -> Self {
        Self { control, ..self }
    }

    /// A job of one rank.
    pub fn single() -> Self {
        Self::data_parallel(Group::single())
    }

    /// One rank of a simulated job, for dry runs. Collectives are counted but move nothing, and in an all-gather of
    /// bytes or values every peer answers as this rank does.
    pub fn meta(size: usize, rank: usize) -> Result<Self> {
        Self::simulated(size, rank, Meta::default())
    }

    /// As [`Self::meta`], but a meta device waits for each collective along `axes` as long as `links` would take.
    pub fn meta_timed(size: usize, rank: usize, links: Links, axes: &'static [Axis]) -> Result<Self> {
        let mesh = Self::simulated(size, rank, Meta::timed(GroupLinks::world(links, size, rank), axes))?;
        Ok(mesh.with_links(links))
    }

    /// One real rank on `device` of a job whose other ranks and `links` are simulated, and the handle to those links.
    #[doc(hidden)]
    pub fn rehearsed(size: usize, rank: usize, links: Links, device: &Device) -> Result<(Self, Arc<Rehearsal>)> {
        let rehearsal = Arc::new(Rehearsal::new(device));
        let backend = Rehearsed::new(rehearsal.clone(), GroupLinks::world(links, size, rank))?;
        Ok((Self::simulated(size, rank, backend)?.with_links(links), rehearsal))
    }

    fn with_links(self, links: Links) -> Self {
        Self { has_one_queue: links.has_one_queue, ..self.with_ranks_per_node(links.node_size) }
    }

    fn simulated(size: usize, rank: usize, backend: impl Backend + 'static) -> Result<Self> {
        if rank >= size {
            return Err(Error::Misuse(format!("a job of {size} ranks has no rank {rank}")));
        }
        Ok(Self::new(rank, size, Arc::new(backend)))
    }

    /// The same ranks in another layout, whose axes have no [traffic](Group::traffic) yet. Every rank must call it.
    pub fn with_layout(&self, layout: Layout) -> Result<Self> {
        let mut groups = Vec::new();
        for (&axis, (size, stride)) in Axis::ALL.iter().zip(axis_slices(layout, self.world.size())?) {
            let on = |class| self.slice(layout, [size, stride, 1], class);
            let slice = match axis {
                Axis::Shard => on(TrafficClass::State)?.reducing_in(on(TrafficClass::Reductions)?),
                Axis::Dp | Axis::Replicas => on(TrafficClass::State)?,
                Axis::Pp | Axis::Ring | Axis::Ulysses | Axis::Tp | Axis::Context | Axis::Ep => on(TrafficClass::Main)?,
            };
            groups.push(self.world.axis(axis, &slice));
        }
        let expert_counter = self.world.axis(Axis::Shard, &self.world.alone());
        Ok(Self { layout, groups: groups.into(), expert_counter, ..self.clone() })
    }

    /// The ranks of one replica that hold the same experts, and shard their state. Every rank must call it.
    ///
    /// Tensor parallelism does not shard experts, so the `tp` ranks are among these. The group is not an [`Axis`], so
    /// that dense models do not pay for its communicator.
    pub fn expert_shard(&self) -> Result<Group> {
        let Layout { tp, ep, .. } = self.layout;
        let on = |class| self.slice(self.layout, [self.shard().size() / ep * tp, ep * tp, tp], class);
        let group = self.world.axis(Axis::Shard, &on(TrafficClass::State)?.reducing_in(on(TrafficClass::Reductions)?));
        Ok(group.counted_by(&self.expert_counter))
    }

    /// The same ranks, on nodes of `count` consecutive ranks each. Otherwise a node is the ranks that share a host.
    pub fn with_ranks_per_node(self, count: usize) -> Self {
        Self { nodes: (0..self.world.size()).map(|rank| rank / count.max(1)).collect(), ..self }
    }

    /// The same ranks, on the nodes that the ranks of `other` are on, and with their queues.
    pub fn with_nodes_of(self, other: &Self) -> Self {
        Self { nodes: other.nodes.clone(), has_one_queue: other.has_one_queue, ..self }
    }

    /// The same ranks, with a node for each `host` that they give. Every rank must call it.
    pub(crate) fn with_hosts(self, host: String) -> Result<Self> {
        let mut numbers = HashMap::new();
        let number = |(rank, host)| *numbers.entry(host).or_insert(rank);
        Ok(Self { nodes: self.world.all_gather_values(&host)?.into_iter().enumerate().map(number).collect(), ..self })
    }

    /// The same ranks, which all act as if they had one queue if any `has_one_queue`. Every rank must call it.
    pub(crate) fn with_queues(self, has_one_queue: bool) -> Result<Self> {
        Ok(Self { has_one_queue: self.world.all_gather_values(&has_one_queue)?.contains(&true), ..self })
    }

    /// Whether the collectives of all of a rank's groups run one after another. All ranks give the same answer.
    pub fn has_one_queue(&self) -> bool {
        self.has_one_queue
    }

    /// A number for the node of each member of this rank's group along `axis`.
    pub fn nodes(&self, axis: Axis) -> Result<Vec<usize>> {
        let (size, stride) = axis_slices(self.layout, self.world.size())?[axis as usize];
        let first = self.world.rank() - self.group(axis).rank() * stride;
        Ok((0..size).map(|member| self.nodes.get(first + member * stride).copied().unwrap_or(0)).collect())
    }

    /// The members of this rank's [`Axis::Ep`] group that are on its node. Every member of that group must call it.
    pub fn expert_node(&self) -> Result<Group> {
        let nodes = self.nodes(Axis::Ep)?;
        self.group(Axis::Ep).split(|member| nodes[member])
    }

    /// The [traffic](Group::traffic) of all that [`Self::expert_shard`] has returned.
    pub fn expert_shard_traffic(&self) -> Traffic {
        self.expert_counter.traffic()
    }

    fn slice(&self, layout: Layout, shape @ [size, ..]: [usize; 3], class: TrafficClass) -> Result<Group> {
        let sends_activations = Layout { replicas: 1, ..layout } != Layout::default();
        let class = if sends_activations { class } else { TrafficClass::Main };
        if (size, class) == (self.world.size(), TrafficClass::Main) {
            return Ok(self.world.clone());
        }
        self.slice_by((shape, class))
    }

    /// The subgroups made so far, in an order that all ranks share.
    pub(crate) fn slices(&self) -> BTreeMap<Slice, Group> {
        lock(&self.slices).clone()
    }

    pub(crate) fn slice_by(&self, slice @ ([size, stride, run], _): Slice) -> Result<Group> {
        Ok(match lock(&self.slices).entry(slice) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(place) => place.insert(self.world.slice(size, stride, run)?).clone(),
        })
    }

    /// The same groups, in which the device waits for each collective as soon as it is started.
    pub fn without_overlap(&self) -> Self {
        let groups = self.groups.iter().map(Group::without_overlap).collect();
        Self { world: self.world.without_overlap(), groups, ..self.clone() }
    }

    /// The same ranks, all data parallel, with a GPU stream delayed at every collective. It changes nothing on the CPU.
    pub fn with_delay(&self, delay: Delay) -> Self {
        Self::data_parallel(self.world.with_delay(delay)).with_control(self.control.clone()).with_nodes_of(self)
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
