//! Connecting the communicators that a dry run used.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use primus_rt_kernels::{DType, Device, Tensor};

use crate::backend::{Backend, InFlight, Label, Work};
use crate::{Axis, Group, Layout, Mesh, Reduce, Result, lock, run_threads_strict};

const LAYOUT: Layout = Layout { pp: 2, ring: 1, ulysses: 1, tp: 1, replicas: 1, ep: 4 };

/// A step that uses a slice made late, a split that only one stage makes, and an exchange that only one side expects.
fn dry_step(rank: usize) -> Result<Mesh> {
    let mesh = Mesh::meta(8, rank)?.with_layout(LAYOUT)?;
    let tensor = || Tensor::empty(&Device::meta(), DType::F32, 1, 8);
    let send = |group: &Group, peer| group.exchange(vec![(peer, tensor()?)], Vec::new())?.wait().map(drop);
    mesh.shard().reduce_scatter(tensor()?)?.wait()?;
    mesh.expert_shard()?;
    mesh.world().all_reduce(tensor()?, Reduce::Sum)?.wait()?;
    send(mesh.group(Axis::Pp), 1 - rank / 4)?;
    if rank < 4 {
        let part = mesh.group(Axis::Ep).split(|member| usize::from(member == 3))?;
        if part.rank() > 0 {
            send(&part, 0)?;
        }
    }
    Ok(mesh)
}

/// What has been started: each communicator's number, the group, the kind of collective and the peers.
type Started = BTreeSet<(usize, &'static str, &'static str, Vec<usize>)>;

/// A real group as a back end, which notes what is started and may spoil reduce-scatters.
#[derive(Clone)]
struct Watched {
    inner: Group,
    number: usize,
    started: Arc<Mutex<(usize, Started)>>,
    is_faulty: bool,
}

impl Backend for Watched {
    fn start(&self, label: Label, work: Work) -> Result<Option<Arc<dyn InFlight>>> {
        let mut peers = Vec::new();
        match work {
            Work::ReduceScatter(_) if self.is_faulty => {}
            Work::ReduceScatter(whole) => drop(self.inner.reduce_scatter(whole.clone())?.wait()?),
            Work::AllReduce(whole, reduce) => drop(self.inner.all_reduce(whole.clone(), reduce)?.wait()?),
            Work::AllGather(whole) => drop(self.inner.all_gather(whole.clone())?.wait()?),
            Work::Exchange { sends, receives } => {
                peers.extend(sends.iter().map(|(peer, _)| peer));
                self.inner.exchange(sends.to_vec(), receives.to_vec())?.wait()?;
            }
        }
        lock(&self.started).1.insert((self.number, label.group(), label.kind, peers));
        Ok(None)
    }

    fn split(&self, members: &[usize], _: usize) -> Result<Arc<dyn Backend>> {
        let firsts = self.inner.all_gather_values(&members[0])?;
        let count = &mut lock(&self.started).0;
        *count += 1;
        Ok(Arc::new(Self { inner: self.inner.split(|member| firsts[member])?, number: *count, ..self.clone() }))
    }
}

fn connect(is_faulty: bool) -> Result<Vec<Started>, crate::Failure> {
    run_threads_strict(8, |threads| {
        let rank = threads.world().rank();
        let started = Arc::<Mutex<_>>::default();
        let backend = Watched { inner: threads.world().clone(), number: 0, started: started.clone(), is_faulty };
        let mesh = Mesh::new(rank, 8, Arc::new(backend)).with_layout(LAYOUT)?;
        mesh.connect_as(&dry_step(rank)?, &Device::cpu())?;
        Ok(std::mem::take(&mut lock(&started).1))
    })
}

#[test]
fn what_a_dry_run_used_is_connected_and_no_other_peer() {
    for (rank, started) in connect(false).unwrap().into_iter().enumerate() {
        let of_kind = |kind: &'static str| started.iter().filter(move |call| call.2 == kind).map(|call| call.1);
        assert_eq!(Vec::from_iter(of_kind("all-reduce")), ["world"]);
        assert_eq!(Vec::from_iter(of_kind("reduce-scatter")), ["shard"]);
        let exchanges = started.iter().filter(|call| call.2 == "exchange").map(|call| (call.1, call.3.clone()));
        let in_node = [vec![1, 2], vec![0], vec![0]].get(rank).map(|peers| ("ep", peers.clone()));
        assert_eq!(Vec::from_iter(exchanges), Vec::from_iter([("pp", vec![1 - rank / 4])].into_iter().chain(in_node)));
    }
}

/// The groups of one rank are made from the world, and must not take its splits for their own.
#[test]
fn a_split_of_the_whole_world_is_connected_once() {
    let layout = Layout { pp: 1, ..LAYOUT };
    let sizes = run_threads_strict(4, |world| {
        let dry = Mesh::meta(4, world.world().rank())?.with_layout(layout)?.with_ranks_per_node(3);
        dry.expert_node()?;
        let mesh = world.with_layout(layout)?.with_ranks_per_node(3);
        mesh.connect_as(&dry, &Device::cpu())?;
        Ok(mesh.expert_node()?.size())
    });
    assert_eq!(sizes.unwrap(), [3, 3, 3, 1]);
}

#[test]
fn a_wrong_sum_names_its_group() {
    let message = connect(true).unwrap_err().to_string();
    assert!(message.contains("the shard group's collectives failed: reduce-scatter"), "{message}");
}
