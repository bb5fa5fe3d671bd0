//! Runs a rank's work under the control channel, and ends it with the job.
//!
//! The work runs on a thread of its own while the calling thread follows the control channel, so a job can end even
//! if that work is stuck in a collective.

use std::path::Path;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use primus_rt_kernels::Gpu;

use super::client::{ControlClient, Event, FailedJob, Role};
use super::connection::ClientConnection;
use super::handle::Control;
use super::heartbeat::Heartbeat;
use super::process::Process;
use super::rendezvous::Rendezvous;
use super::wire::{ClientMessage, DeviceInfo, FailureReport};
use crate::backend::Session;
use crate::{Error, Failure, Monitor, Placement, RANK_STACK_BYTES, Result};

/// The least time that communicators get to close, for which they may wait for their peers.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

/// Runs `body` as this rank's work, and returns when the job has ended. See [`run_process`](crate::run_process).
pub(crate) fn supervise<T: Send + 'static>(
    placement: &Placement,
    shared: &Path,
    timeout: Duration,
    report: impl Fn(&Failure),
    body: impl FnOnce(Participant) -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let rank = placement.rank;
    let (connection, control, outgoing) = ClientConnection::new(Rendezvous::new(placement.clone(), shared, timeout));
    let (events, inbox) = mpsc::channel();
    let (start, started) = mpsc::channel();
    let (close, closing) = mpsc::channel();
    let (closed, outcome) = mpsc::channel();
    let heartbeat = Heartbeat::new(control.clone());
    let session = Arc::<OnceLock<Arc<dyn Session>>>::default();
    let mut client = ControlClient::new(rank, timeout, inbox, outgoing.clone(), heartbeat.clone());
    let participant =
        Participant { control, outgoing, started, session: session.clone(), heartbeat: heartbeat.clone() };

    let returned = events.clone();
    let own_session = session.clone();
    let work = move || {
        let result = Failure::catch(|| body(participant));
        let _ = returned.send(Event::Returned(result.as_ref().err().cloned()));
        if closing.recv().is_ok() {
            heartbeat.stop();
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
    let writer = thread::Builder::new().name("control writer".into()).spawn(move || connection.run(&events));
    let worker = writer.and(worker).map_err(|error| own(error.into()))?;

    if let Some(FailedJob { failure_report: FailureReport { failure, waits, stopped }, role }) =
        client.await_outcome(start, &session)
    {
        if role == Role::Reporter {
            report(&failure);
            if !failure.is_refusal()
                && let Some(waits) = waits.or_else(|| client.own_wait())
            {
                tracing::warn!("aborting the job, in which {waits}");
            }
        }
        client.shut_down(session.get().cloned(), role);
        stopped.iter().for_each(Process::kill);
        return Err(failure);
    }
    let _ = close.send(());
    let stuck = || Failure::new("its work is done, but closing its communicators has not ended", false);
    let result = outcome.recv_timeout(timeout.max(CLOSE_TIMEOUT)).map_err(|_| own(stuck()))?;
    // No thread of ours may be in the GPU's driver when the process exits.
    let _ = worker.join();
    result.map_err(own)
}

/// The control channel, as a rank's work uses it to join its peers.
pub(crate) struct Participant {
    pub control: Control,
    outgoing: Sender<ClientMessage>,
    /// The channel that delivers rank 0's device once every rank is ready.
    started: Receiver<DeviceInfo>,
    session: Arc<OnceLock<Arc<dyn Session>>>,
    heartbeat: Heartbeat,
}

impl Participant {
    /// Reports this rank's device, waits until every rank has, and returns rank 0's.
    pub fn await_peers(&self, device: DeviceInfo) -> Result<DeviceInfo> {
        self.outgoing.send(ClientMessage::Ready(device)).map_err(|_| Error::Aborted)?;
        self.started.recv().map_err(|_| Error::Aborted)
    }

    /// Hands over the `session` to abort or close when the job ends, and puts the `monitor`'s progress in heartbeats.
    pub fn attach(&self, session: Arc<dyn Session>, monitor: Monitor, gpu: Option<&Gpu>) -> Result<()> {
        let _ = self.session.set(session);
        self.heartbeat
            .start_sampling(monitor, gpu)
            .map_err(|error| Error::Transport(format!("the watchdog cannot start: {error}")))
    }
}
