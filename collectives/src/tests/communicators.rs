//! Which collectives share a communicator, and so on a GPU a stream.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use super::row;
use crate::backend::{Backend, InFlight, Label, Work};
use crate::{Axis, Delay, Group, Layout, Mesh, Reduce, Result, lock};

#[derive(Default)]
struct Log {
    splits: usize,
    /// The communicator of each collective.
    calls: Vec<usize>,
    /// How many of them were delayed.
    delayed: usize,
}

#[derive(Clone)]
struct Numbered {
    number: usize,
    is_delayed: bool,
    log: Arc<Mutex<Log>>,
}

impl Backend for Numbered {
    fn start(&self, _: Label, _: Work) -> Result<Option<Arc<dyn InFlight>>> {
        let log = &mut *lock(&self.log);
        log.calls.push(self.number);
        log.delayed += usize::from(self.is_delayed);
        Ok(None)
    }

    fn split(&self, _: &[usize], _: usize) -> Result<Arc<dyn Backend>> {
        let log = &mut *lock(&self.log);
        log.splits += 1;
        Ok(Arc::new(Self { number: log.splits, ..self.clone() }))
    }

    fn with_delay(&self, _: Delay) -> Option<Arc<dyn Backend>> {
        Some(Arc::new(Self { is_delayed: true, ..self.clone() }))
    }
}

/// Rank 0 of four gathers weights, reduces gradients, crosses the replicas and sends `activations`.
fn log_of(layout: Layout, activations: Axis) -> Result<Log> {
    let log = Arc::<Mutex<Log>>::default();
    let world = Mesh::new(0, 4, Arc::new(Numbered { number: 0, is_delayed: false, log: log.clone() }));
    let mesh = world.with_layout(layout)?;
    let tensor = || row(&[0.0; 4]);
    mesh.shard().all_gather(tensor())?.wait()?;
    mesh.shard().reduce_scatter(tensor())?.wait()?;
    mesh.group(Axis::Replicas).all_reduce(tensor(), Reduce::Sum)?.wait()?;
    mesh.group(activations).all_gather(tensor())?.wait()?;
    Ok(std::mem::take(&mut *lock(&log)))
}

#[test]
fn weights_gradients_and_activations_never_queue_behind_each_other() -> Result<()> {
    let plain = Layout::default();
    let cases = [
        ("the shards are the world and the context", Layout { ulysses: 4, ..plain }, Axis::Ulysses, 3),
        ("the shards are a ring", Layout { pp: 2, ring: 2, ..plain }, Axis::Ring, 3),
        ("the replicas are a ring", Layout { ring: 2, ulysses: 2, replicas: 2, ..plain }, Axis::Ring, 4),
        ("no members are shared", Layout { tp: 2, ..plain }, Axis::Tp, 3),
    ];
    for (why, layout, activations, count) in cases {
        let calls = log_of(layout, activations)?.calls;
        assert_eq!([calls.len(), HashSet::<_>::from_iter(&calls).len()], [count; 2], "{why}: {calls:?}");
    }
    Ok(())
}

#[test]
fn a_split_makes_one_communicator_however_often_it_is_asked_for() -> Result<()> {
    let log = Arc::<Mutex<Log>>::default();
    let world = Group::new(4, 6, Arc::new(Numbered { number: 0, is_delayed: false, log: log.clone() }));
    for _ in 0..2 {
        let even = world.split(|rank| rank % 2)?;
        let alone = world.split(|rank| usize::from(rank == 4))?;
        let parts = [even.split(|rank| rank % 2)?, even, alone, world.split(|_| 7)?];
        assert_eq!(parts.map(|part| (part.rank(), part.size())), [(1, 2), (2, 3), (0, 1), (4, 6)]);
        assert_eq!(lock(&log).splits, 3);
    }
    Ok(())
}

#[test]
fn data_parallelism_alone_makes_no_spare_communicator() -> Result<()> {
    assert_eq!(log_of(Layout::default(), Axis::Tp)?.splits, 0);
    assert_eq!(log_of(Layout { replicas: 2, ..Layout::default() }, Axis::Tp)?.splits, 2);
    Ok(())
}

#[test]
fn a_delay_reaches_every_group_of_a_later_layout() -> Result<()> {
    let log = Arc::<Mutex<Log>>::default();
    let plain = Mesh::new(0, 4, Arc::new(Numbered { number: 0, is_delayed: false, log: log.clone() }));
    let layout = Layout { tp: 2, ..Layout::default() };
    for (mesh, delayed) in [(plain.clone(), 0), (plain.with_delay(Delay::Compute), 4)] {
        let mesh = mesh.with_layout(layout)?;
        for group in [mesh.world(), mesh.shard(), mesh.group(Axis::Tp), &mesh.world().split(|rank| rank % 2)?] {
            group.reduce_scatter(row(&[0.0; 4]))?.wait()?;
        }
        assert_eq!(lock(&log).delayed, delayed);
    }
    Ok(())
}
