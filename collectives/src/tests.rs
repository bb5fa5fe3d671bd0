//! Groups and the mesh, on threads. The other back ends need processes, so their tests are end to end.

mod communicators;
mod connect;
mod exchange;
mod monitor;
mod placement;
mod strict;

use primus_rt_kernels::{DType, Device, Tensor};

use crate::{Axis, Error, Failure, Layout, Mesh, Reduce, run_threads, run_threads_strict, self_check};

fn row(values: &[f32]) -> Tensor {
    Tensor::from_f32(&Device::cpu(), DType::F32, 1, values.len(), values).unwrap()
}

#[test]
fn collectives_give_known_sums() {
    for size in [1, 2, 3, 7] {
        run_threads_strict(size, |mesh| Ok(self_check(mesh.world(), &Device::cpu())?)).unwrap();
    }
    run_threads(3, |mesh| Ok(self_check(mesh.world(), &Device::cpu())?)).unwrap();
}

#[test]
fn self_check_notices_collectives_that_move_nothing() {
    let error = self_check(Mesh::meta(2, 0).unwrap().world(), &Device::cpu()).unwrap_err();
    assert!(error.to_string().starts_with("all-reduce (sum) into F32 [1, 3]"), "{error}");
}

#[test]
fn sums_are_taken_in_rank_order() {
    let terms = [1e8, 1.0, -1e8, 1.0];
    let sums = run_threads(4, |mesh| {
        Ok(mesh.world().all_reduce(row(&[terms[mesh.world().rank()]; 9]), Reduce::Sum)?.wait()?.to_f32()?)
    });
    assert_eq!(sums.unwrap(), vec![vec![1.0; 9]; 4]);
}

