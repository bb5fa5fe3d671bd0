//! Writing files so that a crash leaves either the old one or the new one.

use std::fs::{self, File};
use std::io::Write;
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
    File::create(&partial).and_then(|mut file| file.write_all(contents).and(file.sync_all())).writing(&partial)?;
    fs::rename(&partial, path).writing(path)
}

/// Makes a file, or the names in a folder, outlast a power cut.
pub(crate) fn sync(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).writing(path)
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
