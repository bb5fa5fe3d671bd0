//! Finds the files that a prefix, a folder or a glob stands for.

use std::fs;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};

use crate::error::refused;
use crate::files::identity;
use crate::megatron::{Prefix, is_token_file};
use crate::{Error, Result, text};

/// The files of a source, in sorted order.
pub(crate) enum Found {
    Tokens(Vec<Prefix>),
    Text(Vec<PathBuf>),
}

/// What a source stands for. Token files come before anything else of the same name, folder or glob.
pub(crate) fn find(path: &Path) -> Result<Found> {
    let prefix = Prefix::new(path);
    let names_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/");
    if !names_folder && (prefix.idx().is_file() || (prefix.bin().is_file() && !path.is_dir())) {
        return Ok(Found::Tokens(vec![prefix]));
    }
    let (prefixes, others) = expand(path)?;
    if prefixes.is_empty() {
        return Ok(Found::Text(others));
    }
    if let Some(example) = others.first() {
        let (path, count, example) = (path.display(), others.len(), example.display());
        tracing::warn!("{path} holds token files, so its other files ({count}, such as {example}) are left out");
    }
    Ok(Found::Tokens(prefixes))
}

/// The text that an input of `prepare` stands for. Earlier outputs among it are left out.
pub(crate) fn find_text(path: &Path) -> Result<Vec<PathBuf>> {
    let (_, others) = expand(path)?;
    if others.is_empty() {
        return Err(refused!("{} is already tokenised; give it to data.train as it is", path.display()));
    }
    Ok(others)
}

/// The token files and the other files of a file, folder or glob. There is at least one of either.
fn expand(path: &Path) -> Result<(Vec<Prefix>, Vec<PathBuf>)> {
    let mut files = Vec::new();
    for entry in if path.exists() { vec![path.into()] } else { matches(path)? } {
        collect(entry, &mut files)?;
    }
    if files.is_empty() {
        let fault = if path.is_dir() { "the folder has no files" } else { "no such file, folder or .bin/.idx prefix" };
        return Err(refused!("{}: {fault}; check the path", path.display()));
    }
    files.sort();
    files.dedup();
    let (token_files, mut others): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| is_token_file(file));
    let has_index = |file: &Path| token_files.binary_search(&file.with_extension("idx")).is_ok();
    others.retain(|file| !(file.extension() == Some("json".as_ref()) && has_index(file)));
    // A data set from the hub comes with a card that describes it.
    if path.is_dir() && others.iter().any(|file| text::has_rows(file)) {
        others.retain(|file| !file.file_name().is_some_and(|name| name.eq_ignore_ascii_case("README.md")));
    }
    let mut prefixes: Vec<Prefix> = token_files.iter().map(|file| Prefix::new(file)).collect();
    prefixes.sort_by_cached_key(Prefix::idx);
    prefixes.dedup();
    Ok((prefixes, others))
}

/// Adds a file, or the visible files at any depth of a folder.
fn collect(path: PathBuf, files: &mut Vec<PathBuf>) -> Result<()> {
    let unreadable = |cause| Error::reading(&path, cause);
    if !fs::metadata(&path).map_err(unreadable)?.is_dir() {
        files.push(path);
        return Ok(());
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

/// The matches of a glob, or else of the same glob over prefixes. As in a shell, wildcards skip hidden names.
fn matches(path: &Path) -> Result<Vec<PathBuf>> {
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
