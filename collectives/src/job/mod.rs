//! Ranks as processes: finding each other, joining a back end, and ending together.
//!
//! A rank's work runs on a thread of its own while the calling thread follows the control channel, so a job can end
//! even if that work is stuck in a collective.

mod hub;
mod placement;
mod rendezvous;
#[cfg(test)]
mod tests;
mod wire;

use std::net::TcpStream;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{env, thread};

use primus_rt_kernels::{Device, Gpu};

pub use self::placement::{Launcher, Placement};
use self::rendezvous::Rendezvous;
use self::wire::{Order, Report, Seat};
use crate::backend::Session;
use crate::backend::nccl::Nccl;
use crate::{Error, Failure, Group, Mesh, RANK_STACK_BYTES, Result};

/// How long a failed rank waits for the verdict before it speaks for itself.
const PATIENCE: Duration = hub::GRACE_AT_START.saturating_add(Duration::from_secs(2));
/// How long a rank's work has to wind up after the job has failed.
const WIND_UP: Duration = Duration::from_secs(3);

/// A failed job, as one of its ranks sees it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Verdict {
    /// The first cause. It names its rank, unless every rank gave the same one.
    pub failure: Failure,
    /// True on one rank, which should print it. A rank that cannot reach the others also speaks for itself.
    pub speaks: bool,
}

/// Runs `body` as this process's rank of a job, and returns when every rank has succeeded or any has failed,
/// panicked or died. After a failure `body` may still be stuck, so the process should exit at once.
///
/// Ranks on several hosts meet through a file in `shared` or the nearest parent that exists, within `timeout`.
pub fn run_process<T: Send + 'static>(
    placement: &Placement,
    shared: &Path,
    timeout: Duration,
    body: impl FnOnce(Job) -> Result<T, Failure> + Send + 'static,
) -> Result<T, Verdict> {
    let rank = placement.rank;
    let (events, inbox) = mpsc::channel();
    let (reports, outbox) = mpsc::channel();
    let (start, started) = mpsc::channel();
    let (close, closing) = mpsc::channel();
    let session: Arc<OnceLock<Arc<dyn Session>>> = Arc::default();

    let job = Job { placement: placement.clone(), reports: reports.clone(), started, session: session.clone() };
    let (returned, own_session) = (events.clone(), session.clone());
    let work = move || {
        let result = Failure::catch(|| body(job));
        let _ = returned.send(Event::Returned(result.as_ref().err().cloned()));
        closing.recv()?;
        own_session.get().map_or(Ok(()), |session| session.close())?;
        result
    };
    let rendezvous = Rendezvous::new(placement.clone(), shared, timeout);
    let link = move || {
        if let Err(error) = link(&rendezvous, &outbox, &events) {
            let _ = events.send(Event::Unreachable(Failure::new(&error, error.is_refusal())));
        }
    };
    let own = |failure: Failure| Verdict { failure: failure.on(rank), speaks: true };
    let worker = thread::Builder::new().name(format!("rank {rank}")).stack_size(RANK_STACK_BYTES).spawn(work);
    let worker = thread::Builder::new().spawn(link).and(worker).map_err(|error| own(error.into()))?;

    let mut follower = Follower { rank, inbox, reports, returned: false, awaits_rank_0: false };
    if let Some(verdict) = follower.verdict(start) {
        follower.wind_up(session.get().cloned());
        return Err(verdict);
    }
    let _ = close.send(());
    worker.join().expect("a rank's panics are caught").map_err(own)
}

/// A rank that has yet to join its peers on a device.
pub struct Job {
    placement: Placement,
    reports: Sender<Report>,
    started: Receiver<Seat>,
    session: Arc<OnceLock<Arc<dyn Session>>>,
}

