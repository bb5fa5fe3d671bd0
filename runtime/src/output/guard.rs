//! Refuses a run that would write over, or move away, something that is not its own. Nothing here writes.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use primus_rt_data::{Location, TokenizerSpec};

use super::{CONFIG, HEADER, METRICS, STATUS, Status, dump};
use crate::checkpoint::Store;
use crate::config::{ModelConfig, Place};
use crate::tensor_file::TensorFile;
use crate::{Config, Error, Result, files};

/// Returns the status of the run that `output.dir` holds, unless `fresh` will move it aside.
pub(crate) fn check(config: &Config, fresh: bool) -> Result<Option<Status>> {
    let dir = config.output_dir();
    check_folder("output.dir", dir, dir)?;
    if let Some(dump) = &config.output.dump {
        check_dump(dump, dir, fresh)?;
    }
    if fresh { check_movable(config).map(|()| None) } else { check_contents(dir) }
}

fn check_contents(dir: &Path) -> Result<Option<Status>> {
    let status = serde_json::from_slice::<Status>(&start_of(&dir.join(STATUS))).ok();
    let has_config = start_of(&dir.join(CONFIG)).starts_with(HEADER.as_bytes());
    let owned =
        [(CONFIG, has_config), (STATUS, has_config || status.is_some()), (METRICS, has_config || status.is_some())];
    match owned.iter().find(|(name, is_ours)| !is_ours && files::exists(&dir.join(name))) {
        Some((name, _)) => {
            Err(refuse("output.dir", dir, &format!("its {name} is not a run's own; move that, or name another folder")))
        }
        None => check_folder("output.dir", dir, &dir.join(Store::NAME)).map(|()| status),
    }
}

fn check_dump(dump: &Path, dir: &Path, fresh: bool) -> Result<()> {
    let is_reserved = [CONFIG, STATUS, METRICS, Store::NAME].iter().any(|name| dump.starts_with(dir.join(name)));
    let stays = files::exists(dump) && !(fresh && dump.starts_with(dir));
    if is_reserved || dir.starts_with(dump) {
        Err(refuse("output.dump", dump, "the run writes something else there; name another file"))
    } else if stays && !TensorFile::has_content(&start_of(dump), dump::CONTENT) {
        Err(refuse("output.dump", dump, "it exists, and is not an earlier dump; move it, or name another file"))
    } else {
        check_folder("output.dump", dump, dump.parent().unwrap_or(dump))
    }
}

fn check_movable(config: &Config) -> Result<()> {
    let Ok(dir) = config.output_dir().canonicalize() else { return Ok(()) };
    // A prefix or a glob names no file, but the folder above it does.
    let real = |path: &PathBuf| path.ancestors().find_map(|path| path.canonicalize().ok());
    match needed_paths(config).iter().find(|path| real(path).is_some_and(|path| path.starts_with(&dir))) {
        Some(path) => {
            let problem = format!("--fresh would move {}, which the run needs; name another folder", path.display());
            Err(refuse("output.dir", config.output_dir(), &problem))
        }
        None => Ok(()),
    }
}

fn needed_paths(config: &Config) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(std::env::current_dir());
    for source in config.data.train.iter().chain(&config.data.valid) {
        if let Location::Path(path) = &source.location {
            paths.push(path.clone());
        }
    }
    if let Some(TokenizerSpec::Path(path)) = &config.data.tokenizer {
        paths.push(path.clone());
    }
    if let ModelConfig::From { place: Place::Folder(path), .. } = &config.model {
        paths.push(path.clone());
    }
    paths
}

/// Refuses `value` unless `folder` is one, or could be made.
fn check_folder(key: &str, value: &Path, folder: &Path) -> Result<()> {
    match folder.ancestors().find(|path| files::exists(path)) {
        Some(file) if !file.is_dir() => {
            Err(refuse(key, value, &format!("{} is not a folder; move it, or name another place", file.display())))
        }
        _ => Ok(()),
    }
}

/// The first bytes of a regular file, or none.
fn start_of(path: &Path) -> Vec<u8> {
    let mut start = Vec::new();
    let read = path.is_file() && File::open(path).and_then(|file| file.take(4096).read_to_end(&mut start)).is_ok();
    if read { start } else { Vec::new() }
}

fn refuse(key: &str, value: &Path, problem: &str) -> Error {
    Error::refused(format!("{key} = {value:?}: {problem}"))
}
