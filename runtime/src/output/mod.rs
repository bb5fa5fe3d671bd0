//! The files of `output.dir`, which the lead rank alone writes.

pub(crate) mod dump;
mod guard;
mod metrics;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

pub(crate) use self::guard::{check, read_status};
use self::metrics::Metrics;
use crate::checkpoint::Store;
use crate::error::OnFile;
use crate::{Config, Error, Evaluation, Result, StepMetrics, files};

const CONFIG: &str = "run.toml";
const STATUS: &str = "status.json";
const METRICS: &str = "metrics.jsonl";
/// Opens the resolved config, and so marks a folder as a run's. It can never change.
const HEADER: &str = "# primus-rt writes this file";
/// Writing the status takes a sync, which short steps would feel.
const STATUS_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Status {
    pub state: Phase,
    pub step: u64,
    /// That of the newest checkpoint. A run that has stopped or finished leaves it out, since it is `step`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    saved_step: Option<u64>,
}

impl Status {
    /// Refuses a run in `dir` that has no checkpoint, if it has saved one.
    pub fn check_never_saved(self, dir: &Path) -> Result<()> {
        let has_ended = matches!(self.state, Phase::Stopped | Phase::Finished);
        self.saved_step.or(has_ended.then_some(self.step)).map_or(Ok(()), |step| {
            Err(Error::refused(format!(
                "output.dir = {dir:?}: its run saved step {step}, but its checkpoints are gone; \
                 restore them, or start again with --fresh"
            )))
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Phase {
    Running,
    Stopped,
    Finished,
    Failed,
}

pub(crate) struct RunFolder {
    dir: PathBuf,
    metrics: Metrics,
    saved_step: Option<u64>,
    status_written: Instant,
}

impl RunFolder {
    /// Makes the folder ready for a run that goes on from `saved_step`, or else starts. [`check`] must have passed.
    pub fn open(config: &Config, resolved: &str, saved_step: Option<u64>) -> Result<Self> {
        let (dir, step) = (config.output_dir(), saved_step.unwrap_or(0));
        for folder in config.output.dumps().filter_map(|(_, path)| path.parent()).chain([dir]) {
            fs::create_dir_all(folder).writing(folder)?;
        }
        let path = &dir.join(METRICS);
        if saved_step.is_none() && fs::metadata(path).is_ok_and(|file| file.len() > 0) && !metrics::is_in_use(path) {
            files::move_aside(path, "old")?;
        }
        let metrics = Metrics::open(path, step)?;
        let text = format!("{HEADER} at every start: the config, with every default filled in.\n\n{resolved}");
        files::replace(&dir.join(CONFIG), text.as_bytes())?;
        Store::of_run(dir).tidy(step)?;
        let mut folder = Self { dir: dir.to_owned(), metrics, saved_step, status_written: Instant::now() };
        folder.set_status(Phase::Running, step)?;
        Ok(folder)
    }

    /// Whether the step that the folder was opened at already has its evaluation.
    pub fn is_evaluated(&self) -> bool {
        self.metrics.is_evaluated
    }

    pub fn record_step(&mut self, metrics: &StepMetrics) -> Result<()> {
        self.metrics.append(metrics)?;
        if self.status_written.elapsed() < STATUS_INTERVAL {
            return Ok(());
        }
        self.write_status(Phase::Running, metrics.step)
    }

    pub fn record_evaluation(&mut self, evaluation: &Evaluation) -> Result<()> {
        self.metrics.append(evaluation)
    }

    pub fn record_checkpoint(&mut self, step: u64) -> Result<()> {
        self.saved_step = Some(step);
        self.write_status(Phase::Running, step)
    }

    /// Also syncs the metrics, so that no crash after this loses a line before it.
    pub fn set_status(&mut self, state: Phase, step: u64) -> Result<()> {
        self.metrics.sync()?;
        self.write_status(state, step)
    }

    fn write_status(&mut self, state: Phase, step: u64) -> Result<()> {
        let saved_step = self.saved_step.filter(|_| matches!(state, Phase::Running | Phase::Failed));
        let status = Status { state, step, saved_step };
        let path = &self.dir.join(STATUS);
        self.status_written = Instant::now();
        files::replace(path, (serde_json::to_string(&status).writing(path)? + "\n").as_bytes())
    }
}

/// Moves the folder aside for `--fresh`, unless it is absent or empty, and returns its new name.
pub(crate) fn move_aside(dir: &Path) -> Result<Option<PathBuf>> {
    let is_empty = !fs::read_dir(dir).is_ok_and(|mut entries| entries.next().is_some());
    if is_empty {
        return Ok(None);
    }
    // A link, as to a scratch file system, stays and leads to the new run.
    let real = &dir.canonicalize().reading(dir)?;
    let aside = files::move_aside(real, "old")?;
    fs::create_dir(real).writing(real)?;
    Ok(Some(aside))
}
