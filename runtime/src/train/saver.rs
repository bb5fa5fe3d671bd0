//! Asynchronous checkpointing: the state is copied to the host, and a thread of each rank writes it from there.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use primus_rt_kernels::{Fence, HostSnapshot};

use super::save_thread::{CheckpointWriter, CompletedSave, OwnedState, SaveKind, SaveResult};
use super::trainer::Trainer;
use crate::checkpoint::{IoWatchdog, RunState};
use crate::config::Checkpoints;
use crate::consensus::Consensus;
use crate::output::LockedStatus;
use crate::setup::Session;
use crate::{Error, Event, Observer, Result, host};

/// Runs one save at a time: [`start`](Self::start), and then [`finish`](Self::finish).
pub(super) struct Saver {
    writer: Arc<CheckpointWriter>,
    /// The host memory that the state is copied to. The save thread has it during a save.
    snapshot: Option<HostSnapshot>,
    /// The end of the copy to the snapshot, which the next update must not overtake.
    pub fence: Option<Fence>,
    thread: Option<JoinHandle<SaveResult>>,
}

impl Saver {
    /// A saver with no save in flight. `snapshot` comes from [`reserve`], since pinning memory is too slow to do in a
    /// save.
    pub fn new(session: &Session, snapshot: Option<HostSnapshot>, locked_status: Option<Arc<LockedStatus>>) -> Self {
        Self { writer: Arc::new(CheckpointWriter::new(session, locked_status)), snapshot, fence: None, thread: None }
    }

    /// Whether training may go on after the next [`start`](Self::start).
    pub fn saves_in_background(&self) -> bool {
        self.snapshot.is_some()
    }

    pub fn watchdog(&self) -> IoWatchdog {
        self.writer.watchdog
    }

    /// Starts a save on its own thread. Every rank must call it.
    pub fn start(&mut self, run: RunState, kind: SaveKind, trainer: &Trainer) -> Result<()> {
        let began = Instant::now();
        let stored = trainer.checkpoint_state()?;
        let tensors: Vec<_> = stored.iter().map(|(_, stored)| stored.tensor()).collect();
        self.fence = self.snapshot.as_mut().map(|snapshot| snapshot.copy(&tensors)).transpose()?;
        let state = OwnedState { tensors: stored, snapshot: self.snapshot.take() };
        let writer = self.writer.clone();
        let save = move || writer.save(run, kind, state, began);
        self.thread = Some(thread::Builder::new().name("save".into()).spawn(save).map_err(Error::no_thread)?);
        Ok(())
    }

    /// Whether [`finish`](Self::finish) would block.
    pub fn is_busy(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// Waits for the save that was started, if there is one.
    pub fn finish(&mut self) -> Result<Option<CompletedSave>> {
        let Some(thread) = self.thread.take() else { return Ok(None) };
        let _busy = self.writer.control.busy("saving");
        let (saved, snapshot) = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        self.snapshot = snapshot;
        self.fence = None;
        saved.map(Some)
    }
}

/// Allocates the host memory for saving in the background, if the run is to do so and every host has room.
pub(super) fn reserve(
    session: &Session,
    trainer: &Trainer,
    observer: &mut dyn Observer,
) -> Result<Option<HostSnapshot>> {
    let Checkpoints { every, interval, background, .. } = session.config.checkpoint;
    if !background || (every == 0 && interval.is_none()) {
        return Ok(None);
    }
    let lens: Vec<usize> = trainer.checkpoint_state()?.iter().map(|(_, stored)| stored.tensor().len()).collect();
    let world = session.world();
    let host = host::name();
    let bytes = lens.iter().sum::<usize>() * size_of::<f32>();
    let ranks = world.all_gather_values(&(host.clone(), bytes as u64))?;
    let needed: u64 = ranks.iter().filter(|(other, _)| *other == host).map(|(_, bytes)| bytes).sum();
    // The rest is for the data, and for the pages on their way to the disk. On the CPU it also holds the model.
    let share = if session.device.is_cpu() { 4 } else { 2 };
    let snapshot = match host::memory() {
        Some(memory) if needed > memory / share => {
            Err(Error::failed(format!("a copy of the state would take over 1/{share} of the memory of {host}")))
        }
        _ => HostSnapshot::new(session.device, &lens).map_err(Error::from),
    };
    let snapshot = world.agree(snapshot);
    Ok(snapshot
        .inspect_err(|why| observer.observe(Event::Warning(&format!("training waits for each save: {why}"))))
        .ok())
}
