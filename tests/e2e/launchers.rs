//! Jobs on two hosts, and launchers that can start only GPU ranks of this build.

use std::env;
use std::process::Command;

use primus_rt_collectives::{Failure, Job};

use crate::copies::{Copies, job_of_copies};
use crate::running::Running;
use crate::support::{Launch, RUN, Scratch, assert_close, binary, finish, mpirun, repository};

/// `mpirun` with two ranks on each host of `tools/with-hosts`.
fn on_two_hosts() -> Command {
    let mut command = Command::new(repository("tools/with-hosts"));
    let mpirun = mpirun(4);
    command.arg(mpirun.get_program()).args(mpirun.get_args()).args(["--host", "192.0.2.1:2,192.0.2.2:2"]);
    command.env("OMPI_MCA_mpi_yield_when_idle", "1");
    command
}

#[test]
#[ignore = "needs MPI and root"]
fn mpi_ranks_on_two_hosts_give_the_bits_of_threads() {
    let scratch = Scratch::with_tiny_run();
    // The stages are on different hosts, and each cuts its sequences and its state.
    scratch.write("run.toml", scratch.read("run.toml") + "\n[parallel]\npp = 2\nring = 2\nzero = 3\n");
    scratch.train(Launch::Ranks(4), &["output.dir=threads"]).succeeds();
    let train = |interface: &str, last: &str| {
        let mut command = on_two_hosts();
        command.args(["-x", &format!("PRIMUS_RT_INTERFACE={interface}")]).arg(binary());
        finish(command.args(["--config", "run.toml", "--stop-after", last]).current_dir(scratch.path("")))
    };
    train("", "3").succeeds();
    train("wire", "6").succeeds().says(&["resuming"]);
    assert_close("loss", &scratch.series(RUN, "loss"), &scratch.series("threads", "loss"), 0.0);
    train("ib0", "6").refuses(&["PRIMUS_RT_INTERFACE = \"ib0\"", "wire"]);
}

#[test]
#[ignore = "needs MPI and root"]
fn mpi_ranks_on_another_host_report_a_stopped_rank_0() {
    let scratch = Scratch::with_tiny_run();
    Running::training(&scratch, &mut on_two_hosts(), &["train.global_batch=4"]).ends_when_stopped(0);
    let log = scratch.read("log");
    assert!(log.contains("on host1 is stopped") && log.contains("rank 2 waits in"), "{log}");
}

/// Heard only if the ranks know their numbers and have found each other.
fn fail_on_rank_2(_: Job, rank: usize) -> Result<(), Failure> {
    if rank == 2 { Err(Failure::new("no disk", false)) } else { Ok(()) }
}

#[test]
#[ignore = "needs MPICH"]
fn mpich_places_ranks() {
    let mpiexec = || {
        let mut command = Command::new("mpiexec.hydra");
        command.args(["-hosts", "127.0.0.1", "-n", "3"]);
        command
    };
    let job = job_of_copies("launchers::mpich_places_ranks", Copies::Under(mpiexec), fail_on_rank_2);
    job.exits(1).reports_once("rank 2: no disk");
}

#[test]
#[ignore = "needs Python with torch, in PRIMUS_RT_PYTHON"]
fn python_torchrun_places_ranks() {
    let torchrun = || {
        let mut command = Command::new(env::var_os("PRIMUS_RT_PYTHON").unwrap_or("python3".into()));
        command.args(["-m", "torch.distributed.run", "--no-python", "--nproc-per-node=3"]);
        command.args(["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]);
        command
    };
    let job = job_of_copies("launchers::python_torchrun_places_ranks", Copies::Under(torchrun), fail_on_rank_2);
    job.exits(1).reports_once("rank 2: no disk");
}
