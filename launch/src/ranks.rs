//! Runs a command's work on its ranks: alone, as threads, as child processes, or as one process of a launcher's job.

use std::env;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use clap::Args;
use clap::builder::RangedU64ValueParser;
use primus_rt_collectives::{
    Delay, Failure, Job, Launcher, Mesh, Placement, run_process, run_threads, run_threads_strict,
};
use primus_rt_kernels::Device;
use primus_rt_runtime::{Config, DeviceChoice};
use tracing::{error, info};

use crate::children;
use crate::device::{config_key, open_gpu, usable_gpus};
use crate::failure::{Classified, Exit, Result, refusal};

/// The most ranks that `--ranks` starts.
pub(crate) const MOST_RANKS: u64 = 256;
/// `parallel.timeout_s` for commands that have no config.
const TIMEOUT: Duration = Duration::from_secs(600);

/// The environment variable that, set to 1, makes CPU ranks deadlock wherever NCCL could. It is for debugging.
const STRICT: &str = "PRIMUS_RT_STRICT";
/// The environment variable that names the stream which GPU ranks delay at every collective. It is for debugging.
const DELAY: &str = "PRIMUS_RT_DELAY";

#[derive(Clone, Copy, Debug, Args)]
pub(crate) struct RanksArg {
    /// Run N ranks on this host: a process per GPU, or CPU threads [default: 1]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=MOST_RANKS))]
    pub ranks: Option<usize>,
}

/// The function that each rank runs.
type Work = Box<dyn Fn(&Device, &Mesh) -> Result<()> + Send + Sync>;

/// A command that runs on ranks.
pub(crate) struct Task {
    ranks: Option<usize>,
    device: DeviceChoice,
    /// A folder that all hosts see, or will once it is made.
    shared: PathBuf,
    timeout: Duration,
    /// Set when this process is asked to stop, which it passes on to its children.
    stop: Arc<AtomicBool>,
    work: Work,
}

impl Task {
    /// A task that runs on a GPU if there is one.
    pub fn new(ranks: RanksArg, work: impl Fn(&Device, &Mesh) -> Result<()> + Send + Sync + 'static) -> Self {
        let work = Box::new(work);
        let stop = Arc::default();
        Self { ranks: ranks.ranks, device: DeviceChoice::Auto, shared: ".".into(), timeout: TIMEOUT, stop, work }
    }

    /// Takes the device, the shared folder and the timeout from `config`.
    pub fn placed_by(self, config: &Config) -> Self {
        Self { device: config.device(), shared: config.output_dir().into(), timeout: config.timeout(), ..self }
    }

    /// Sets the kind of device that the task runs on.
    pub fn on(self, device: DeviceChoice) -> Self {
        Self { device, ..self }
    }

    /// Sets the flag that asks the task to end early.
    pub fn stopped_by(self, stop: Arc<AtomicBool>) -> Self {
        Self { stop, ..self }
    }

    /// Runs the task without a launcher: as threads, in this process alone, or as child processes.
    pub fn run_here(self) -> Result<Exit> {
        let ranks = self.ranks.unwrap_or(1);
        let gpus = usable_gpus(self.device, config_key).classified()?;
        if ranks < gpus {
            info!("{} of {gpus} GPUs stay idle; `--ranks {gpus}` uses them all", gpus - ranks);
        }
        let is_strict = env::var(STRICT).as_deref() == Ok("1");
        let on_cpu = |mesh| (self.work)(&Device::cpu(), &mesh);
        match (ranks, gpus) {
            (_, 0) if is_strict => run_threads_strict(ranks, on_cpu).map(|_| Exit::Done),
            (_, 0) => run_threads(ranks, on_cpu).map(|_| Exit::Done),
            (1, _) => (self.work)(&open_gpu(self.device, 0).classified()?, &Mesh::single()).map(|()| Exit::Done),
            _ => children::run(ranks, gpus, &self.stop),
        }
    }

    /// Runs the task as the one rank that a launcher started this process for.
    fn run_placed(self, placement: &Placement, job: Option<Job>) -> Result<()> {
        if let Some(ranks) = self.ranks.filter(|_| placement.launcher != Launcher::Parent) {
            let Placement { launcher, size, .. } = placement;
            return Err(refusal(format!(
                "--ranks {ranks}: {launcher} has already set the number of ranks to {size}; remove --ranks"
            )));
        }
        let device = match usable_gpus(self.device, config_key).classified()? {
            0 => Device::cpu(),
            gpus => open_gpu(self.device, placement.gpu(gpus)).classified()?,
        };
        let mut mesh = job.map_or_else(|| Ok(Mesh::single()), |job| job.join(&device)).classified()?;
        if let Ok(stream) = env::var(DELAY) {
            mesh = mesh.with_delay(stream.parse::<Delay>().map_err(|error| refusal(format!("{DELAY}: {error}")))?);
        }
        (self.work)(&device, &mesh)
    }
}

/// Runs a task under a launcher. In a job of several ranks this ends the process.
///
/// A rank whose `task` is already a failure joins the job too, so that the job reports that failure once.
pub(crate) fn run_launched(placement: &Placement, task: Result<Task>) -> Result<Exit> {
    if placement.size == 1 {
        return task?.run_placed(placement, None).map(|()| Exit::Done);
    }
    let (shared, timeout) = match &task {
        Ok(task) => (task.shared.clone(), task.timeout),
        Err(_) => (env::current_dir()?, TIMEOUT),
    };
    let own = placement.clone();
    let report = |failure: &Failure| error!("{failure}");
    let body = move |job| task?.run_placed(&own, Some(job));
    let outcome = run_process(placement, &shared, timeout, report, body);
    let exit = outcome.map_or_else(|failure| Exit::of(&failure), |()| Exit::Done);
    let _ = io::stdout().flush();
    // SAFETY: it only ends the process. Unlike `exit`, it runs no handler of CUDA, NCCL or MPI, which could wait for a
    // peer, or free what one of their threads still uses.
    unsafe { libc::_exit(exit as i32) }
}
