//! Saving beside training: the state is copied to the host, and a thread of each rank writes it from there.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use primus_rt_collectives::Control;
use primus_rt_kernels::{Fence, HostSnapshot};
use primus_rt_model::{ShardedParams, State, Stored};

use crate::checkpoint::{self, RunState, STATES, Shard, ShardWriter, Store};
use crate::config::Checkpoints;
use crate::inputs::Attachments;
use crate::output::Ledger;
use crate::session::Session;
use crate::together::Together;
use crate::{Error, Event, Observer, Result, host};

/// One save at a time: [`start`](Self::start), and then [`finish`](Self::finish).
pub(super) struct Saver {
    writer: Arc<Writer>,
    /// The writing thread has it meanwhile. Without one, that thread reads the device, and training must wait.
    mirror: Option<HostSnapshot>,
    /// The next update must not overtake the copy to the mirror.
    pub fence: Option<Fence>,
    thread: Option<JoinHandle<(Option<HostSnapshot>, Result<Saved>)>>,
    outcome: Option<Result<Saved>>,
}

/// A complete checkpoint.
pub(super) struct Saved {
    pub step: u64,
    pub path: PathBuf,
    /// From its start until this rank had its copy on the host, and until it was complete.
    pub copied_in: Duration,
    pub took: Duration,
    /// What went wrong after that.
    pub trouble: Option<Error>,
}

/// All that the writing thread needs besides the state.
struct Writer {
    store: Store,
    retention: Checkpoints,
    attachments: Attachments,
    rank: usize,
    control: Control,
    /// The lead's.
    ledger: Option<Arc<Ledger>>,
}

impl Saver {
    /// Page-locking memory takes long, which no save should, so `mirror` comes from [`reserve`].
    pub fn new(session: &Session, mirror: Option<HostSnapshot>, ledger: Option<Arc<Ledger>>) -> Self {
        let writer = Writer {
            store: Store::of_run(session.config.output_dir()),
            retention: session.config.checkpoint.clone(),
            attachments: session.inputs.attachments(),
            rank: session.world().rank(),
            control: session.mesh.control().clone(),
            ledger,
        };
        Self { writer: Arc::new(writer), mirror, fence: None, thread: None, outcome: None }
    }

    /// Whether training may go on after the next [`start`](Self::start).
    pub fn has_mirror(&self) -> bool {
        self.mirror.is_some()
    }

    /// Every rank must call it.
    pub fn start(&mut self, run: RunState, shards: &ShardedParams) -> Result<()> {
        let (began, stored) = (Instant::now(), stored(shards)?);
        let tensors: Vec<_> = stored.iter().map(|(_, stored)| stored.tensor()).collect();
        self.fence = self.mirror.as_mut().map(|mirror| mirror.copy(&tensors)).transpose()?;
        let (writer, mut mirror) = (self.writer.clone(), self.mirror.take());
        let save = move || {
            let saved = writer.save(run, &stored, mirror.as_mut(), began);
            (mirror, saved)
        };
        self.thread = Some(thread::Builder::new().name("save".into()).spawn(save).map_err(Error::no_thread)?);
        Ok(())
    }

    /// Whether [`finish`](Self::finish) would block.
    pub fn is_busy(&mut self) -> bool {
        if self.thread.as_ref().is_some_and(JoinHandle::is_finished) {
            self.join();
        }
        self.thread.is_some()
    }

    /// Waits for the save that was started, if there is one. It ends alike on all ranks.
    pub fn finish(&mut self) -> Result<Option<Saved>> {
        self.join();
        self.fence = None;
        self.outcome.take().transpose()
    }

    fn join(&mut self) {
        if let Some(thread) = self.thread.take() {
            let _busy = self.writer.control.busy("saving");
            let (mirror, outcome) = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            (self.mirror, self.outcome) = (mirror, Some(outcome));
        }
    }
}

