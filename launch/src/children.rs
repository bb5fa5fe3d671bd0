//! `--ranks` on GPUs: this process starts itself once per rank, and waits.

use std::os::unix::process::CommandExt;
use std::process::{self, Child, Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};
use std::{env, io, mem, thread};

use primus_rt_collectives::{Failure, Placement};

use crate::failure::{Exit, Result, refusal};

const HOST_ID: &str = "NCCL_HOSTID";
/// How long ranks have to end by themselves once one has failed. A rank that died before it joined the job tells no
/// other.
const GRACE: Duration = Duration::from_secs(6);

/// Runs this command again in `ranks` child processes, which report their own failures and are signalled when `stop` is
/// set.
pub(crate) fn run(ranks: usize, gpus: usize, stop: &AtomicBool) -> Result<Exit> {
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
    supervise(children.map_err(|error| Failure::new(format!("cannot start {ranks} ranks: {error}"), false))?, stop)
}

fn too_many(ranks: usize, gpus: usize) -> Failure {
    refusal(format!(
        "--ranks {ranks}: each rank needs a GPU, and this host shows {gpus}; use `--ranks {gpus}` or set \
         train.device = \"cpu\". To share GPUs in a test, set {HOST_ID}"
    ))
}

/// Has the kernel kill the calling child when its parent ends, however that ends.
fn die_with_parent() -> io::Result<()> {
    // SAFETY: this option takes one integer.
    let status = unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Waits for the children, passes a stop request on, and kills the rest once one has failed.
fn supervise(mut children: Vec<Child>, stop: &AtomicBool) -> Result<Exit> {
    let mut failed: Option<(usize, ExitStatus, Instant)> = None;
    let mut has_passed_on = false;
    let statuses = loop {
        let statuses = children.iter_mut().map(Child::try_wait).collect::<io::Result<Vec<_>>>()?;
        let failure = |(rank, status): (usize, &Option<ExitStatus>)| {
            status.filter(|status| !status.success()).map(|status| (rank, status, Instant::now()))
        };
        failed = failed.or_else(|| statuses.iter().enumerate().find_map(failure));
        if statuses.iter().all(Option::is_some) || failed.is_some_and(|(_, _, time)| time.elapsed() > GRACE) {
            break statuses;
        }
        // One rank's request stops them all. This signal cannot be taken for a second Ctrl-C.
        if stop.load(Ordering::Relaxed) && statuses[0].is_none() && !mem::replace(&mut has_passed_on, true) {
            // SAFETY: it takes two integers. The id is still that child's, which has not been waited for.
            unsafe { libc::kill(children[0].id() as libc::pid_t, libc::SIGUSR1) };
        }
        thread::sleep(Duration::from_millis(20));
    };
    for child in &mut children {
        child.kill().and_then(|()| child.wait())?;
    }
    let Some((rank, status, _)) = failed else { return Ok(Exit::Done) };
    // Ranks that exit by themselves do so when the job's failure has been printed.
    let has_exited = |exit: &Exit| statuses.iter().flatten().any(|status| status.code() == Some(*exit as i32));
    let reported = [Exit::Refused, Exit::Failed].into_iter().find(has_exited);
    reported.ok_or_else(|| Failure::new(format!("rank {rank} ended with {status}"), false))
}
