//! Lists folders and expands globs.

use std::fs;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};

use crate::error::refused;
use crate::files::identity;
use crate::{Error, Result};

/// The visible files at any depth of a folder, in sorted order. A file lists itself.
pub(super) fn list(path: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    collect(path.into(), &mut files)?;
    files.sort();
    Ok(files)
}

fn collect(path: PathBuf, files: &mut Vec<PathBuf>) -> Result<()> {
    let unreadable = |cause| Error::reading(&path, cause);
    if !fs::metadata(&path).map_err(unreadable)?.is_dir() {
        files.push(path);
        return Ok(());
    }
    if let Some(format) = table_format(&path) {
        return Err(refused!(
            "{} belongs to {format} table, whose files also hold rows that were deleted or replaced; write its \
             present rows out as plain Parquet, or name the files to read by a glob such as \"table/*.parquet\"",
            path.display()
        ));
    }
    if path.is_symlink() && path.ancestors().skip(1).any(|above| identity(above) == identity(&path)) {
        return Err(refused!("{} is a link to a folder that it lies in; remove the link", path.display()));
    }
    for entry in fs::read_dir(&path).and_then(Iterator::collect::<std::io::Result<Vec<_>>>).map_err(unreadable)? {
        if !entry.file_name().as_encoded_bytes().starts_with(b".") {
            collect(entry.path(), files)?;
        }
    }
    Ok(())
}

/// The kind of table whose log `folder` is or holds. Only that log says which of the table's rows still count.
fn table_format(folder: &Path) -> Option<&'static str> {
    let is_snapshot = |entry: fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        name.starts_with("snap-") && name.ends_with(".avro")
    };
    if folder.ends_with("_delta_log") {
        Some("a Delta Lake")
    } else if folder.join(".hoodie").is_dir() {
        Some("a Hudi")
    } else if folder.ends_with("metadata") && fs::read_dir(folder).into_iter().flatten().flatten().any(is_snapshot) {
        Some("an Iceberg")
    } else {
        None
    }
}

/// The matches of a glob, or else of the same glob over prefixes. As in a shell, wildcards skip hidden names.
pub(super) fn matches(path: &Path) -> Result<Vec<PathBuf>> {
    // The part that exists is taken literally: the config may lie in a folder such as "runs [old]".
    let base = path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(Path::new(""));
    let rest = path.strip_prefix(base).unwrap_or(path).to_string_lossy();
    // The glob crate drops "." from what it returns, so the base must have none.
    let base = &std::path::absolute(Path::new(".").join(base)).map_err(|cause| Error::reading(path, cause))?;
    let invalid = |cause| refused!("{}: no such file, and not a valid glob ({cause}); check the path", path.display());
    let visible = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let mut found = Vec::new();
    for rest in [rest.to_string(), format!("{rest}.idx")] {
        let pattern = Pattern::new(&rest).map_err(invalid)?;
        let whole = Path::new(&Pattern::escape(&base.to_string_lossy())).join(&rest);
        for entry in glob::glob(&whole.to_string_lossy()).map_err(invalid)? {
            let entry = entry.map_err(|failure| Error::reading(failure.path(), failure.error()))?;
            if pattern.matches_path_with(entry.strip_prefix(base).unwrap_or(&entry), visible) {
                found.push(entry);
            }
        }
        if !found.is_empty() {
            break;
        }
    }
    Ok(found)
}
