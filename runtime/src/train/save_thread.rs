//! The steps of one save on one rank: write the shard, confirm it, and on rank 0 commit and prune.
//!
//! Every file operation runs under an [`IoWatchdog`]. A shard that hangs thus reaches the other ranks as an error in
//! the confirmation, like a full disk, and all ranks end alike.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use primus_rt_collectives::Control;
use primus_rt_kernels::HostSnapshot;
use primus_rt_model::{State, Stored};

use crate::checkpoint::{self, IoProgress, IoWatchdog, Retention, RunState, Shard, ShardWriter, Store};
use crate::output::LockedStatus;
use crate::setup::{Attachments, Session};
use crate::{Error, Result, files};

/// What becomes of a checkpoint once it is complete.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum SaveKind {
    /// The run resumes from it.
    Resumable,
    /// The run resumes from it, and keeps it in place of a milestone whose save failed.
    LateMilestone,
    /// It is renamed, so that the run passes it over and only a branch can use it. Its weights may have diverged.
    Diverged,
}

/// A save that has ended with a complete checkpoint.
pub(super) struct CompletedSave {
    pub step: u64,
    /// The number of updates that the checkpoint's weights have had.
    pub updates: u64,
    pub path: PathBuf,
    /// The time from the save's start until this rank had its copy on the host.
    pub copied_in: Duration,
    /// The time from the save's start until its end.
    pub took: Duration,
    /// An error in writing the status or in pruning, which leaves the checkpoint complete.
    pub trouble: Option<Error>,
}

/// How a save ended, and the snapshot for the next one.
pub(super) type SaveResult = (Result<CompletedSave>, Option<HostSnapshot>);

/// The state that a rank owns, at the step that is being saved.
pub(super) struct OwnedState {
    pub tensors: Vec<(State, Stored)>,
    /// The tensors' copy in host memory. Without one they are read from the device, and training must wait.
    pub snapshot: Option<HostSnapshot>,
}

/// All that a rank's save thread needs besides the state.
pub(super) struct CheckpointWriter {
    pub control: Control,
    pub watchdog: IoWatchdog,
    store: Store,
    /// The state for committing. Only rank 0 has it.
    committer: Option<Arc<Committer>>,
}

/// What rank 0 needs to turn the ranks' shards into a checkpoint.
struct Committer {
    locked_status: Arc<LockedStatus>,
    attachments: Attachments,
    retention: Mutex<Retention>,
}

impl CheckpointWriter {
    /// A writer for this rank. Only rank 0 has a `locked_status`.
    pub fn new(session: &Session, locked_status: Option<Arc<LockedStatus>>) -> Self {
        let config = session.config;
        let store = Store::of_run(config.output_dir());
        let committer = locked_status.map(|locked_status| {
            let retention = Mutex::new(Retention::new(store.clone(), &config.checkpoint));
            Arc::new(Committer { locked_status, attachments: session.inputs.attachments(), retention })
        });
        let watchdog = IoWatchdog { rank: session.world().rank(), timeout: config.timeout() };
        Self { control: session.mesh.control().clone(), watchdog, store, committer }
    }

    /// Saves `state`. Every rank must call it, and all get the same error if it fails.
    pub fn save(&self, run: RunState, kind: SaveKind, state: OwnedState, began: Instant) -> SaveResult {
        // A watchdog's thread that hangs keeps the state.
        let state = Arc::new(Mutex::new(state));
        let mut saved = self.attempt(&run, kind, &state, began);
        // The error may have passed, or the first attempt's clean-up may have made room.
        if saved.as_ref().is_err_and(Error::is_io) {
            saved = self.attempt(&run, kind, &state, began);
        }
        (saved, state.try_lock().ok().and_then(|mut state| state.snapshot.take()))
    }

    fn attempt(
        &self,
        run: &RunState,
        kind: SaveKind,
        state: &Arc<Mutex<OwnedState>>,
        began: Instant,
    ) -> Result<CompletedSave> {
        let step = run.step;
        let path = self.store.folder(step);
        let prunes = may_prune(run);

        let rank = self.watchdog.rank;
        let folder = path.clone();
        let state = state.clone();
        let written = self.watchdog.run(&path, move |progress| {
            let OwnedState { tensors, snapshot } = &mut *state.lock().unwrap_or_else(PoisonError::into_inner);
            let copies = snapshot.as_mut().map(HostSnapshot::values).transpose()?;
            let copied_in = began.elapsed();
            Ok((write_shard(&folder, rank, tensors, copies, progress)?, copied_in))
        });
        let (shard, copied_in) = match written.flatten() {
            Ok((shard, copied_in)) => (Ok(shard), copied_in),
            Err(error) => (Err(error), Duration::ZERO),
        };
        let path = self.control.confirm(&shard, |shards| self.commit(run.clone(), kind, shards))??;

        let trouble = match self.committer.clone().filter(|_| kind != SaveKind::Diverged) {
            Some(committer) => {
                self.watchdog.run(&path, move |progress| committer.tidy(step, kind, prunes, progress))?.err()
            }
            None => None,
        };
        Ok(CompletedSave { step, updates: run.updates, path, copied_in, trouble, took: began.elapsed() })
    }

