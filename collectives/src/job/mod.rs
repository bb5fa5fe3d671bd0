//! Ranks as processes: finding each other, joining a back end, and ending together.
//!
//! A rank's work runs on a thread of its own while the calling thread follows the control channel, so a job can end
//! even if that work is stuck in a collective.

mod control;
mod follower;
mod hub;
mod link;
mod pace;
mod placement;
mod process;
mod pulse;
mod rendezvous;
mod switchboard;
#[cfg(test)]
mod tests;
mod watchdog;
mod wire;

use std::path::Path;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{env, thread};

use primus_rt_kernels::{Device, Gpu};

pub use self::control::{Control, Phase};
use self::follower::{Event, Follower, Role, Verdict};
use self::link::Link;
pub use self::placement::{Launcher, Placement};
use self::process::Process;
use self::pulse::Pulse;
use self::rendezvous::Rendezvous;
use self::wire::{Ending, Report, Seat};
use crate::backend::Session;
use crate::backend::nccl::Nccl;
use crate::{Error, Failure, Group, Mesh, RANK_STACK_BYTES, Result};

/// The least time that communicators get to close, for which they may wait for their peers.
const CLOSING: Duration = Duration::from_secs(30);

/// Runs `body` as this process's rank of a job, and returns when every rank has succeeded or any has failed,
/// panicked, died or stopped. After a failure `body` may still be stuck, so the process should exit at once.
///
/// One rank gives the failure to `report` as soon as it is known, before a launcher can kill the job. So does a rank
/// that cannot reach the others. Ranks on several hosts meet through a file in `shared` or the nearest parent that
/// exists. `timeout` is how long a rank may take to join, be silent, or keep the others waiting.
pub fn run_process<T: Send + 'static>(
    placement: &Placement,
    shared: &Path,
    timeout: Duration,
    report: impl Fn(&Failure),
    body: impl FnOnce(Job) -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let rank = placement.rank;
    let (link, control, reports) = Link::new(Rendezvous::new(placement.clone(), shared, timeout));
    let ((events, inbox), (start, started)) = (mpsc::channel(), mpsc::channel());
    let ((close, closing), (closed, outcome)) = (mpsc::channel(), mpsc::channel());
    let (pulse, session) = (Pulse::new(control.clone()), Arc::<OnceLock<Arc<dyn Session>>>::default());
    let mut follower = Follower::new(rank, timeout, inbox, reports.clone(), pulse.clone());
    let job = Job { placement: placement.clone(), reports, started, session: session.clone(), control, pulse };

    let (returned, own_session, pulse) = (events.clone(), session.clone(), job.pulse.clone());
    let work = move || {
        let result = Failure::catch(|| body(job));
        let _ = returned.send(Event::Returned(result.as_ref().err().cloned()));
        if closing.recv().is_ok() {
            pulse.stop();
            let ended = own_session.get().map_or(Ok(()), |session| session.close());
            let _ = closed.send(ended.map_err(Failure::from).and(result));
        }
    };
    let own = |failure: Failure| {
        let failure = failure.on(rank);
        report(&failure);
        failure
    };
    let worker = thread::Builder::new().name(format!("rank {rank}")).stack_size(RANK_STACK_BYTES).spawn(work);
    let linker = thread::Builder::new().name("control writer".into()).spawn(move || link.run(&events));
    let worker = linker.and(worker).map_err(|error| own(error.into()))?;

    if let Some(Verdict { ending: Ending { failure, waits, stopped }, role }) = follower.verdict(start) {
        if role == Role::Speaker {
            report(&failure);
            if !failure.is_refusal()
                && let Some(waits) = waits.or_else(|| follower.own_wait())
            {
                tracing::warn!("aborting the job, in which {waits}");
            }
        }
        follower.wind_up(session.get().cloned(), role);
        stopped.iter().for_each(Process::kill);
        return Err(failure);
    }
    let _ = close.send(());
    let stuck = || Failure::new("its work is done, but closing its communicators has not ended", false);
    let result = outcome.recv_timeout(timeout.max(CLOSING)).map_err(|_| own(stuck()))?;
    // No thread of ours may be in the GPU's driver when the process exits.
    let _ = worker.join();
    result.map_err(own)
}

/// A rank that has yet to join its peers on a device.
pub struct Job {
    placement: Placement,
    reports: Sender<Report>,
    started: Receiver<Seat>,
    session: Arc<OnceLock<Arc<dyn Session>>>,
    control: Control,
    pulse: Pulse,
}

impl Job {
    /// Joins the other ranks: over NCCL if `device` is a GPU, which never initializes MPI, and else over MPI.
    pub fn join(self, device: &Device) -> Result<Mesh> {
        let _joining = self.control.warm_up();
        let (world, session) = device.as_gpu().map_or_else(|| self.join_cpus(), |gpu| self.join_gpus(gpu))?;
        let _ = self.session.set(session);
        let followed = self.pulse.follow(world.monitor(), device.as_gpu());
        followed.map_err(|error| Error::Transport(format!("the watchdog cannot start: {error}")))?;
        Ok(Mesh::new(world).with_control(self.control))
    }

    /// Waits until every rank is ready, and returns rank 0's seat.
    fn take(&self, seat: Seat) -> Result<Seat> {
        self.reports.send(Report::Ready(seat)).map_err(|_| Error::Aborted)?;
        self.started.recv().map_err(|_| Error::Aborted)
    }

    fn join_gpus(&self, gpu: &Gpu) -> Result<(Group, Arc<dyn Session>)> {
        let Placement { rank, size, .. } = self.placement;
        let nccl = Nccl::load(gpu)?;
        let nccl_id = if rank == 0 { nccl.unique_id()? } else { Vec::new() };
        let seat = Seat::Gpu { uuid: gpu.uuid()?, host_id: env::var("NCCL_HOSTID").ok(), nccl_id };
        let Seat::Gpu { nccl_id, .. } = self.take(seat)? else { return Err(Error::Aborted) };
        nccl.open(&nccl_id, rank, size)
    }

    fn join_cpus(&self) -> Result<(Group, Arc<dyn Session>)> {
        let Placement { launcher, size, serves_mpi, .. } = self.placement;
        #[cfg(feature = "mpi")]
        if serves_mpi {
            self.take(Seat::Cpu)?;
            return crate::backend::mpi::open(self.placement.rank, size);
        }
        let way_out = match (cfg!(feature = "mpi"), serves_mpi) {
            (true, _) => "start them with mpirun or `srun --mpi=pmix`",
            (false, true) => "build primus-rt with `--features mpi`",
            (false, false) => "build primus-rt with `--features mpi` and start it with mpirun or `srun --mpi=pmix`",
        };
        Err(Error::Refused(format!(
            "{launcher} started {size} ranks on the CPU, where processes need MPI; {way_out}, \
             or use `--ranks {size}` without a launcher"
        )))
    }
}
