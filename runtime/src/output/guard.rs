//! Refuses a run that would overwrite, or move away, something that is not its own. These checks leave no file behind.

use std::fs;
use std::path::{Path, PathBuf};

use primus_rt_data::{Location, TokenizerSpec};
use serde::{Deserialize, Serialize};

use super::lock::{LEASE, StaleLocks};
use super::{CONFIG, HEADER, METRICS, STATUS, Status, dump, read_status};
use crate::checkpoint::Store;
use crate::config::{ModelConfig, ModelLocation};
use crate::files::{TensorFile, start_of};
use crate::{Config, Error, Observer, Result, files, host};

/// The state in which a job found `output.dir`.
#[derive(Serialize, Deserialize)]
pub(crate) struct FolderState {
    /// The status of the run in the folder, unless that run is to be moved aside.
    pub status: Option<Status>,
    pub moves_aside: bool,
    pub(super) stale_locks: StaleLocks,
    /// The steps that have a checkpoint.
    pub(super) steps: Option<Vec<u64>>,
}

impl FolderState {
    /// The last step that the run saved, if its checkpoint is gone and no later one exists.
    pub fn lost_step(&self) -> Option<u64> {
        self.status?.saved().filter(|saved| self.steps.iter().flatten().all(|step| step < saved))
    }
}

pub(crate) fn check(config: &Config, fresh: bool, observer: &mut dyn Observer) -> Result<FolderState> {
    let dir = config.output_dir();
    check_folder("output.dir", dir, dir)?;
    check_outside_data(config)?;
    let stale_locks =
        StaleLocks::find(dir, LEASE, observer).map_err(|error| refuse("output.dir", dir, &error.to_string()))?;
    let steps = Store::of_run(dir).steps().ok();
    let holds_a_run = has_config(dir) || read_status(dir).is_some() || steps.iter().flatten().next().is_some();
    let moves_aside = fresh && holds_a_run;
    config.output.dumps().try_for_each(|(key, dump)| check_dump(key, dump, dir, moves_aside))?;
    if let Some(dump) = config.output.dump.as_ref().filter(|_| config.output.dump == config.output.dump_activations) {
        return Err(refuse("output.dump", dump, "output.dump_activations names it too; name another file"));
    }
    let status = if moves_aside { check_movable(config).map(|()| None) } else { check_contents(dir) }?;
    Ok(FolderState { status, moves_aside, stale_locks, steps })
}

/// Refuses a folder in which this rank could not save, before any work that the first save would lose.
pub(crate) fn check_writable(config: &Config, found: &FolderState, rank: usize) -> Result<()> {
    let dir = config.output_dir();
    let store = dir.join(Store::NAME);
    let folders = if found.moves_aside { &[dir][..] } else { &[dir, &store] };
    for folder in folders.iter().filter_map(|folder| nearest_real(folder)) {
        // Only an attempt is sure: permission bits say nothing of quotas, or of a server's own rules.
        let probe = folder.join(format!(".write-test-{}-{}-{rank}", host::name(), std::process::id()));
        fs::create_dir_all(&probe).and_then(|()| fs::remove_dir(&probe)).map_err(|cause| {
            let problem = format!("{} cannot write in {}: {cause}", host::name(), folder.display());
            refuse(
                "output.dir",
                dir,
                &format!("{problem}; check its permissions and free space, or name another folder"),
            )
        })?;
    }
    Ok(())
}

fn has_config(dir: &Path) -> bool {
    start_of(&dir.join(CONFIG)).starts_with(HEADER.as_bytes())
}

/// Refuses an `output.dir` inside a data folder, where the next start would take the run's files for data.
fn check_outside_data(config: &Config) -> Result<()> {
    let dir = config.output_dir();
    let holds_output = |source: &&PathBuf| {
        source.canonicalize().is_ok_and(|source| nearest_real(dir).is_some_and(|dir| dir.starts_with(source)))
    };
    source_paths(config).find(holds_output).map_or(Ok(()), |source| {
        let problem =
            format!("it lies in {}, whose files are read as data; name a folder outside it", source.display());
        Err(refuse("output.dir", dir, &problem))
    })
}

fn check_contents(dir: &Path) -> Result<Option<Status>> {
    let status = read_status(dir);
    let has_config = has_config(dir);
    let is_run = has_config || status.is_some();
    let owned = [(CONFIG, has_config), (STATUS, is_run), (METRICS, is_run)];
    match owned.iter().find(|(name, is_ours)| !is_ours && files::exists(&dir.join(name))) {
        Some((name, _)) => {
            Err(refuse("output.dir", dir, &format!("its {name} is not a run's own; move that, or name another folder")))
        }
        None => check_folder("output.dir", dir, &dir.join(Store::NAME)).map(|()| status),
    }
}

fn check_dump(key: &str, dump: &Path, dir: &Path, moves_aside: bool) -> Result<()> {
    let is_reserved = [CONFIG, STATUS, METRICS, Store::NAME].iter().any(|name| dump.starts_with(dir.join(name)));
    let stays = files::exists(dump) && !(moves_aside && dump.starts_with(dir));
    if is_reserved || dir.starts_with(dump) {
        Err(refuse(key, dump, "the run writes something else there; name another file"))
    } else if stays && !TensorFile::has_content(&start_of(dump), dump::CONTENT) {
        Err(refuse(key, dump, "it exists, and is not an earlier dump; move it, or name another file"))
    } else {
        check_folder(key, dump, dump.parent().unwrap_or(dump))
    }
}

fn check_movable(config: &Config) -> Result<()> {
    let Ok(dir) = config.output_dir().canonicalize() else { return Ok(()) };
    let mut entries = dir.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    if let Some(run) = entries.find(|entry| read_status(entry).is_some()) {
        let problem = format!("--fresh would move another run, {}; name another folder", run.display());
        return Err(refuse("output.dir", config.output_dir(), &problem));
    }
    match needed_paths(config).iter().find(|path| nearest_real(path).is_some_and(|path| path.starts_with(&dir))) {
        Some(path) => {
            let problem = format!("--fresh would move {}, which the run needs; name another folder", path.display());
            Err(refuse("output.dir", config.output_dir(), &problem))
        }
        None => Ok(()),
    }
}

fn needed_paths(config: &Config) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(std::env::current_dir());
    paths.extend(source_paths(config).cloned());
    if let Some(TokenizerSpec::Path(path)) = &config.data.tokenizer {
        paths.push(path.clone());
    }
    if let ModelConfig::From { place: ModelLocation::Folder(path), .. } = &config.model {
        paths.push(path.clone());
    }
    paths
}

fn source_paths(config: &Config) -> impl Iterator<Item = &PathBuf> {
    config.data.train.iter().chain(&config.data.valid).filter_map(|source| match &source.location {
        Location::Path(path) => Some(path),
        _ => None,
    })
}

/// The canonical form of `path` or, if it does not exist (as for a prefix or a glob), of its nearest ancestor that
/// does.
fn nearest_real(path: &Path) -> Option<PathBuf> {
    path.ancestors().find_map(|path| path.canonicalize().ok())
}

/// Refuses the `value` of `key` unless `folder` is a folder, or could be made one.
fn check_folder(key: &str, value: &Path, folder: &Path) -> Result<()> {
    match folder.ancestors().find(|path| files::exists(path)) {
        Some(file) if !file.is_dir() => {
            Err(refuse(key, value, &format!("{} is not a folder; move it, or name another place", file.display())))
        }
        _ => Ok(()),
    }
}

fn refuse(key: &str, value: &Path, problem: &str) -> Error {
    Error::refused(format!("{key} = {value:?}: {problem}"))
}
