//! Signals that ask a run to save and stop.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;
use std::time::Duration;

use crate::running::{ENDLESS, Running, signal};
use crate::runs::{checkpoints, results, shards, status};
use crate::support::{Launch, RUN, Scratch, finish, mpirun};

const ARGS: [&str; 4] = ["--config", "run.toml", "--set", ENDLESS];

/// Sets what SIGHUP does when `command` starts, whatever the tests have inherited. `nohup` has it ignored.
fn on_hangup(command: &mut Command, action: libc::sighandler_t) -> &mut Command {
    // SAFETY: between fork and exec it makes one system call, which installs no handler.
    unsafe {
        command.pre_exec(move || {
            libc::signal(libc::SIGHUP, action);
            Ok(())
        })
    }
}

#[test]
fn each_signal_saves_and_the_run_goes_on_unchanged() {
    let scratch = Scratch::with_tiny_run();
    let mut step = 0;
    for name in ["USR1", "USR2", "TERM", "INT", "HUP", "XCPU"] {
        let mut job = Running::start(&scratch, on_hangup(&mut scratch.command(Launch::Ranks(2), &ARGS), libc::SIG_DFL));
        job.wait_for(&format!("step {}/", step + 2));
        signal(job.id(), name);
        step = job.saves_and_stops();
    }
    scratch.train(Launch::Ranks(2), &[ENDLESS, "output.dir=unbroken", &format!("--stop-after={step}")]).succeeds();
    assert_eq!(results(&scratch, RUN), results(&scratch, "unbroken"));
    assert!(shards(&scratch, RUN, step as u64) == shards(&scratch, "unbroken", step as u64));
}

#[test]
fn a_run_under_nohup_outlives_a_hangup() {
    let scratch = Scratch::with_tiny_run();
    let mut job = Running::start(&scratch, on_hangup(&mut scratch.command(Launch::Alone, &ARGS), libc::SIG_IGN));
    job.wait_for("step 2/");
    signal(job.id(), "HUP");
    job.wait_for(&format!("step {}/", scratch.read("log").lines().count() + 5));
    signal(job.id(), "TERM");
    job.saves_and_stops();
    assert!(!scratch.read("log").contains("SIGHUP"));
}

#[test]
fn a_run_saves_when_its_terminal_closes() {
    let scratch = Scratch::with_tiny_run();
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_NOCTTY);
    let master = options.open("/dev/ptmx").unwrap();
    // SAFETY: both calls take an open terminal, and the second returns a new descriptor that nothing else owns.
    let terminal = unsafe {
        libc::unlockpt(master.as_raw_fd());
        let peer = libc::ioctl(master.as_raw_fd(), libc::TIOCGPTPEER, libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC);
        assert!(peer >= 0);
        File::from_raw_fd(peer)
    };
    let mut command = scratch.command(Launch::Ranks(2), &ARGS);
    on_hangup(&mut command, libc::SIG_DFL).env("TERM", "xterm").stderr(terminal);
    // SAFETY: between fork and exec it makes two system calls, which make standard error the controlling terminal.
    unsafe {
        command.pre_exec(|| {
            libc::setsid();
            libc::ioctl(libc::STDERR_FILENO, libc::TIOCSCTTY, 0);
            Ok(())
        })
    };
    let mut child = command.spawn().unwrap();
    drop(command);
    // This also closes the terminal, while the progress bar is showing.
    let has_started = BufReader::new(master).lines().any(|line| line.unwrap().contains("step 1/"));
    assert_eq!((has_started, child.wait().unwrap().code()), (true, Some(0)));
    assert_eq!(status(&scratch)["state"], "stopped");
    assert_eq!(checkpoints(&scratch), [format!("step-{:06}", scratch.metrics(RUN).len())]);
}

/// A run that is held up at its very start, since its config is a pipe; and the pipe's other end.
fn held_up(scratch: &Scratch) -> (Running<'_>, File) {
    finish(Command::new("mkfifo").arg(scratch.path("pipe.toml"))).succeeds();
    let args = ["--config", "pipe.toml", "--set", ENDLESS, "--set", &format!("output.dir={RUN}")];
    let job = Running::start(scratch, &mut scratch.command(Launch::Alone, &args));
    (job, File::options().write(true).open(scratch.path("pipe.toml")).unwrap())
}

#[test]
fn a_signal_during_start_up_is_kept() {
    let scratch = Scratch::with_tiny_run();
    let (mut job, mut pipe) = held_up(&scratch);
    signal(job.id(), "TERM");
    job.wait_for("SIGTERM: the run will save and stop");
    pipe.write_all(&fs::read(scratch.path("run.toml")).unwrap()).unwrap();
    drop(pipe);
    assert!(job.saves_and_stops() <= 1);
}

#[test]
fn a_second_ctrl_c_does_not_wait() {
    let scratch = Scratch::with_tiny_run();
    let (mut job, _pipe) = held_up(&scratch);
    signal(job.id(), "INT");
    job.wait_for("Ctrl-C again");
    thread::sleep(Duration::from_millis(200));
    signal(job.id(), "INT");
    assert_eq!(job.ends().code, None);
}

#[test]
#[ignore = "needs MPI"]
fn mpi_ranks_all_stop_when_one_or_mpirun_is_signalled() {
    for (rank, name) in [(Some(2), "TERM"), (Some(1), "INT"), (None, "USR1")] {
        let scratch = Scratch::with_tiny_run();
        let mut job = Running::training(&scratch, &mut mpirun(3), &[]);
        signal(rank.map_or(job.id(), |rank| job.ranks()[rank]), name);
        job.saves_and_stops();
    }
}

#[test]
#[ignore = "needs a GPU and NCCL"]
fn gpu_children_stop_when_their_parent_is_signalled() {
    for name in ["TERM", "HUP"] {
        let scratch = Scratch::with_tiny_run();
        let mut command = scratch.command(Launch::Ranks(2), &ARGS);
        command.args(["--set", "train.device=cuda"]).envs(crate::copies::ONE_GPU).env("NCCL_HOSTID", "test");
        let mut job = Running::start(&scratch, on_hangup(&mut command, libc::SIG_DFL));
        job.wait_for("step 2/");
        signal(job.id(), name);
        job.saves_and_stops();
    }
}
