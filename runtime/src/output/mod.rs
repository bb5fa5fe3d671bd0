//! The files of `output.dir`, which rank 0 alone writes.

pub(crate) mod dump;
mod guard;
mod ledger;
mod lock;
mod metrics;
mod status;
mod tensorboard;
pub(crate) mod trace;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use self::guard::{Found, check, check_writable};
use self::ledger::Keeper;
pub(crate) use self::ledger::Ledger;
use self::lock::{Lock, Vacancy};
use self::metrics::Metrics;
use self::status::Status;
pub(crate) use self::status::{Phase, read_status};
use self::tensorboard::TensorBoard;
use crate::checkpoint::{RunState, Store};
use crate::config::Resolved;
use crate::error::OnFile;
use crate::{Config, Error, Evaluation, Event, Observer, Result, StepMetrics, files};

const CONFIG: &str = "run.toml";
const STATUS: &str = "status.json";
pub(crate) const METRICS: &str = "metrics.jsonl";
/// Opens the resolved config, and so marks a folder as a run's. It can never change.
const HEADER: &str = "# primus-rt writes this file";

/// The folder, locked for as long as this lives.
pub(crate) struct RunFolder {
    metrics: Metrics,
    tensorboard: TensorBoard,
    ledger: Arc<Ledger>,
    _keeper: Keeper,
}

impl RunFolder {
    /// Makes the folder ready for a job that starts at `run`, which `is_saved` there or else is new.
    pub fn open(
        config: &Config,
        found: &Found,
        run: &RunState,
        is_saved: bool,
        observer: &mut dyn Observer,
    ) -> Result<Self> {
        let dir = config.output_dir();
        let ledger = Arc::new(Ledger::new(dir, lock(dir, found, observer)?, run.step, is_saved));
        let keeper = Keeper::start(ledger.clone())?;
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
        ledger.note_config();
        let metrics = Metrics::open(path, run.step)?;
        ledger.write_status()?;
        let tensorboard = TensorBoard::open(dir, if is_saved { run.step } else { 0 }, observer);
        Ok(Self { metrics, tensorboard, ledger, _keeper: keeper })
    }

    pub fn ledger(&self) -> &Arc<Ledger> {
        &self.ledger
    }

    /// Whether the step that the folder was opened at already has its evaluation.
    pub fn is_evaluated(&self) -> bool {
        self.metrics.is_evaluated
    }

    pub fn record_step(&mut self, metrics: &StepMetrics, observer: &mut dyn Observer) -> Result<()> {
        self.ledger.reach(metrics.step)?;
        self.metrics.append(metrics).map(|()| self.tensorboard.append(metrics.step, metrics, observer))
    }

    pub fn record_evaluation(&mut self, evaluation: &Evaluation, observer: &mut dyn Observer) -> Result<()> {
        self.ledger.reach(evaluation.step)?;
        self.metrics.append(evaluation).map(|()| self.tensorboard.append(evaluation.step, evaluation, observer))
    }
}

/// The text of `run.toml`. Lengths that follow `train.steps` stay unset, so that they still do if it is raised there.
fn config_text(config: &Config, run: &RunState) -> String {
    let mut resolved = Resolved::parse(&run.config);
    for name in ["decay_steps", "cooldown_steps"] {
        if !config.resolved.has(&format!("optimizer.{name}")) {
            resolved.remove("optimizer", name);
        }
    }
    format!("{HEADER} at every start: the config, with its defaults filled in.\n\n{resolved}")
}

/// Locks the folder, which must still be as it was `found`, after moving it aside if that was asked for.
fn lock(dir: &Path, found: &Found, observer: &mut dyn Observer) -> Result<Lock> {
    fs::create_dir_all(dir).writing(dir)?;
    let lock = Lock::take(dir, &found.vacancy)?;
    if Store::of_run(dir).steps().ok() != found.steps {
        return Err(Error::refused("another job saved there while this one was starting; run the command again"));
    }
    if !found.moves_aside {
        return Ok(lock);
    }
    drop(lock);
    let aside = move_aside(dir)?;
    observer.observe(Event::Note(&format!("moved what output.dir held to {}", aside.display())));
    Lock::take(dir, &Vacancy::default())
}

fn move_aside(dir: &Path) -> Result<PathBuf> {
    // A link, as to a scratch file system, stays and leads to the new run.
    let real = &dir.canonicalize().reading(dir)?;
    let aside = files::move_aside(real, "old")?;
    fs::create_dir_all(real).writing(real)?;
    Ok(aside)
}