#[test]
fn collectives_on_a_view_leave_the_rest_alone() {
    let buffers = run_threads(2, |mesh| {
        let buffer = row(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
        drop(mesh.shard().reduce_scatter(buffer.columns(1..5)?)?);
        Ok(buffer.to_f32()?)
    });
    assert_eq!(buffers.unwrap(), [[1.0, 4.0, 6.0, 4.0, 5.0, 6.0], [1.0, 2.0, 3.0, 8.0, 10.0, 6.0]]);
}

#[test]
fn values_cross_ranks_with_their_bits() {
    let all =
        run_threads(3, |mesh| Ok(mesh.world().all_gather_values(&("é".repeat(mesh.world().rank()), f64::NAN))?));
    for values in all.unwrap() {
        assert_eq!(values.iter().map(|(text, _)| &**text).collect::<Vec<_>>(), ["", "é", "éé"]);
        assert!(values.iter().all(|(_, number)| number.is_nan()));
    }
}

#[test]
fn unsuitable_tensors_are_errors() {
    let mesh = Mesh::meta(2, 1).unwrap();
    let matrix = row(&[0.0; 8]).reshape(2, 4).unwrap();
    assert!(mesh.world().all_gather(row(&[0.0; 3])).is_err());
    assert!(mesh.world().reduce_scatter(row(&[0.0; 3])).is_err());
    assert!(mesh.world().all_reduce(matrix.columns(0..2).unwrap(), Reduce::Sum).is_err());
    let uneven = run_threads(2, |mesh| {
        Ok(mesh.world().all_reduce(row(&vec![0.0; 2 << mesh.world().rank()]), Reduce::Sum)?.wait().map(drop)?)
    });
    assert!(uneven.unwrap_err().to_string().contains("different collectives"));
}

#[test]
fn groups_are_slices_of_the_grid() {
    let layout = Layout { pp: 2, ring: 2, ulysses: 1, tp: 2, replicas: 3, ep: 1 };
    let axes = [Axis::Pp, Axis::Dp, Axis::Ring, Axis::Ulysses, Axis::Tp, Axis::Replicas, Axis::Shard];
    let members = run_threads(24, |mesh| {
        let rank = mesh.world().rank();
        let mesh = mesh.with_layout(layout)?;
        let members = axes.map(|axis| mesh.group(axis).all_gather_values(&rank).unwrap());
        assert!(axes.iter().zip(&members).all(|(&axis, members)| members[mesh.group(axis).rank()] == rank));
        Ok(members)
    });
    let expected: [&[usize]; 7] = [&[7, 19], &[15, 19, 23], &[17, 19], &[19], &[18, 19], &[15, 19, 23], &[17, 19]];
    assert_eq!(members.unwrap()[19], expected);
}

#[test]
fn context_is_the_ring_of_ulysses_groups() {
    let layout = Layout { ring: 2, ulysses: 3, tp: 2, ..Layout::default() };
    let members = run_threads(24, |mesh| {
        let mesh = mesh.with_layout(layout)?.without_overlap();
        let [context, ring, ulysses] = [Axis::Context, Axis::Ring, Axis::Ulysses].map(|axis| mesh.group(axis));
        assert_eq!(
            (mesh.layout(), context.name(), context.rank()),
            (layout, "context", ring.rank() * 3 + ulysses.rank())
        );
        Ok(context.all_gather_values(&mesh.world().rank())?)
    });
    assert_eq!(members.unwrap()[19], [13, 15, 17, 19, 21, 23]);
}

#[test]
fn the_same_experts_are_held_by_tensor_parallel_ranks_in_each_expert_parallel_group() {
    let members = run_threads(24, |mesh| {
        let rank = mesh.world().rank();
        let mesh = mesh.with_layout(Layout { tp: 2, ep: 3, replicas: 2, ..Layout::default() })?;
        Ok([mesh.group(Axis::Ep).all_gather_values(&rank)?, mesh.expert_shard()?.all_gather_values(&rank)?])
    });
    assert_eq!(members.unwrap()[21], [vec![19, 21, 23], vec![14, 15, 20, 21]]);
}

#[test]
fn axes_count_their_traffic_apart_on_every_back_end() {
    let traffic = |mesh: Mesh, device: Device| {
        // Ring, context and shard have the same members.
        let mesh = mesh.with_layout(Layout { pp: 2, ring: 4, ..Layout::default() })?;
        let ring = mesh.group(Axis::Ring);
        let tensor = |len| Tensor::zeros(&device, DType::F32, 1, len).unwrap();
        mesh.shard().reduce_scatter(tensor(100))?.wait()?;
        mesh.without_overlap().shard().all_gather(tensor(100))?.wait()?;
        mesh.group(Axis::Context).all_reduce(tensor(10), Reduce::Sum)?.wait()?;
        mesh.group(Axis::Tp).all_reduce(tensor(10), Reduce::Sum)?.wait()?;
        let all = || (0..4).map(|peer| (peer, tensor(7))).collect();
        ring.exchange(all(), all())?.wait()?;
        let groups = [Axis::Shard, Axis::Context, Axis::Tp, Axis::Ring, Axis::Pp].map(|axis| mesh.group(axis));
        Ok(groups.map(|group| (group.traffic().calls, group.traffic().bytes)))
    };
    let expected = [(2, 600), (1, 60), (0, 0), (1, 84), (0, 0)];
    assert_eq!(run_threads(8, |mesh| traffic(mesh, Device::cpu())).unwrap(), [expected; 8]);
    assert_eq!(traffic(Mesh::meta(8, 5).unwrap(), Device::meta()), Ok(expected));
}

#[test]
fn a_gather_takes_bytes_of_any_length_to_rank_0() {
    let message = |rank: usize| (0..[5, 0, (1 << 23) + 3, 1][rank]).map(|i| (i % 251 + rank) as u8).collect::<Vec<_>>();
    let gathered = run_threads_strict(4, |mesh| Ok(mesh.world().gather_bytes(&message(mesh.world().rank()))?));
    assert!(gathered.unwrap() == [Some((0..4).map(message).collect()), None, None, None]);
}

#[test]
fn layouts_that_do_not_divide_are_refused() {
    let mesh = Mesh::meta(6, 0).unwrap();
    let plain = Layout::default();
    for layout in [Layout { tp: 4, ..plain }, Layout { pp: 0, ..plain }, Layout { tp: 2, replicas: 2, ..plain }] {
        assert!(matches!(mesh.with_layout(layout), Err(Error::Refused(_))), "{layout:?}");
    }
    assert_eq!(mesh.with_layout(Layout { replicas: 2, ..plain }).unwrap().shard().size(), 3);
}

/// The failure of three ranks, each of which does `first` and then waits for the others.
fn failure_after(first: impl Fn(usize) -> Result<(), Failure> + Sync) -> Failure {
    run_threads(3, |mesh| first(mesh.world().rank()).and_then(|()| Ok(mesh.world().barrier()?))).unwrap_err()
}

#[test]
fn a_failure_wakes_the_others_and_names_its_rank() {
    let error = failure_after(|rank| if rank == 2 { Err(Failure::new("no disk", true)) } else { Ok(()) });
    assert_eq!((error.to_string().as_str(), error.is_refusal()), ("rank 2: no disk", true));
    let panic = failure_after(|rank| if rank == 1 { panic!("index {rank}") } else { Ok(()) });
    assert_eq!((panic.to_string().as_str(), panic.is_refusal()), ("rank 1: panicked: index 1", false));
    assert_eq!(failure_after(|_| Err(Failure::new("bad key", true))).to_string(), "bad key");
}
