//! Jobs whose ranks are copies of this test binary, for what no config can make a rank do.

use std::env;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use primus_rt_collectives::{Failure, Job, Placement, run_process};

use crate::running::TIMEOUT;
use crate::support::{Finished, Scratch, finish, mpirun};

/// Starts each command, with the variables of its rank, and joins what they leave. They must all exit alike.
pub fn as_children(scratch: &Scratch, commands: Vec<Command>) -> Finished {
    let job = scratch.path("").display().to_string();
    let size = commands.len();
    let spawn = |(rank, mut command): (usize, Command)| {
        command.envs(Placement::child_variables(&job, rank, size));
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let children: Vec<_> = commands.into_iter().enumerate().map(spawn).collect();
    let outputs: Vec<_> = children.into_iter().map(|child| child.wait_with_output().unwrap()).collect();
    let stderr: String = outputs.iter().map(|output| String::from_utf8_lossy(&output.stderr)).collect();
    let codes: Vec<i32> = outputs.iter().filter_map(|output| output.status.code()).collect();
    assert!(codes.iter().all(|&code| code == codes[0]), "{codes:?}\n{stderr}");
    Finished { code: codes.first().copied(), stdout: String::new(), stderr }
}

/// Prints a line in one write, as the binary does. `eprintln!` writes piece by piece, and a launcher mixes the ranks'
/// pieces.
pub fn say(line: String) {
    io::stderr().write_all((line + "\n").as_bytes()).unwrap();
}

/// How a test starts copies of itself.
#[derive(Clone, Copy)]
pub enum Copies {
    Children(usize),
    ChildrenOnOneGpu(usize),
    Mpirun(usize),
    /// Under the launcher that this returns, with its options.
    Under(fn() -> Command),
}

type Body = fn(Job, usize) -> Result<(), Failure>;

/// Runs the test `name` again as a job whose ranks each do `body`. In those copies this function does not return.
pub fn job_of_copies(name: &str, copies: Copies, body: Body) -> Finished {
    job_with_timeout(name, copies, TIMEOUT, body)
}

/// As [`job_of_copies`], where a rank waits for `timeout` for the others.
pub fn job_with_timeout(name: &str, copies: Copies, timeout: Duration, body: Body) -> Finished {
    const MARKER: &str = "E2E_COPY";
    if env::var_os(MARKER).is_some() {
        let placement = Placement::from_env().unwrap().unwrap();
        let rank = placement.rank;
        tracing_subscriber::fmt().with_writer(io::stderr).init();
        let report = |failure: &Failure| say(format!("error: {failure}"));
        let verdict = run_process(&placement, Path::new("."), timeout, report, move |job| body(job, rank));
        verdict.iter().for_each(|()| say(format!("rank {rank} is done")));
        // SAFETY: it only ends the process, as the binary does, without the exit handlers of CUDA, NCCL and MPI.
        unsafe { libc::_exit(verdict.is_err().into()) }
    }
    let scratch = Scratch::new();
    let test = env::current_exe().unwrap();
    let args = ["--exact", name, "--include-ignored", "--nocapture"];
    let copy = |rank: usize| {
        let mut command = Command::new(&test);
        command.args(args).env(MARKER, "1").current_dir(scratch.path(""));
        if let Copies::ChildrenOnOneGpu(_) = copies {
            command.envs(ONE_GPU).env("NCCL_HOSTID", format!("rank{rank}"));
            // As the binary sets it for itself.
            command.env("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
        }
        command
    };
    match copies {
        Copies::Children(size) | Copies::ChildrenOnOneGpu(size) => as_children(&scratch, (0..size).map(copy).collect()),
        Copies::Mpirun(size) => finish(mpirun(size).arg(&test).args(args).env(MARKER, "1")),
        Copies::Under(launcher) => finish(launcher().arg(&test).args(args).env(MARKER, "1")),
    }
}

pub const ONE_GPU: [(&str, &str); 2] = [("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")];
