//! Collectives that outlive their calls, as on a GPU, and what the monitor says of them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use primus_rt_kernels::{DType, Device, Tensor};

use super::row;
use crate::backend::{Backend, InFlight, Label, Work};
use crate::{Mesh, Monitor, Reduce, Result, lock, run_threads};

/// Collectives that go on only when the test says so.
#[derive(Default)]
struct Queue(Mutex<Vec<Arc<Queued>>>);

#[derive(Default)]
struct Queued {
    due: AtomicBool,
    ended: AtomicBool,
    awaited: AtomicBool,
}

impl Queue {
    fn with_mesh() -> (Arc<Self>, Mesh) {
        let queue = Arc::new(Self::default());
        (queue.clone(), Mesh::new(0, 2, queue))
    }

    fn awaited(&self) -> Vec<bool> {
        lock(&self.0).iter().map(|queued| queued.awaited.load(Relaxed)).collect()
    }
}

impl Backend for Queue {
    fn start(&self, _: Label, _: Work) -> Result<Option<Arc<dyn InFlight>>> {
        Ok(Some(lock(&self.0).push_mut(Arc::default()).clone()))
    }

    fn split(&self, _: &[usize], _: usize) -> Result<Arc<dyn Backend>> {
        unreachable!("two ranks have no parts")
    }
}

impl InFlight for Queued {
    fn wait(&self) -> Result<()> {
        self.awaited.store(true, Relaxed);
        Ok(())
    }

    fn is_due(&self) -> bool {
        self.due.load(Relaxed)
    }

    fn has_ended(&self) -> bool {
        self.ended.load(Relaxed)
    }
}

fn summary(monitor: &Monitor) -> (u64, u64, Option<String>) {
    let progress = monitor.progress();
    (progress.started, progress.finished, progress.waiting.map(|call| call.to_string()))
}

#[test]
fn the_monitor_follows_the_device_and_not_the_host() -> Result<()> {
    let (queue, mesh) = Queue::with_mesh();
    mesh.world().all_reduce(row(&[0.0]), Reduce::Sum)?.wait()?;
    mesh.shard().all_gather(row(&[0.0; 2]))?.wait()?;
    mesh.shard().reduce_scatter(row(&[0.0; 2]))?.wait()?;
    let monitor = mesh.world().monitor();
    let queued = lock(&queue.0).clone();
    assert_eq!(summary(&monitor), (3, 0, None));
    for flag in [&queued[0].ended, &queued[1].due, &queued[2].ended] {
        flag.store(true, Relaxed);
    }
    assert_eq!(summary(&monitor), (3, 1, Some("all-gather on shard".into())));
    queued[1].ended.store(true, Relaxed);
    assert_eq!(summary(&monitor), (3, 3, None));
    assert_eq!(monitor.progress().last.unwrap().to_string(), "reduce-scatter on shard");
    Ok(())
}

#[test]
fn the_monitor_sees_a_host_that_blocks() {
    let first = OnceLock::new();
    let ends = run_threads(2, |mesh| {
        if mesh.world().rank() == 0 {
            first.get_or_init(|| mesh.world().monitor());
        } else {
            while first.wait().progress().started == 0 {
                std::thread::yield_now();
            }
            assert_eq!(summary(first.wait()), (1, 0, Some("barrier on world".into())));
        }
        mesh.world().barrier()?;
        Ok(summary(&mesh.world().monitor()))
    });
    assert_eq!(ends.unwrap(), [(1, 1, None), (1, 1, None)]);
}

#[test]
fn without_overlap_the_device_waits_at_once() -> Result<()> {
    let (queue, mesh) = Queue::with_mesh();
    let overlapped = mesh.shard().all_gather(row(&[0.0; 2]))?;
    let _serial = mesh.without_overlap().shard().all_gather(row(&[0.0; 2]))?;
    assert_eq!(queue.awaited(), [false, true]);
    drop(overlapped);
    assert_eq!(queue.awaited(), [true, true]);
    Ok(())
}

#[test]
fn what_is_being_sent_stays_out_of_the_pool() -> Result<()> {
    let device = Device::meta();
    let (_, mesh) = Queue::with_mesh();
    let kibibyte = || Tensor::empty(&device, DType::F32, 1, 256);
    let pending = mesh.world().exchange(vec![(1, kibibyte()?)], Vec::new())?;
    let _beside = kibibyte()?;
    assert_eq!(device.peak_memory(), 2048);
    pending.wait()?;
    let _in_its_place = kibibyte()?;
    assert_eq!(device.peak_memory(), 2048);
    Ok(())
}