impl Writer {
    fn save(&self, run: RunState, stored: &Owned, mirror: Option<&mut HostSnapshot>, began: Instant) -> Result<Saved> {
        let (step, path) = (run.step, self.store.folder(run.step));
        // After steps that were not finite, the older checkpoints may be the only good ones.
        let prunes = run.skipped_in_a_row == 0;
        let copies = mirror.map(HostSnapshot::values).transpose().map_err(Error::from);
        let copied_in = began.elapsed();
        let shard = copies.and_then(|copies| self.write_shard(step, stored, copies));
        self.control.confirm(&shard, |shards| self.commit(run, shards))??;
        let clear_up = |ledger: &Arc<Ledger>| {
            let pruned = if prunes { self.store.prune(step, &self.retention) } else { Ok(()) };
            ledger.set_saved(step).and(pruned).err()
        };
        Ok(Saved { step, path, copied_in, trouble: self.ledger.as_ref().and_then(clear_up), took: began.elapsed() })
    }

    fn write_shard(&self, step: u64, stored: &Owned, copies: Option<Vec<&[f32]>>) -> Result<Option<Shard>> {
        let regions = stored.iter().flat_map(|(state, stored)| stored.regions().into_iter().map(|one| (*state, one)));
        let mut regions = regions.peekable();
        if regions.peek().is_none() {
            return Ok(None);
        }
        let mut shard = ShardWriter::create(&self.store.folder(step), self.rank, regions)?;
        for (index, (state, stored)) in stored.iter().enumerate() {
            let values = match &copies {
                Some(copies) => copies[index],
                None => &stored.tensor().to_f32()?,
            };
            stored.unpack(values).try_for_each(|(region, values)| shard.write(*state, region, &values))?;
        }
        shard.finish().map(Some)
    }

    fn commit(&self, run: RunState, shards: Vec<Result<Option<Shard>>>) -> Result<()> {
        let ledger = self.ledger.as_ref().ok_or_else(|| Error::failed("internal error: only the lead commits"))?;
        ledger.check_lock()?;
        let step = run.step;
        // No crash may keep a checkpoint and lose a line of the metrics before it.
        let add_files = |folder: &_| ledger.sync_metrics().and_then(|()| self.attachments.write(folder));
        checkpoint::commit(&self.store.folder(step), run, shards, add_files)
            .map_err(|cause| Error::failed(format!("step {step} was not saved; earlier checkpoints stay: {cause}")))
    }
}

/// The host memory for saving in the background, if the run is to do so and every host has room.
pub(super) fn reserve(
    session: &Session,
    shards: &ShardedParams,
    observer: &mut dyn Observer,
) -> Result<Option<HostSnapshot>> {
    let Checkpoints { every, interval, background, .. } = session.config.checkpoint;
    if !background || (every == 0 && interval.is_none()) {
        return Ok(None);
    }
    let lens: Vec<usize> = stored(shards)?.iter().map(|(_, stored)| stored.tensor().len()).collect();
    let (world, host, bytes) = (session.world(), host::name(), lens.iter().sum::<usize>() * size_of::<f32>());
    let ranks = world.all_gather_values(&(host.clone(), bytes as u64))?;
    let needed: u64 = ranks.iter().filter(|(other, _)| *other == host).map(|(_, bytes)| bytes).sum();
    // The rest is for the data, and for the pages on their way to the disk. On the CPU it also holds the model.
    let share = if session.device.is_cpu() { 4 } else { 2 };
    let mirror = match host::memory() {
        Some(memory) if needed > memory / share => {
            Err(Error::failed(format!("a copy of the state would take over 1/{share} of the memory of {host}")))
        }
        _ => HostSnapshot::new(session.device, &lens).map_err(Error::from),
    };
    let mirror = world.agree(mirror);
    Ok(mirror.inspect_err(|why| observer.observe(Event::Warning(&format!("training waits for each save: {why}")))).ok())
}

/// The state that a rank owns.
type Owned = [(State, Stored)];

fn stored(shards: &ShardedParams) -> Result<Vec<(State, Stored)>> {
    let mut all = Vec::new();
    for (block, state) in (0..shards.units()).flat_map(|block| STATES.map(|state| (block, state))) {
        all.extend(shards.stored(block, state)?.into_iter().map(|stored| (state, stored)));
    }
    Ok(all)
}
