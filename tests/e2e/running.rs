//! Jobs that a test does something to while they run.

use std::fs::{self, File};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use crate::support::{Finished, RUN, Scratch, binary};

/// Steps enough for no run to finish by itself.
pub const ENDLESS: &str = "train.steps=100000000";
/// `parallel.timeout_s` of jobs that lose a rank.
pub const TIMEOUT: Duration = Duration::from_secs(5);
/// How long anything may take before a test gives up on it.
const PATIENCE: Duration = Duration::from_secs(120);

/// Leaves a rank's process id in a file. NCCL's variables let the ranks share a GPU.
const RANK: &str = r#"rank=${OMPI_COMM_WORLD_RANK:-$SLURM_PROCID}; echo $$ >"pid-$rank"
NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_HOSTID="rank$rank" exec "$0" "$@""#;

/// A job in the background. Dropping it ends what is left of it.
pub struct Running<'a> {
    scratch: &'a Scratch,
    child: Child,
}

impl<'a> Running<'a> {
    pub fn start(scratch: &'a Scratch, command: &mut Command) -> Self {
        let log = File::create(scratch.path("log")).unwrap();
        command.current_dir(scratch.path("")).stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        Self { scratch, child: command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")) }
    }

    /// An endless run of `run.toml` under `launcher`, once it has taken a few steps.
    pub fn training(scratch: &'a Scratch, launcher: &mut Command, settings: &[&str]) -> Self {
        launcher.args(["sh", "-c", RANK]).arg(binary()).args(["--config", "run.toml"]);
        for setting in [ENDLESS, &format!("parallel.timeout_s={}", TIMEOUT.as_secs())].iter().chain(settings) {
            launcher.args(["--set", setting]);
        }
        let mut job = Self::start(scratch, launcher);
        job.wait_for("step 3/");
        job
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The process of each rank of a [`training`](Self::training) job.
    pub fn ranks(&self) -> Vec<u32> {
        let id = |rank| fs::read_to_string(self.scratch.path(&format!("pid-{rank}"))).ok()?.trim().parse().ok();
        (0..).map_while(id).collect()
    }

    /// Waits until the log has `text`.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        let mut has_text = || {
            let has_ended = self.child.try_wait().unwrap().is_some();
            self.scratch.read("log").contains(text).then_some(true).or(has_ended.then_some(false))
        };
        assert!(within(PATIENCE, &mut has_text) == Some(true), "no {text:?} in:\n{}", self.scratch.read("log"));
    }

    /// Waits for the end, which must leave no rank's process.
    #[track_caller]
    pub fn ends_within(&mut self, limit: Duration) -> Finished {
        let ranks = self.ranks();
        let status = within(limit, || self.child.try_wait().unwrap().filter(|_| !ranks.iter().any(is_alive)));
        let stderr = self.scratch.read("log");
        let left = ranks.into_iter().filter(is_alive).collect::<Vec<_>>();
        let Some(status) = status else { panic!("after {limit:?} it still runs, with ranks {left:?}:\n{stderr}") };
        Finished { code: status.code(), stdout: String::new(), stderr }
    }

    #[track_caller]
    pub fn ends(&mut self) -> Finished {
        self.ends_within(PATIENCE)
    }

    /// Asserts that the job ends well, with a checkpoint of its last step, and returns that step.
    #[track_caller]
    pub fn saves_and_stops(&mut self) -> usize {
        let job = self.ends();
        let step = self.scratch.series(RUN, "loss").len();
        job.succeeds().says(&[&format!("stopped after step {step};")]);
        assert!(self.scratch.path(&format!("{RUN}/checkpoints/step-{step:06}")).is_dir(), "{}", job.stderr);
        step
    }

    /// Asserts that the job ends in time when `rank` is killed, and names it.
    #[track_caller]
    pub fn ends_when_killed(&mut self, rank: usize) -> Finished {
        signal(self.ranks()[rank], "KILL");
        let job = self.ends_within(Duration::from_secs(10));
        assert_ne!(job.reports_once(&format!("rank {rank}: its process ended without a message")).code, Some(0));
        job
    }

    /// Asserts that the job ends in time when `rank` is stopped, and names it.
    #[track_caller]
    pub fn ends_when_stopped(&mut self, rank: usize) {
        signal(self.ranks()[rank], "STOP");
        self.ends_without_hearing(rank);
    }

    /// Asserts that the job ends soon after its timeout, and names `rank` and where the others wait.
    #[track_caller]
    pub fn ends_without_hearing(&mut self, rank: usize) {
        let job = self.ends_within(TIMEOUT + Duration::from_secs(10));
        assert_ne!(job.reports_once(&format!("rank {rank}: no heartbeat")).names_a_wait().code, Some(0));
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.ranks().into_iter().filter(is_alive).for_each(|id| signal(id, "KILL"));
        // A launcher ends by itself once its ranks have, and clears up.
        let grace = if self.ranks().is_empty() { Duration::ZERO } else { Duration::from_secs(10) };
        within(grace, || self.child.try_wait().ok()?);
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Finished {
    /// Asserts that the job printed one error, and that it starts with `start`.
    #[track_caller]
    pub fn reports_once(&self, start: &str) -> &Self {
        let errors: Vec<&str> = self.stderr.lines().filter_map(|line| line.strip_prefix("error: ")).collect();
        assert!(matches!(errors[..], [error] if error.starts_with(start)), "not one {start:?} in:\n{}", self.stderr);
        self
    }

    /// Asserts that the job named a collective and its group as it was aborted.
    #[track_caller]
    pub fn names_a_wait(&self) -> &Self {
        let names_both = |line: &str| line.contains("aborting the job, in which") && line.contains(" on ");
        assert!(self.stderr.lines().any(names_both), "no collective is named in:\n{}", self.stderr);
        self
    }
}

pub fn signal(id: u32, name: &str) {
    Command::new("sh").args(["-c", r#"kill -s "$0" "$1""#, name, &id.to_string()]).status().unwrap();
}

fn is_alive(id: &u32) -> bool {
    fs::read_to_string(format!("/proc/{id}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

fn within<T>(limit: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match look() {
            None if start.elapsed() < limit => thread::sleep(Duration::from_millis(10)),
            found => return found,
        }
    }
}
