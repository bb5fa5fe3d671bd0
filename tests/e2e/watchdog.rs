//! Ranks that die, stop, hang or are slow.

use std::time::{Duration, Instant};
use std::{process, thread};

use primus_rt_collectives::{Failure, Job, Mesh};
use primus_rt_kernels::Device;

use crate::copies::{Copies, job_of_copies};
use crate::running::{Running, TIMEOUT, signal};
use crate::support::{Scratch, mpirun};

/// No launcher watches these ranks, so they end only if the others kill the one that has stopped.
fn one_of_three_stops(test: &str, stopped: usize, body: fn(Job, usize) -> Result<(), Failure>) {
    let start = Instant::now();
    let job = job_of_copies(test, Copies::Children(3), body);
    job.exits(1).reports_once(&format!("rank {stopped}: no heartbeat in parallel.timeout_s = 5: process "));
    assert!(start.elapsed() < CONNECT + TIMEOUT + Duration::from_secs(10));
}

/// Time for every rank to connect. One that stops sooner is named as absent.
const CONNECT: Duration = Duration::from_secs(3);

fn stop_if(stops: bool) -> Result<(), Failure> {
    if stops {
        thread::sleep(CONNECT);
        signal(process::id(), "STOP");
        // The signal reaches this thread a moment later.
        thread::sleep(Duration::from_secs(60));
    }
    Ok(())
}

#[test]
fn a_stopped_rank_is_named_and_killed() {
    one_of_three_stops("watchdog::a_stopped_rank_is_named_and_killed", 2, |_, rank| stop_if(rank == 2));
}

#[test]
fn so_is_rank_0() {
    one_of_three_stops("watchdog::so_is_rank_0", 0, |_, rank| stop_if(rank == 0));
}

/// Rank 1 does `delay` before a barrier, in the watched part of the job.
fn keep_rank_0_waiting(job: Job, device: &Device, delay: fn(&Mesh)) -> Result<(), Failure> {
    let mesh = job.join(device)?;
    mesh.world().barrier()?;
    let _watch = mesh.control().watch(0);
    if mesh.world().rank() == 1 {
        delay(&mesh);
    }
    Ok(mesh.world().barrier()?)
}

fn hang(_: &Mesh) {
    thread::sleep(Duration::from_secs(60));
}

const HUNG: &str = "rank 1: it has kept the others waiting";

mod mpi {
    use super::*;

    #[test]
    #[ignore = "needs MPI"]
    fn a_killed_rank_ends_the_job() {
        for rank in [2, 0] {
            Running::training(&Scratch::with_tiny_run(), &mut mpirun(3), &[]).ends_when_killed(rank).names_a_wait();
        }
    }

    #[test]
    #[ignore = "needs MPI"]
    fn a_stopped_rank_ends_the_job() {
        for rank in [2, 0] {
            Running::training(&Scratch::with_tiny_run(), &mut mpirun(3), &[]).ends_when_stopped(rank);
        }
    }

    #[test]
    #[ignore = "needs MPI"]
    fn a_job_that_is_suspended_as_a_whole_goes_on() {
        let scratch = Scratch::with_tiny_run();
        let mut job = Running::training(&scratch, &mut mpirun(2), &[]);
        for (name, pause) in [("STOP", TIMEOUT + Duration::from_secs(1)), ("CONT", Duration::from_secs(1))] {
            job.ranks().into_iter().for_each(|id| signal(id, name));
            thread::sleep(pause);
        }
        signal(job.id(), "USR1");
        job.saves_and_stops();
    }

    #[test]
    #[ignore = "needs MPI"]
    fn a_rank_that_hangs_is_named() {
        let job = job_of_copies("watchdog::mpi::a_rank_that_hangs_is_named", Copies::Mpirun(2), |job, _| {
            keep_rank_0_waiting(job, &Device::cpu(), hang)
        });
        job.exits(1).reports_once(HUNG).says(&["rank 0 waits in the", "on world"]);
    }

    #[test]
    #[ignore = "needs MPI"]
    fn a_long_save_is_waited_for() {
        let job = job_of_copies("watchdog::mpi::a_long_save_is_waited_for", Copies::Mpirun(2), |job, _| {
            keep_rank_0_waiting(job, &Device::cpu(), |mesh| {
                let _busy = mesh.control().busy("saving");
                thread::sleep(TIMEOUT + Duration::from_secs(3));
            })
        });
        job.succeeds().says(&["rank 0 is done", "rank 1 is done"]);
    }

    #[test]
    #[ignore = "needs MPI"]
    fn a_slow_rank_is_reported() {
        let job = job_of_copies("watchdog::mpi::a_slow_rank_is_reported", Copies::Mpirun(3), |job, rank| {
            let mesh = job.join(&Device::cpu())?;
            let _watch = mesh.control().watch(0);
            for _ in 0..100 {
                thread::sleep(Duration::from_millis(if rank == 1 { 280 } else { 100 }));
                mesh.world().barrier()?;
            }
            Ok(())
        });
        job.succeeds().says(&["rank 1 is always slow"]);
    }
}

mod gpu {
    use super::*;

    const ON_GPU: [&str; 1] = ["train.device=cuda"];

    #[test]
    #[ignore = "needs a GPU, NCCL and mpirun"]
    fn a_killed_rank_ends_the_job() {
        Running::training(&Scratch::with_tiny_run(), &mut mpirun(2), &ON_GPU).ends_when_killed(1).names_a_wait();
    }

    #[test]
    #[ignore = "needs a GPU, NCCL and mpirun"]
    fn a_stopped_rank_ends_the_job() {
        Running::training(&Scratch::with_tiny_run(), &mut mpirun(2), &ON_GPU).ends_when_stopped(1);
    }

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn a_rank_that_hangs_is_named() {
        let job = job_of_copies("watchdog::gpu::a_rank_that_hangs_is_named", Copies::ChildrenOnOneGpu(2), |job, _| {
            keep_rank_0_waiting(job, &Device::gpu(0)?, hang)
        });
        job.exits(1).reports_once(HUNG).says(&["rank 0 waits in the", "on world"]);
    }
}
