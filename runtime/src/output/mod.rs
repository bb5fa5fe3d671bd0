//! The files of `output.dir`, which the lead rank alone writes.

pub(crate) mod dump;
mod guard;
mod metrics;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

pub(crate) use self::guard::check;
use self::metrics::Metrics;
use crate::checkpoint::Store;
use crate::error::OnFile;
use crate::{Config, Evaluation, Result, StepMetrics, files};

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
    status_written: Instant,
}

impl RunFolder {
    /// Makes the folder ready for a run that goes on after `step`. [`check`] must have passed.
    pub fn open(config: &Config, resolved: &str, step: u64) -> Result<Self> {
        let dir = config.output_dir();
        for folder in config.output.dump.as_deref().and_then(Path::parent).into_iter().chain([dir]) {
            fs::create_dir_all(folder).writing(folder)?;
        }
        let text = format!("{HEADER} at every start: the config, with every default filled in.\n\n{resolved}");
        files::replace(&dir.join(CONFIG), text.as_bytes())?;
        Store::of_run(dir).tidy(step)?;
        let metrics = Metrics::open(&dir.join(METRICS), step)?;
        let mut folder = Self { dir: dir.to_owned(), metrics, status_written: Instant::now() };
        folder.set_status(Status { state: Phase::Running, step })?;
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
        self.write_status(Status { state: Phase::Running, step: metrics.step })
    }

    pub fn record_evaluation(&mut self, evaluation: &Evaluation) -> Result<()> {
        self.metrics.append(evaluation)
    }

    /// Also syncs the metrics, so that no crash after this loses a line before it.
    pub fn set_status(&mut self, status: Status) -> Result<()> {
        self.metrics.sync()?;
        self.write_status(status)
    }

    fn write_status(&mut self, status: Status) -> Result<()> {
        let path = &self.dir.join(STATUS);
        self.status_written = Instant::now();
        files::replace(path, (serde_json::to_string(&status).writing(path)? + "\n").as_bytes())
    }
}

/// Moves the folder aside for `--fresh`, unless it is absent or empty, and returns its new name.
pub(crate) fn move_aside(dir: &Path) -> Result<Option<PathBuf>> {
    let is_empty = !fs::read_dir(dir).is_ok_and(|mut entries| entries.next().is_some());
    if is_empty { Ok(None) } else { files::move_aside(dir, "old").map(Some) }
}
