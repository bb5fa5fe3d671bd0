//! Groups across processes: what threads cannot show of MPI and NCCL, and `bench collectives`.

use std::thread;
use std::time::Duration;

use primus_rt_collectives::{Axis, Delay, Failure, Group, Layout, Mesh, Pending, Reduce};
use primus_rt_kernels::{DType, Device, Tensor, ops};
use serde_json::{Value, json};

use crate::copies::{Copies, ONE_GPU, job_of_copies, say};
use crate::support::{Launch, Scratch, finish};

const CONFIG: &str = r#"
[model]
hidden_size = 32
layers = 2
gdn = { key_dim = 16 }

[data]
train = "mock"
seq_len = 16

[train]
steps = 1
global_batch = 4
device = "cpu"
"#;

/// Checks that `rows` time each collective at each of `sizes`, in groups with these names and this many ranks.
fn assert_timed(rows: &Value, groups: &[(&[&str], usize)], sizes: &[usize]) {
    let mut rows = rows.as_array().unwrap().iter();
    for &(names, ranks) in groups {
        for (collective, passes) in [("all-reduce", 2), ("reduce-scatter", 1), ("all-gather", 1), ("all-to-all", 1)] {
            for &bytes in sizes {
                let row = rows.next().unwrap();
                let fields = ["case", "groups", "ranks", "collective", "bytes"].map(|field| &row[field]);
                assert_eq!(json!(fields), json!(["collectives", names, ranks, collective, bytes]));
                let sent = row["bus_bytes_per_s"].as_f64().unwrap() * row["ms"].as_f64().unwrap() / 1e3;
                assert_eq!(sent.round() as usize, passes * bytes * (ranks - 1) / ranks, "{row}");
            }
        }
    }
    assert_eq!(rows.next(), None);
}

#[test]
fn bench_times_each_group_of_a_layout() {
    let scratch = Scratch::with_config(CONFIG);
    let args = ["bench", "collectives", "--bytes", "1,4096", "--config", "run.toml", "--set", "parallel.pp=2"];
    let run = |more: &[&str]| finish(scratch.command(Launch::Ranks(4), &args).args(more).env("PRIMUS_RT_STRICT", "1"));
    let rows = run(&["--json"]).succeeds().json();
    let (world, pairs) = rows.as_array().unwrap().split_at(8);
    assert_timed(&json!(world), &[(&["world"], 4)], &[16, 4096]);
    assert_timed(&json!(pairs), &[(&["pp"], 2), (&["dp", "shard"], 2)], &[8, 4096]);
    let table = run(&[]).succeeds().stdout.clone();
    assert_eq!(table.lines().filter(|line| line.contains("GB/s") && line.contains("dp, shard")).count(), 8, "{table}");
    run(&["--set", "parallel.pp=3"]).refuses(&["pp", "3"]);
    assert!(!scratch.path("runs").exists());
}

#[test]
fn bench_refuses_collectives_without_peers_or_bytes() {
    Scratch::new().run(&["bench", "collectives"]).refuses(&["collectives", "--ranks"]);
    Scratch::new().run(&["bench", "collectives", "--ranks", "2", "--bytes", "0"]).refuses(&["--bytes"]);
}

fn filled(device: &Device, value: f32) -> Result<Tensor, Failure> {
    Ok(Tensor::from_f32(device, DType::F32, 1, 64, &[value; 64])?)
}

fn send(group: &Group, peer: usize, tensor: Tensor) -> Result<Pending<Vec<Tensor>>, Failure> {
    Ok(group.exchange(vec![(peer, tensor)], Vec::new())?)
}

fn receive(group: &Group, peer: usize, device: &Device) -> Result<Pending<Vec<Tensor>>, Failure> {
    Ok(group.exchange(Vec::new(), vec![(peer, filled(device, f32::NAN)?)])?)
}

mod mpi {
    use super::*;

    /// MPI buffers messages as short as these.
    #[test]
    #[ignore = "needs MPI"]
    fn groups_keep_their_messages_apart() {
        let job = job_of_copies("groups::mpi::groups_keep_their_messages_apart", Copies::Mpirun(2), |job, rank| {
            let device = Device::cpu();
            let mesh = job.join(&Device::cpu())?;
            let word = |value| Tensor::from_i32(&device, &[value]);
            for (group, value) in [(mesh.world(), 1), (mesh.shard(), 2)].into_iter().filter(|_| rank == 0) {
                send(group, 1, word(value)?)?.wait()?;
            }
            for (group, value) in [(mesh.shard(), 2), (mesh.world(), 1)].into_iter().filter(|_| rank == 1) {
                assert_eq!(group.exchange(Vec::new(), vec![(0, word(0)?)])?.wait()?[0].to_i32()?, [value]);
            }
            Ok(())
        });
        job.succeeds().says(&["rank 1 is done"]);
    }

    #[test]
    #[ignore = "needs MPI"]
    fn bench_times_collectives() {
        let args = ["bench", "collectives", "--bytes", "1200", "--json"];
        let job = finish(Scratch::new().command(Launch::Mpirun(3), &args).env("CUDA_VISIBLE_DEVICES", ""));
        assert_timed(&job.succeeds().json(), &[(&["world", "dp", "shard"], 3)], &[1200]);
    }
}

mod gpu {
    use super::*;

    /// Four ranks, with three communicators each.
    fn two_stages_of_two(mesh: &Mesh) -> Result<Mesh, Failure> {
        let mut layout = Layout::default();
        layout.pp = 2;
        layout.tp = 2;
        Ok(mesh.with_layout(layout)?)
    }