    /// Makes the checkpoint out of every rank's shard and returns its folder, or else leaves nothing of it.
    fn commit(&self, run: RunState, kind: SaveKind, mut shards: Vec<Result<Option<Shard>>>) -> Result<PathBuf> {
        let committer = self.committer.clone().ok_or_else(|| Error::failed("internal error: only rank 0 commits"))?;
        let step = run.step;
        let folder = self.store.folder(step);
        let prunes = may_prune(&run);
        // An error that no other attempt can mend decides, whichever rank had it.
        shards.sort_by_key(|shard| !shard.as_ref().is_err_and(|error| !error.is_io()));
        let committed = shards.into_iter().collect::<Result<_>>().and_then(|shards| {
            let committer = committer.clone();
            let target = folder.clone();
            self.watchdog.run(&folder, move |progress| {
                committer.commit(&target, run, shards, progress)?;
                match kind {
                    SaveKind::Resumable | SaveKind::LateMilestone => Ok(target),
                    SaveKind::Diverged => files::move_aside(&target, "diverged"),
                }
            })?
        });
        committed.map_err(|cause| {
            let target = folder.clone();
            let makes_room = prunes && cause.is_no_space();
            let clean_up = move |progress: &IoProgress| {
                committer.locked_status.check_lock()?;
                // The shards may be what fills the disk. If they stay, the next start removes them.
                let _ = checkpoint::discard(&target, progress);
                if makes_room {
                    let _ = committer.retention().make_room(step, progress);
                }
                Ok(())
            };
            // A lost lock, or a file system that hangs, ends the attempts.
            let cleaned = self.watchdog.for_cleanup().run(&folder, clean_up).flatten();
            let cause = cleaned.err().filter(|_| cause.is_io()).unwrap_or(cause);
            cause.causing(format!("step {step} was not saved"))
        })
    }
}

/// After steps that were not finite, the older checkpoints may be the only good ones.
fn may_prune(run: &RunState) -> bool {
    run.skipped_in_a_row == 0
}

impl Committer {
    fn commit(&self, folder: &Path, run: RunState, shards: Vec<Option<Shard>>, progress: &IoProgress) -> Result<()> {
        progress.report(self.locked_status.dir())?;
        self.locked_status.check_lock()?;
        // No crash may keep a checkpoint and lose a line of the metrics before it.
        self.locked_status.sync_metrics(progress)?;
        checkpoint::commit(folder, run, shards, |partial| self.attachments.write(partial).map_err(Error::io), progress)
    }

    /// Records the checkpoint of `step` in the status and, if it `prunes`, removes older ones.
    fn tidy(&self, step: u64, kind: SaveKind, prunes: bool, progress: &IoProgress) -> Result<()> {
        let mut retention = self.retention();
        let marked = if kind == SaveKind::LateMilestone { retention.mark_as_milestone(step) } else { Ok(()) };
        let pruned = if prunes { retention.prune(step, progress) } else { Ok(()) };
        self.locked_status.set_saved(step, progress).and(marked).and(pruned)
    }

    fn retention(&self) -> MutexGuard<'_, Retention> {
        self.retention.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Writes `tensors`, from their `copies` on the host if there are any. Returns `None` if the rank owns nothing.
fn write_shard(
    folder: &Path,
    rank: usize,
    tensors: &[(State, Stored)],
    copies: Option<Vec<&[f32]>>,
    progress: &IoProgress,
) -> Result<Option<Shard>> {
    let regions = tensors.iter().flat_map(|(state, stored)| stored.regions().into_iter().map(|one| (*state, one)));
    let mut regions = regions.peekable();
    if regions.peek().is_none() {
        return Ok(None);
    }
    let mut shard = ShardWriter::create(folder, rank, regions, progress)?;
    for (index, (state, stored)) in tensors.iter().enumerate() {
        let values = match &copies {
            Some(copies) => copies[index],
            None => &stored.tensor().to_f32()?,
        };
        stored.unpack(values).try_for_each(|(region, values)| shard.write(*state, region, &values))?;
    }
    shard.finish().map(Some)
}
