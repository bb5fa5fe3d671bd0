//! `status.json`, which tells scripts how far a run is and how its last job ended.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::STATUS;
use crate::error::OnFile;
use crate::{Error, Result, files};

/// The contents of `status.json`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// Whether the run's last job is running, or else how it ended.
    pub state: Phase,
    pub(crate) step: u64,
    /// The step of the newest checkpoint. A run that has stopped or finished leaves it out, since it is `step`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) saved_step: Option<u64>,
}

/// The state of a run's last job.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// The job is training, or was killed.
    Running,
    /// The job saved and stopped before `train.steps`.
    Stopped,
    /// The job reached `train.steps`.
    Finished,
    /// The job ended with an error.
    Failed,
}

/// The status of the run in `dir`, if it has one that can be read.
pub fn read_status(dir: &Path) -> Option<Status> {
    serde_json::from_slice(&files::start_of(&dir.join(STATUS))).ok()
}

impl Status {
    /// The last step that the run saved.
    pub(super) fn saved(self) -> Option<u64> {
        self.saved_step.or(self.has_ended_well().then_some(self.step))
    }

    /// For a run in `dir` that has no checkpoint: refuses it if its status says that it once saved one.
    pub(crate) fn check_never_saved(self, dir: &Path) -> Result<()> {
        self.saved().map_or(Ok(()), |step| {
            Err(Error::refused(format!(
                "output.dir = {dir:?}: its run saved step {step}, but its checkpoints are gone; \
                 restore them, or start again with --fresh"
            )))
        })
    }

    pub(super) fn write(self, dir: &Path) -> Result<()> {
        let path = &dir.join(STATUS);
        let shown = Self { saved_step: self.saved_step.filter(|_| !self.has_ended_well()), ..self };
        let text = serde_json::to_string(&shown).writing(path)? + "\n";
        files::replace(path, text.as_bytes()).inspect_err(|_| {
            // A full disk has no room for a new file, but scripts must still learn that the job has failed.
            if let (Phase::Failed, Ok(mut file)) = (self.state, File::options().write(true).open(path)) {
                let _ = file.write_all(text.as_bytes()).and_then(|()| file.set_len(text.len() as u64));
            }
        })
    }

    fn has_ended_well(self) -> bool {
        matches!(self.state, Phase::Stopped | Phase::Finished)
    }
}