    /// Ops make each collective's input just before it, and use its result just after. Freed memory is overwritten.
    fn relay(mesh: &Mesh, device: &Device) -> Result<(), Failure> {
        let pp = mesh.group(Axis::Pp);
        let tp = mesh.group(Axis::Tp);
        let rank = mesh.world().rank();
        let doubled = |value| {
            let tensor = filled(device, value)?;
            ops::add(&filled(device, value)?, &tensor)?;
            Ok::<_, Failure>(tensor)
        };
        let total = filled(device, 0.0)?;
        for round in 0..8 {
            let own = (rank + round) as f32;
            let peer = 1 - pp.rank();
            let passed = pp.exchange(vec![(peer, doubled(own)?)], vec![(peer, filled(device, f32::NAN)?)])?;
            let summed = tp.all_reduce(doubled(own)?, Reduce::Sum)?;
            let twice = mesh.world().all_reduce(summed.wait()?, Reduce::Sum)?;
            drop([filled(device, f32::NAN)?, filled(device, f32::NAN)?]);
            ops::add(&twice.wait()?, &total)?;
            ops::add(&passed.wait()?[0], &total)?;
        }
        let expected: usize = (0..8).map(|round| 4 * (6 + 4 * round) + 2 * ((rank ^ 2) + round)).sum();
        assert_eq!(total.to_f32()?, [expected as f32; 64]);
        Ok(())
    }

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn results_do_not_depend_on_which_stream_is_late() {
        const NAME: &str = "groups::gpu::results_do_not_depend_on_which_stream_is_late";
        let job = job_of_copies(NAME, Copies::ChildrenOnOneGpu(4), |job, _| {
            let device = Device::gpu(0)?;
            let world = job.join(&device)?;
            relay(&two_stages_of_two(&world)?, &device)?;
            for delay in [Delay::Communication, Delay::Compute] {
                say(format!("delaying {delay:?}"));
                let mesh = two_stages_of_two(&world.with_delay(delay))?;
                relay(&mesh, &device)?;
                relay(&mesh.without_overlap(), &device)?;
            }
            Ok(())
        });
        job.succeeds().says(&["rank 0 is done", "rank 3 is done"]);
    }

    #[test]
    #[ignore = "needs a GPU and NCCL 2.26"]
    fn a_receive_that_waits_holds_up_neither_ops_nor_other_groups() {
        const NAME: &str = "groups::gpu::a_receive_that_waits_holds_up_neither_ops_nor_other_groups";
        let job = job_of_copies(NAME, Copies::ChildrenOnOneGpu(4), |job, _| {
            let device = Device::gpu(0)?;
            let mesh = two_stages_of_two(&job.join(&device)?)?;
            // First calls load kernels and connect ranks, which waits for everything.
            relay(&mesh, &device)?;
            let pp = mesh.group(Axis::Pp);
            let monitor = mesh.world().monitor();
            if pp.rank() == 0 {
                thread::sleep(Duration::from_secs(3));
                send(pp, 1, filled(&device, 7.0)?)?.wait()?;
            } else {
                let late = receive(pp, 0, &device)?;
                let sum = mesh.group(Axis::Tp).all_reduce(filled(&device, 1.0)?, Reduce::Sum)?.wait()?;
                assert_eq!(sum.to_f32()?, [2.0; 64]);
                let waiting = monitor.progress().waiting.map(|call| call.to_string());
                assert_eq!(waiting.as_deref(), Some("exchange on pp"), "the sum waited for the receive");
                assert_eq!(late.wait()?[0].to_f32()?, [7.0; 64]);
            }
            device.synchronize()?;
            assert_eq!(monitor.progress().finished, monitor.progress().started);
            Ok(())
        });
        job.succeeds().says(&["rank 0 is done", "rank 3 is done"]);
    }

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn an_abort_frees_every_communicator() {
        const NAME: &str = "groups::gpu::an_abort_frees_every_communicator";
        let job = job_of_copies(NAME, Copies::ChildrenOnOneGpu(4), |job, rank| {
            let device = Device::gpu(0)?;
            let mesh = two_stages_of_two(&job.join(&device)?)?;
            let sums = || -> Result<(), Failure> {
                for group in [mesh.group(Axis::Tp), mesh.group(Axis::Pp), mesh.world()] {
                    group.all_reduce(filled(&device, 1.0)?, Reduce::Sum)?.wait()?;
                }
                Ok(device.synchronize()?)
            };
            sums()?;
            if rank > 0 {
                thread::sleep(Duration::from_secs(1));
                return if rank == 1 { Err(Failure::new("no disk", false)) } else { Ok(()) };
            }
            // No peer joins these, and that of the oldest communicator is queued behind the others.
            sums()?;
            say(format!("rank 0 got {:?}", mesh.world().barrier()));
            Ok(())
        });
        job.exits(1).reports_once("rank 1: no disk").says(&["rank 0 got Err(Aborted)"]);
    }

    /// As before NCCL 2.26.
    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn bench_times_collectives_on_one_stream() {
        let scratch = Scratch::with_config(&CONFIG.replace("\"cpu\"", "\"cuda\"\n[parallel]\npp = 2"));
        let mut command = scratch.command(Launch::Ranks(4), &["bench", "collectives", "--config", "run.toml"]);
        command.args(["--bytes", "4096", "--json"]).envs(ONE_GPU).env("NCCL_HOSTID", "test");
        let rows = finish(command.env("NCCL_LAUNCH_ORDER_IMPLICIT", "0")).succeeds().json();
        assert_timed(&rows, &[(&["world"], 4), (&["pp"], 2), (&["dp", "shard"], 2)], &[4096]);
    }
}
