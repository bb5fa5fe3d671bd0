//! Which checkpoints a run keeps, and removing the others.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;

use super::lock::RemovalLock;
use super::{Checkpoint, IoProgress, Store, write};
use crate::config::{Checkpoints, Resolved};
use crate::error::OnFile;
use crate::{Result, files};

/// An empty file that makes a milestone of a checkpoint which was not saved as one.
const MILESTONE_MARKER: &str = "milestone";

/// How retention treats a checkpoint's folder.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// A checkpoint that is removed once `checkpoint.keep` newer ones exist.
    Ordinary,
    /// A checkpoint that is never removed, whatever `checkpoint.keep_every` is in later jobs.
    Milestone,
    /// A link, or a folder that is not as a save left it. It is neither removed nor counted.
    Foreign,
}

/// Applies `checkpoint.keep` and `checkpoint.keep_every` after each save of a job.
pub(crate) struct Retention {
    store: Store,
    keep: usize,
    keep_every: u64,
    /// The kind of each step that has been looked at, so that no save parses the kept manifests again.
    kinds: BTreeMap<u64, Kind>,
}

impl Retention {
    pub fn new(store: Store, config: &Checkpoints) -> Self {
        Self { store, keep: config.keep, keep_every: config.keep_every, kinds: BTreeMap::new() }
    }

    /// Removes the checkpoints before step `newest`, which is complete, that the run does not keep.
    ///
    /// A checkpoint that is being read stays until a later call.
    pub fn prune(&mut self, newest: u64, progress: &IoProgress) -> Result<()> {
        self.keep_only(self.keep, newest, progress)
    }

    /// Removes ahead of time what the save of `step` is going to replace, if a complete checkpoint then remains.
    pub fn make_room(&mut self, step: u64, progress: &IoProgress) -> Result<()> {
        self.keep_only(self.keep.max(2), step, progress)
    }

    /// Makes a milestone of the checkpoint of `step`.
    pub fn mark_as_milestone(&self, step: u64) -> Result<()> {
        keep_for_good(&self.store.folder(step))
    }

    /// Removes the ordinary checkpoints beyond the newest `keep`, of which step `newest` counts as the first.
    fn keep_only(&mut self, keep: usize, newest: u64, progress: &IoProgress) -> Result<()> {
        let mut older = self.store.steps()?;
        older.retain(|&step| step < newest);
        if older.len() < keep {
            return Ok(());
        }
        let mut kept = 1;
        for step in older.into_iter().rev() {
            let kind = match self.kinds.get(&step) {
                Some(&kind) => kind,
                None => self.classify(step, progress)?,
            };
            match kind {
                Kind::Foreign => {}
                Kind::Ordinary if kept >= keep => self.remove(step, progress)?,
                Kind::Ordinary | Kind::Milestone => kept += 1,
            }
        }
        Ok(())
    }

    fn remove(&mut self, step: u64, progress: &IoProgress) -> Result<()> {
        // The user may have added files to it since it was classified.
        if self.classify(step, progress)? != Kind::Ordinary {
            return Ok(());
        }
        let folder = &self.store.folder(step);
        let Some(lock) = RemovalLock::try_take(folder)? else { return Ok(()) };
        // Renamed first, so that a crash leaves no half of a checkpoint under a checkpoint's name.
        fs::rename(folder, files::partial(folder)).writing(folder)?;
        // NFS cannot remove a folder that holds an open file.
        drop(lock);
        self.kinds.remove(&step);
        write::discard(folder, progress)
    }

    /// Finds a step's kind from its folder, and remembers it.
    fn classify(&mut self, step: u64, progress: &IoProgress) -> Result<Kind> {
        let folder = &self.store.folder(step);
        progress.report(folder)?;
        let kind = match Checkpoint::open_unchecked(folder) {
            Ok(checkpoint) if checkpoint.run().step == step && !folder.is_symlink() => {
                let saved_with = Resolved::parse(&checkpoint.run().config).get("checkpoint.keep_every");
                if is_multiple(step, saved_with.unwrap_or(0)) || files::exists(&folder.join(MILESTONE_MARKER)) {
                    Kind::Milestone
                } else if !checkpoint.is_as_saved() {
                    Kind::Foreign
                } else if is_multiple(step, self.keep_every) {
                    self.mark_as_milestone(step)?;
                    Kind::Milestone
                } else {
                    Kind::Ordinary
                }
            }
            _ => Kind::Foreign,
        };
        self.kinds.insert(step, kind);
        Ok(kind)
    }
}

/// Makes a milestone of the checkpoint in `folder`, so that its run never removes it.
pub(crate) fn keep_for_good(folder: &Path) -> Result<()> {
    let marker = &folder.join(MILESTONE_MARKER);
    if files::exists(marker) { Ok(()) } else { File::create(marker).map(drop).writing(marker) }
}

fn is_multiple(step: u64, keep_every: u64) -> bool {
    keep_every > 0 && step.is_multiple_of(keep_every)
}
