//! Under a real Slurm, which `tools/with-slurm` starts for each test.

use std::env;
use std::process::Command;

use crate::running::{Running, signal};
use crate::runs::results;
use crate::support::{Launch, RUN, Scratch, binary, repository};

fn slurm(command: &[&str]) -> Command {
    let mut slurm = Command::new(repository("tools/with-slurm"));
    slurm.args(command).env("SLURM_MPI_TYPE", "pmix").env("OMPI_MCA_mpi_yield_when_idle", "1");
    slurm
}

const SRUN: [&str; 3] = ["srun", "--ntasks=3", "--kill-on-bad-exit"];

#[test]
#[ignore = "needs Slurm, MPI and root"]
fn a_killed_rank_ends_the_step() {
    let _ = Running::training(&Scratch::with_tiny_run(), &mut slurm(&SRUN), &[]).ends_when_killed(1);
}

#[test]
#[ignore = "needs Slurm, MPI and root"]
fn a_stopped_rank_ends_the_step() {
    Running::training(&Scratch::with_tiny_run(), &mut slurm(&SRUN), &[]).ends_when_stopped(1);
}

#[test]
#[ignore = "needs Slurm, MPI and root"]
fn even_rank_0_and_without_kill_on_bad_exit() {
    Running::training(&Scratch::with_tiny_run(), &mut slurm(&SRUN[..2]), &[]).ends_when_stopped(0);
}

#[test]
#[ignore = "needs Slurm, MPI and root"]
fn sigterm_to_one_task_saves() {
    let scratch = Scratch::with_tiny_run();
    let mut job = Running::training(&scratch, &mut slurm(&SRUN), &[]);
    signal(job.ranks()[1], "TERM");
    job.saves_and_stops();
}

/// Sends the job the signal that Slurm sends before the time limit, and waits until it has left the queue. The run gets
/// its length only while it is requeued, so that it cannot finish ahead of the signal.
const SUBMIT: &str = r#"
job=$(sbatch --parsable --nodes=1 --ntasks-per-node=2 --gres=none --output=log "$0" run.toml runs/run)
logged() { until grep -q "$1" log; do [ -n "$(squeue --noheader)" ] || exit 1; sleep 0.05; done; }
logged 'step 3/'
scancel --signal=USR1 "$job"
logged 'stopped after'
sed -i "s/100000000/$(($(wc -l <runs/run/metrics.jsonl) + 20))/" run.toml
while [ -n "$(squeue --noheader)" ]; do sleep 0.2; done
scontrol show job "$job" >job
"#;

#[test]
#[ignore = "needs Slurm, MPI and root"]
fn the_example_script_is_signalled_requeued_and_finishes_as_if_unbroken() {
    let scratch = Scratch::with_tiny_run();
    let config = scratch.read("run.toml").replace("steps = 6", "steps = 100000000");
    scratch.write("run.toml", config.replace("lr = 0.01", "lr = 0.01, decay_steps = 1000"));
    let folders = [binary().parent().unwrap().into()].into_iter();
    let path = env::join_paths(folders.chain(env::split_paths(&env::var_os("PATH").unwrap()))).unwrap();
    let mut submit = slurm(&["sh", "-ec", SUBMIT]);
    let job = Running::start(&scratch, submit.arg(repository("examples/train.sbatch")).env("PATH", path)).ends();
    job.succeeds().says(&["SIGUSR1", "stopped after step", "resuming from", "finished at step"]);
    let record = scratch.read("job");
    assert!(record.contains("JobState=COMPLETED") && record.contains("Restarts=1"), "{record}");

    scratch.train(Launch::Ranks(2), &["output.dir=unbroken"]).succeeds();
    assert_eq!(results(&scratch, RUN), results(&scratch, "unbroken"));
}