impl Job {
    /// Joins the other ranks: over NCCL if `device` is a GPU, which never initialises MPI, and else over MPI.
    pub fn join(self, device: &Device) -> Result<Mesh> {
        let (world, session) = device.as_gpu().map_or_else(|| self.join_cpus(), |gpu| self.join_gpus(gpu))?;
        let _ = self.session.set(session);
        Ok(Mesh::new(world))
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

/// The failure of a rank whose connection closed without a word.
fn vanished() -> Failure {
    Failure::new("its process ended without a message: it was killed, ran out of memory or crashed", false)
}

enum Event {
    /// This rank's work has ended.
    Returned(Option<Failure>),
    Heard(Order),
    /// The hub could not be opened or found.
    Unreachable(Failure),
    /// The hub's connection closed.
    Closed,
}

/// Connects to the hub, which rank 0 first opens, and then carries messages both ways.
fn link(rendezvous: &Rendezvous, outbox: &Receiver<Report>, events: &Sender<Event>) -> Result<()> {
    let no_thread = |error| Error::Transport(format!("the control channel cannot start a thread: {error}"));
    let (Placement { rank, size, .. }, timeout) = (rendezvous.placement.clone(), rendezvous.timeout);
    if rank == 0 {
        let (listener, ticket, file) = rendezvous.publish()?;
        let door = hub::Door { listener, token: ticket.token, _file: file };
        thread::Builder::new().spawn(move || hub::serve(door, size, timeout)).map_err(no_thread)?;
    }
    let stream: Arc<TcpStream> = rendezvous.connect()?.into();
    let (incoming, events) = (stream.clone(), events.clone());
    let read = move || {
        for order in std::iter::from_fn(|| wire::receive(&incoming).ok()) {
            let _ = events.send(Event::Heard(order));
        }
        let _ = events.send(Event::Closed);
    };
    thread::Builder::new().spawn(read).map_err(no_thread)?;
    // The reader reports a broken connection.
    let _ = outbox.iter().try_for_each(|report| wire::send(&stream, &report));
    Ok(())
}

/// Follows the control channel for one rank.
struct Follower {
    rank: usize,
    inbox: Receiver<Event>,
    reports: Sender<Report>,
    returned: bool,
    /// Launchers kill a job when one rank exits, so the others stay until rank 0 has printed the failure and gone.
    awaits_rank_0: bool,
}

impl Follower {
    /// Waits for the end of the job. Dropping `start` frees work that still waits to join.
    fn verdict(&mut self, start: Sender<Seat>) -> Option<Verdict> {
        let mut own: Option<(Failure, Instant)> = None;
        loop {
            let wait = own.as_ref().map_or(Duration::MAX, |(_, time)| PATIENCE.saturating_sub(time.elapsed()));
            let (failure, speaks) = match (self.inbox.recv_timeout(wait), &own) {
                (Ok(Event::Returned(failure)), _) => {
                    self.returned = true;
                    own = failure.clone().map(|failure| (failure, Instant::now()));
                    let _ = self.reports.send(Report::Ended(failure));
                    continue;
                }
                (Ok(Event::Heard(Order::Welcome)), _) => continue,
                (Ok(Event::Heard(Order::Start(seat))), _) => {
                    let _ = start.send(seat);
                    continue;
                }
                (Ok(Event::Heard(Order::Verdict(failure))), _) => {
                    self.awaits_rank_0 = self.rank != 0;
                    (failure?, self.rank == 0)
                }
                (Ok(Event::Closed), _) | (Err(_), None) => (vanished().on(0), self.rank <= 1),
                (Ok(Event::Unreachable(_)) | Err(_), Some((failure, _))) => (failure.clone().on(self.rank), true),
                (Ok(Event::Unreachable(failure)), None) => (failure.on(self.rank), true),
            };
            return Some(Verdict { failure, speaks });
        }
    }

    /// Aborts the collectives, and gives the work a moment to record that it failed.
    fn wind_up(mut self, session: Option<Arc<dyn Session>>) {
        if let Some(session) = session {
            // An abort can hang too.
            let _ = thread::Builder::new().spawn(move || session.abort());
        }
        let deadline = Instant::now() + if self.awaits_rank_0 { 2 * WIND_UP } else { WIND_UP };
        while !self.returned || self.awaits_rank_0 {
            match self.inbox.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(Event::Returned(_)) => self.returned = true,
                Ok(Event::Closed) => self.awaits_rank_0 = false,
                Ok(_) => {}
                Err(_) => return,
            }
        }
    }
}
