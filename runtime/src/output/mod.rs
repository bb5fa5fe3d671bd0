//! The files of `output.dir`, which rank 0 alone writes.

pub(crate) mod dump;
pub mod gather;
mod guard;
mod lock;
mod locked_status;
mod metrics;
mod status;
mod tensorboard;
pub(crate) mod trace;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use self::guard::{FolderState, check, check_writable};
use self::lock::{Lock, StaleLocks};
use self::locked_status::Heartbeat;
pub(crate) use self::locked_status::LockedStatus;
use self::metrics::{Metrics, MetricsWriter};
pub use self::status::{Phase, Status, read_status};
use self::tensorboard::TensorBoard;
use crate::checkpoint::{IoWatchdog, RunState, Store};
use crate::config::Resolved;
use crate::error::OnFile;
use crate::{Config, Error, Evaluation, Event, Observer, Result, StepMetrics, files};

/// The name of the config that a run records.
pub const CONFIG: &str = "run.toml";
const STATUS: &str = "status.json";
/// The name of the file with a line of JSON for each step and each evaluation.
pub const METRICS: &str = "metrics.jsonl";
/// The start of the `run.toml` that a run writes, which marks a folder as a run's. It can never change.
const HEADER: &str = "# primus-rt writes this file";

/// A run's `output.dir`, locked for as long as this value lives.
pub(crate) struct RunFolder {
    metrics: MetricsWriter,
    is_evaluated: bool,
    locked_status: Arc<LockedStatus>,
    _heartbeat: Heartbeat,
}

impl RunFolder {
    /// Makes the folder ready for a job that starts at `run`. `is_saved` says that the folder has that step's
    /// checkpoint.
    pub fn open(
        config: &Config,
        found: &FolderState,
        run: &RunState,
        is_saved: bool,
        observer: &mut dyn Observer,
    ) -> Result<Self> {
        let dir = config.output_dir();
        let locked_status = Arc::new(LockedStatus::new(dir, lock(dir, found, observer)?, run.step, is_saved));
        let heartbeat = Heartbeat::start(locked_status.clone())?;
        for folder in config.output.dumps().filter_map(|(_, path)| path.parent()) {
            fs::create_dir_all(folder).writing(folder)?;
        }
        let path = &dir.join(METRICS);
        if !is_saved && fs::metadata(path).is_ok_and(|file| file.len() > 0) {
            files::move_aside(path, "old")?;
        }
        // First, since it may free the room that the rest needs.
        for step in Store::of_run(dir).tidy(run.step)? {
            observer
                .observe(Event::Warning(&format!("the last job did not finish saving step {step}; that is dropped")));
        }
        files::replace(&dir.join(CONFIG), config_text(config, run).as_bytes())?;
        locked_status.note_config();
        let metrics = Metrics::open(path, run.step)?;
        locked_status.write_status()?;
        let tensorboard =
            TensorBoard::open(dir, if is_saved { run.step } else { 0 }, &Resolved::parse(&run.config), observer);
        let is_evaluated = metrics.is_evaluated;
        let metrics = MetricsWriter::new(metrics, tensorboard, IoWatchdog { rank: 0, timeout: config.timeout() });
        Ok(Self { metrics, is_evaluated, locked_status, _heartbeat: heartbeat })
    }

    pub fn locked_status(&self) -> &Arc<LockedStatus> {
        &self.locked_status
    }

    /// Whether the step that the folder was opened at already has its evaluation.
    pub fn is_evaluated(&self) -> bool {
        self.is_evaluated
    }

    pub fn record_step(&self, metrics: StepMetrics, observer: &mut dyn Observer) -> Result<()> {
        self.locked_status.reach(metrics.step)?;
        self.metrics.append(metrics.step, metrics, observer)
    }

    /// Writes the lines of the metrics that a full disk has held back.
    pub fn flush_metrics(&self) -> Result<()> {
        self.metrics.flush()
    }

    pub fn record_evaluation(&self, evaluation: Evaluation, observer: &mut dyn Observer) -> Result<()> {
        self.locked_status.reach(evaluation.step)?;
        self.metrics.append(evaluation.step, evaluation, observer)
    }
}

/// The text of `run.toml`. Schedule lengths that follow `train.steps` stay unset, so that they still follow it if it is
/// raised in that file.
fn config_text(config: &Config, run: &RunState) -> String {
    let mut resolved = Resolved::parse(&run.config);
    for name in ["decay_steps", "cooldown_steps"] {
        if !config.resolved.has(&format!("optimizer.{name}")) {
            resolved.remove("optimizer", name);
        }
    }
    format!("{HEADER} at every start: the config, with its defaults filled in.\n\n{resolved}")
}

/// Locks the folder, which must still be as it was `found`, after moving it aside if `--fresh` asked for that.
fn lock(dir: &Path, found: &FolderState, observer: &mut dyn Observer) -> Result<Lock> {
    fs::create_dir_all(dir).writing(dir)?;
    let lock = Lock::take(dir, &found.stale_locks)?;
    if Store::of_run(dir).steps().ok() != found.steps {
        return Err(Error::refused("another job saved there while this one was starting; run the command again"));
    }
    if !found.moves_aside {
        return Ok(lock);
    }
    drop(lock);
    let aside = move_aside(dir)?;
    observer.observe(Event::Note(&format!("moved what output.dir held to {}", aside.display())));
    Lock::take(dir, &StaleLocks::default())
}

fn move_aside(dir: &Path) -> Result<PathBuf> {
    // A link, as to a scratch file system, stays and leads to the new run.
    let real = &dir.canonicalize().reading(dir)?;
    let aside = files::move_aside(real, "old")?;
    fs::create_dir_all(real).writing(real)?;
    Ok(aside)
}
