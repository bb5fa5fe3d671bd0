//! Orders of collectives that would hang on a cluster are errors on threads.

use primus_rt_kernels::Tensor;

use super::exchange::{receive, send};
use super::row;
use crate::{Axis, Failure, Layout, Mesh, Reduce, run_threads, run_threads_strict};

fn one_each(peers: &[usize]) -> Vec<(usize, Tensor)> {
    peers.iter().map(|&peer| (peer, row(&[0.0]))).collect()
}

fn deadlock_of(size: usize, body: impl Fn(Mesh) -> Result<(), Failure> + Sync) -> String {
    run_threads_strict(size, body).unwrap_err().to_string()
}

#[test]
fn sends_outside_a_batch_deadlock() {
    let unbatched = |mesh: Mesh| {
        let world = mesh.world();
        let peer = 1 - mesh.world().rank();
        send(world, peer, 1.0)?;
        Ok(receive(world, peer).map(drop)?)
    };
    run_threads(2, unbatched).unwrap();
    assert_eq!(
        deadlock_of(2, unbatched),
        "deadlock: rank 0 waits in exchange on world to send to [1]; rank 1 waits in exchange on world to send to [0]"
    );
}

#[test]
fn crossed_orders_deadlock() {
    let message = deadlock_of(4, |mesh| {
        let mesh = mesh.with_layout(Layout { tp: 2, ..Layout::default() })?;
        // Each rank's first peer starts with the other group. Neither collective is waited for before both are started.
        let mut axes = [Axis::Tp, Axis::Dp];
        axes.rotate_left(mesh.world().rank().count_ones() as usize % 2);
        let _pending =
            axes.iter().map(|&axis| mesh.group(axis).all_gather(row(&[0.0; 2]))).collect::<Result<Vec<_>, _>>()?;
        Ok(())
    });
    assert!(message.starts_with("deadlock: rank 0 waits in all-gather on tp to send to [1] and receive"), "{message}");
    assert!(message.contains("rank 2 waits in all-gather on dp to send to [0]"), "{message}");
}

#[test]
fn a_batch_matches_only_one_on_its_own_group() {
    let message = deadlock_of(2, |mesh| match mesh.world().rank() {
        0 => Ok(send(mesh.group(Axis::Dp), 1, 1.0)?),
        _ => Ok(receive(mesh.shard(), 0).map(drop)?),
    });
    assert!(message.contains("on dp to send to [1]; rank 1 waits in exchange on shard to receive"), "{message}");
}

#[test]
fn a_batch_must_be_answered_by_one_batch() {
    let message = deadlock_of(2, |mesh| match mesh.world() {
        world if world.rank() == 0 => Ok(world.exchange(one_each(&[1]), one_each(&[1]))?.wait().map(drop)?),
        world => Ok(send(world, 0, receive(world, 0)?)?),
    });
    assert!(
        message.contains("rank 1 has [0, 1] sends and receives with rank 0, whose batch needs [1, 1]"),
        "{message}"
    );
}

#[test]
fn no_part_of_a_batch_may_have_to_come_first() {
    // This ends only if rank 0 serves rank 1 before rank 2.
    let relay = |mesh: Mesh| match (mesh.world(), mesh.world().rank()) {
        (world, 0) => Ok(world.exchange(one_each(&[1, 2]), Vec::new())?.wait().map(drop)?),
        (world, 1) => Ok(send(world, 2, receive(world, 0)?)?),
        (world, _) => Ok(receive(world, 1).and_then(|_| receive(world, 0)).map(drop)?),
    };
    run_threads(3, relay).unwrap();
    let message = deadlock_of(3, relay);
    assert!(message.contains("rank 1 waits in exchange on world for the batches of [0] to end"), "{message}");
}

#[test]
fn a_send_that_nobody_receives_is_an_error() {
    let message = deadlock_of(2, |mesh| match mesh.world().rank() {
        0 => Ok(send(mesh.world(), 1, 1.0)?),
        _ => Ok(()),
    });
    assert_eq!(message, "rank 0: deadlock: rank 0 waits in exchange on world to send to [1]; rank 1 has ended");
}

#[test]
fn different_collectives_of_one_size_are_an_error() {
    let message = deadlock_of(2, |mesh| {
        let reduce = [Reduce::Sum, Reduce::Max][mesh.world().rank()];
        Ok(mesh.world().all_reduce(row(&[0.0; 2]), reduce)?.wait().map(drop)?)
    });
    for part in ["different collectives", "all-reduce on world", "all-reduce (max) on world"] {
        assert!(message.contains(part), "{message}");
    }
}

#[test]
fn a_failure_is_not_taken_for_a_deadlock() {
    let message = deadlock_of(4, |mesh| match mesh.world().rank() {
        3 => Err(Failure::new("no disk", false)),
        rank => Ok(send(mesh.world(), rank + 1, 1.0)?),
    });
    assert_eq!(message, "rank 3: no disk");
}
