//! `--ranks` on GPUs: this process starts itself once per rank, and waits.

use std::os::unix::process::CommandExt;
use std::process::{self, Child, Command, ExitStatus};
use std::time::{Duration, Instant, SystemTime};
use std::{env, io, thread};

use primus_rt_collectives::{Failure, Placement};

use crate::Exit;
use crate::failure::{Result, refusal};

const HOST_ID: &str = "NCCL_HOSTID";
/// How long ranks have to end by themselves once one has failed. One that died before it joined tells no one.
const GRACE: Duration = Duration::from_secs(15);

/// Runs this command again on `ranks` processes. They report their own failures.
pub(crate) fn run(ranks: usize, gpus: usize) -> Result<Exit> {
    // NCCL lets ranks share a GPU only if it takes them for different hosts.
    let host_id = if ranks > gpus { Some(env::var(HOST_ID).map_err(|_| too_many(ranks, gpus))?) } else { None };
    let job = format!("{} {:?}", process::id(), SystemTime::now());
    let spawn = |rank| {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).envs(Placement::child_variables(&job, rank, ranks));
        command.envs(host_id.iter().map(|id| (HOST_ID, format!("{id}-{rank}"))));
        // SAFETY: between fork and exec it makes one system call.
        unsafe { command.pre_exec(die_with_parent) }.spawn()
    };
    let children = (0..ranks).map(spawn).collect::<io::Result<Vec<Child>>>();
    supervise(children.map_err(|error| Failure::new(format!("cannot start {ranks} ranks: {error}"), false))?)
}

fn too_many(ranks: usize, gpus: usize) -> Failure {
    refusal(format!(
        "--ranks {ranks}: each rank needs a GPU, and this host shows {gpus}; use `--ranks {gpus}` or set \
         train.device = \"cpu\". To share GPUs in a test, set {HOST_ID}"
    ))
}

/// So that no rank outlives this process, however it ends.
fn die_with_parent() -> io::Result<()> {
    // SAFETY: this option takes one integer.
    let status = unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn supervise(mut children: Vec<Child>) -> Result<Exit> {
    let mut failed: Option<(usize, ExitStatus, Instant)> = None;
    loop {
        let statuses = children.iter_mut().map(Child::try_wait).collect::<io::Result<Vec<_>>>()?;
        let failure = |(rank, status): (usize, &Option<ExitStatus>)| {
            status.filter(|status| !status.success()).map(|status| (rank, status, Instant::now()))
        };
        failed = failed.or_else(|| statuses.iter().enumerate().find_map(failure));
        match (failed, statuses.iter().all(Option::is_some)) {
            (None, true) => return Ok(Exit::Done),
            (Some((_, status, _)), true) if status.code() == Some(Exit::Refused as i32) => return Ok(Exit::Refused),
            (Some((_, status, _)), true) if status.code().is_some() => return Ok(Exit::Failed),
            (Some((rank, status, time)), all_ended) if all_ended || time.elapsed() > GRACE => {
                return Err(Failure::new(format!("rank {rank} ended with {status}"), false));
            }
            _ => thread::sleep(Duration::from_millis(20)),
        }
    }
}
