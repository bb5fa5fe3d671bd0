//! A run's folder of checkpoints.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use primus_rt_collectives::Group;

use super::Checkpoint;
use crate::consensus::Consensus;
use crate::error::OnFile;
use crate::{Error, Event, Observer, Result, files};

/// The `checkpoints` folder of a run, which has a subfolder for each saved step.
#[derive(Clone)]
pub struct Store(PathBuf);

impl Store {
    pub(crate) const NAME: &str = "checkpoints";

    /// The store of the run whose `output.dir` is `run_dir`.
    pub fn of_run(run_dir: &Path) -> Self {
        Self(run_dir.join(Self::NAME))
    }

    /// The folder of the checkpoint of `step`, whether or not it exists.
    pub fn folder(&self, step: u64) -> PathBuf {
        self.0.join(name(step))
    }

    /// The steps that have a checkpoint, oldest first.
    pub fn steps(&self) -> Result<Vec<u64>> {
        self.steps_with("")
    }

    /// The newest checkpoint that is intact, or `None` if the run has never saved one.
    pub fn newest(&self, world: &Group, observer: &mut dyn Observer) -> Result<Option<Checkpoint>> {
        let list = || world.on_rank_0(|| self.steps().map_err(Error::refused));
        let mut steps = list()?;
        let mut damage = Vec::new();
        while let Some(step) = steps.pop() {
            let folder = &self.folder(step);
            match Checkpoint::open(folder, world) {
                Ok(checkpoint) if checkpoint.run().step == step => {
                    for damage in damage {
                        observer.observe(Event::Warning(&format!("{damage}; using {} instead", name(step))));
                    }
                    return Ok(Some(checkpoint));
                }
                Ok(other) => damage.push(format!("checkpoint {} holds step {}", name(step), other.run().step)),
                // A running job has removed it since the listing, so it has saved a newer one.
                Err(_) if !list()?.contains(&step) => {
                    steps = list()?;
                    damage.clear();
                }
                Err(error) if error.is_refusal() => return Err(error),
                Err(error) => damage.push(format!("checkpoint {} is damaged: {error}", name(step))),
            }
        }
        let way_out = "no checkpoint of the run is intact, so restore one, or start again with --fresh";
        damage.first().map_or(Ok(None), |newest| Err(Error::refused(format!("{newest}; {way_out}"))))
    }

    /// Prepares for a run that resumes after `step`: removes unfinished saves, and moves later checkpoints aside, since
    /// they must be damaged. Returns the later steps whose saves were unfinished.
    pub(crate) fn tidy(&self, step: u64) -> Result<Vec<u64>> {
        let mut unfinished = self.steps_with(&format!(".{}", files::PARTIAL))?;
        for partial in unfinished.iter().map(|&step| files::partial(&self.folder(step))) {
            fs::remove_dir_all(&partial).writing(&partial)?;
        }
        for damaged in self.steps()?.into_iter().filter(|&other| other > step) {
            files::move_aside(&self.folder(damaged), "damaged")?;
        }
        unfinished.retain(|&other| other > step);
        Ok(unfinished)
    }

    fn steps_with(&self, suffix: &str) -> Result<Vec<u64>> {
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.and_then(Iterator::collect::<Result<Vec<_>, _>>).reading(&self.0)?,
        };
        let step_of = |entry: &fs::DirEntry| parse_name(entry.file_name().to_str()?.strip_suffix(suffix)?);
        let mut steps: Vec<u64> = entries.iter().filter_map(step_of).collect();
        steps.sort_unstable();
        Ok(steps)
    }
}

impl Checkpoint {
    /// Opens a checkpoint of `run`, which is a run's folder or one checkpoint: that of `step`, or else the newest that
    /// is intact. `option` names where the step came from, for messages.
    pub fn of_run(
        run: &Path,
        option: &str,
        step: Option<u64>,
        world: &Group,
        observer: &mut dyn Observer,
    ) -> Result<Self> {
        let store = Store::of_run(run);
        let lacking = |step, steps: &[u64]| {
            Error::refused(format!("{option} {step}: {} has no such checkpoint; use one of {steps:?}", run.display()))
        };
        let none = || Error::refused(format!("{} holds no checkpoint; name the output.dir of a run", run.display()));
        let checkpoint = match (step, world.on_rank_0(|| store.steps().map_err(Error::refused))?) {
            _ if Self::is_at(run) => Self::open(run, world).map_err(Error::refused)?,
            (_, steps) if steps.is_empty() => return Err(none()),
            (Some(step), steps) if !steps.contains(&step) => return Err(lacking(step, &steps)),
            (Some(step), _) => Self::open(&store.folder(step), world).map_err(Error::refused)?,
            (None, _) => store.newest(world, observer)?.ok_or_else(none)?,
        };
        match step {
            Some(step) if step != checkpoint.run().step => Err(lacking(step, &[checkpoint.run().step])),
            _ => Ok(checkpoint),
        }
    }
}

fn name(step: u64) -> String {
    format!("step-{step:06}")
}

fn parse_name(text: &str) -> Option<u64> {
    text.strip_prefix("step-")?.parse().ok().filter(|&step| name(step) == text)
}
