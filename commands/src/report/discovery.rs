//! Finding the runs that the command line names, and naming them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use primus_rt_runtime::output::METRICS;
use primus_rt_runtime::{Error, Result};

/// How many folders deep runs are looked for.
const MAX_DEPTH: usize = 3;

/// The runs that `dirs` stand for, each once. A folder that is no run stands for the runs below it.
pub(super) fn find_runs(dirs: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut runs = Vec::new();
    for dir in dirs {
        let found = runs_in(dir, MAX_DEPTH);
        if found.is_empty() {
            return Err(Error::refused(format!(
                "there is no {}, and no run below that folder; name a run's output.dir, or a folder of runs",
                dir.join(METRICS).display()
            )));
        }
        runs.extend(found);
    }
    let mut seen = BTreeSet::new();
    runs.retain(|run| seen.insert(run.canonicalize().unwrap_or(run.clone())));
    Ok(runs)
}

fn runs_in(dir: &Path, depth: usize) -> Vec<PathBuf> {
    if dir.join(METRICS).exists() {
        return vec![dir.into()];
    }
    let entries = fs::read_dir(dir).into_iter().flatten().flatten().filter(|_| depth > 0);
    let mut names: Vec<_> = entries.map(|entry| entry.file_name()).collect();
    names.retain(|name| !is_left_out(&name.to_string_lossy()));
    names.sort_by_cached_key(|name| natural_order(&name.to_string_lossy()));
    names.iter().flat_map(|name| runs_in(&dir.join(name), depth - 1)).collect()
}

/// Whether a folder is hidden, or is a run that `--fresh` has moved aside.
fn is_left_out(name: &str) -> bool {
    name.starts_with('.') || name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '-').ends_with(".old")
}

/// A key under which `layers-8` sorts before `layers-12`.
fn natural_order(name: &str) -> Vec<(usize, Vec<u8>)> {
    let parts = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit());
    parts.map(|part| (if part[0].is_ascii_digit() { part.len() } else { usize::MAX }, part.to_vec())).collect()
}

/// The runs' names: their folders' own names if those tell them apart, or else their paths.
pub(super) fn names(dirs: &[PathBuf]) -> Vec<String> {
    let own_name = |dir: &PathBuf| Some(std::path::absolute(dir).ok()?.file_name()?.display().to_string());
    let own: Vec<_> = dirs.iter().filter_map(own_name).collect();
    let are_distinct = BTreeSet::from_iter(&own).len() == dirs.len();
    if are_distinct { own } else { dirs.iter().map(|dir| dir.display().to_string()).collect() }
}
