//! `status.json`.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::STATUS;
use crate::error::OnFile;
use crate::{Error, Result, files};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Status {
    pub state: Phase,
    pub step: u64,
    /// The step of the newest checkpoint. A run that has stopped or finished leaves it out, since it is `step`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) saved_step: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Phase {
    Running,
    Stopped,
    Finished,
    Failed,
}

pub(crate) fn read_status(dir: &Path) -> Option<Status> {
    serde_json::from_slice(&files::start_of(&dir.join(STATUS))).ok()
}

impl Status {
    /// The last step that the run saved.
    pub(super) fn saved(self) -> Option<u64> {
        self.saved_step.or(self.has_ended_well().then_some(self.step))
    }

    /// Refuses a run in `dir` that has no checkpoint, if it has saved one.
    pub fn check_never_saved(self, dir: &Path) -> Result<()> {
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
