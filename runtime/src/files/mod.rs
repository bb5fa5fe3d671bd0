//! File operations, chiefly atomic writes: a crash leaves either the old file or the new one.

mod tensor_file;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

pub use self::tensor_file::{TensorFile, stored_bytes};
use crate::Result;
use crate::error::OnFile;

/// The extension of a file or folder that is still being written.
pub(crate) const PARTIAL: &str = "partial";

/// The temporary path at which `path` is written before it is renamed.
pub fn partial(path: &Path) -> PathBuf {
    path.with_added_extension(PARTIAL)
}

/// Writes a small file under a temporary name, syncs it and renames it.
pub fn replace(path: &Path, contents: &[u8]) -> Result<()> {
    let partial = partial(path);
    let written = File::create(&partial).and_then(|mut file| file.write_all(contents).and_then(|()| file.sync_all()));
    written.and_then(|()| fs::rename(&partial, path)).inspect_err(|_| drop(fs::remove_file(&partial))).writing(path)
}

/// Flushes a file, or the names in a folder, to the disk (`fsync`).
pub fn sync(path: &Path) -> Result<()> {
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

/// Flushes a file, and its name in its folder, to the disk.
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

/// Whether anything is at `path`. Unlike `Path::exists`, this is true of a broken link.
pub fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// The first 4 KiB of a regular file, or no bytes if it cannot be read.
pub fn start_of(path: &Path) -> Vec<u8> {
    let mut start = Vec::new();
    let read = path.is_file() && File::open(path).and_then(|file| file.take(4096).read_to_end(&mut start)).is_ok();
    if read { start } else { Vec::new() }
}
