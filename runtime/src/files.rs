//! Writing files so that a crash leaves either the old one or the new one.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use crate::Result;
use crate::error::OnFile;

/// Ends the name of whatever is not complete.
pub(crate) const PARTIAL: &str = "partial";

pub(crate) fn partial(path: &Path) -> PathBuf {
    path.with_added_extension(PARTIAL)
}

/// Writes a small file under a temporary name, syncs it and renames it.
pub(crate) fn replace(path: &Path, contents: &[u8]) -> Result<()> {
    let partial = partial(path);
    let written = File::create(&partial).and_then(|mut file| file.write_all(contents).and_then(|()| file.sync_all()));
    written.and_then(|()| fs::rename(&partial, path)).inspect_err(|_| drop(fs::remove_file(&partial))).writing(path)
}

/// Makes a file, or the names in a folder, outlast a power cut.
pub(crate) fn sync(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).writing(path)
}

/// The names of the files at any depth of `folder`, relative to it and sorted.
pub(crate) fn names_in(folder: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).and_then(Iterator::collect::<std::io::Result<Vec<_>>>).reading(folder)? {
        let name = entry.file_name().display().to_string();
        if entry.file_type().reading(folder)?.is_dir() {
            names.extend(names_in(&entry.path())?.iter().map(|inner| format!("{name}/{inner}")));
        } else {
            names.push(name);
        }
    }
    names.sort();
    Ok(names)
}

/// Makes a file and its name outlast a power cut.
pub(crate) fn sync_with_name(path: &Path) -> Result<()> {
    path.ancestors().take(2).try_for_each(sync)
}

/// Renames `path` to the first of `path.label-1`, `path.label-2`, ... that is free.
pub(crate) fn move_aside(path: &Path, label: &str) -> Result<PathBuf> {
    let mut names = (1u64..).map(|n| path.with_added_extension(format!("{label}-{n}")));
    let aside = names.find(|name| !exists(name)).unwrap_or_default();
    fs::rename(path, &aside).writing(&aside)?;
    Ok(aside)
}

/// Unlike `Path::exists`, this is true of a broken link.
pub(crate) fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// The first bytes of a regular file, or none.
pub(crate) fn start_of(path: &Path) -> Vec<u8> {
    let mut start = Vec::new();
    let read = path.is_file() && File::open(path).and_then(|file| file.take(4096).read_to_end(&mut start)).is_ok();
    if read { start } else { Vec::new() }
}

/// `None` for a file that is missing or holds no JSON object.
pub(crate) fn read_object(path: &Path) -> Option<serde_json::Map<String, serde_json::Value>> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}
