//! Finds the files that a prefix, a folder or a glob stands for.
//!
//! A folder may be a data set as the Hugging Face hub, Spark or pyarrow leave it. Such a folder stands for the data
//! files of one split, and not for its licence, scripts or other splits.

mod card;
mod dataset;
mod split;
#[cfg(test)]
mod tests;
mod walk;

use std::path::{Path, PathBuf};

pub(crate) use split::Split;

use crate::Result;
use crate::error::refused;
use crate::megatron::{Prefix, is_token_file};

/// The files of a source, in sorted order.
pub(crate) enum Found {
    Tokens(Vec<Prefix>),
    Text(Vec<PathBuf>),
}

/// The files of a source. Token files come before anything else of the same name, folder or glob.
pub(crate) fn find(path: &Path, split: Split) -> Result<Found> {
    let prefix = Prefix::new(path);
    let names_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/");
    if !names_folder && (prefix.idx().is_file() || (prefix.bin().is_file() && !path.is_dir())) {
        return Ok(Found::Tokens(vec![prefix]));
    }
    let listing = Listing::of(path)?;
    if listing.indexes.is_empty() {
        return listing.select_text(split).map(Found::Text);
    }
    if let Some(example) = listing.others.iter().find(|file| !dataset::is_metadata(file)) {
        let path = path.display();
        tracing::warn!("{path} holds token files, so its other files, such as {}, are left out", example.display());
    }
    let indexes = listing.select(&listing.indexes, |folder, files| dataset::select_tokens(folder, files, split))?;
    Ok(Found::Tokens(indexes.iter().map(|index| Prefix::new(index)).collect()))
}

/// The training text that an input of `prepare` stands for. Earlier outputs among it are left out.
pub(crate) fn find_text(path: &Path) -> Result<Vec<PathBuf>> {
    let listing = Listing::of(path)?;
    if listing.others.is_empty() {
        return Err(refused!("{} is already tokenized; give it to data.train as it is", path.display()));
    }
    listing.select_text(Split::Train)
}

/// Every visible file under a path or a glob, in sorted order. There is at least one.
struct Listing {
    /// The folders that the path names or the glob matches.
    folders: Vec<PathBuf>,
    /// The `.idx` of each pair of token files.
    indexes: Vec<PathBuf>,
    /// The files that belong to no such pair.
    others: Vec<PathBuf>,
}

impl Listing {
    fn of(path: &Path) -> Result<Self> {
        let mut entries = if path.exists() { vec![path.into()] } else { walk::matches(path)? };
        let mut files = entries.iter().map(|entry| walk::list(entry)).collect::<Result<Vec<_>>>()?.concat();
        if files.is_empty() {
            let fault =
                if path.is_dir() { "the folder has no files" } else { "no such file, folder or .bin/.idx prefix" };
            return Err(refused!("{}: {fault}; check the path", path.display()));
        }
        files.sort();
        files.dedup();
        let (token_files, mut others): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| is_token_file(file));
        let mut indexes: Vec<PathBuf> = token_files.iter().map(|file| Prefix::new(file).idx()).collect();
        indexes.sort();
        indexes.dedup();
        let has_index = |file: &Path| indexes.binary_search(&file.with_extension("idx")).is_ok();
        let is_companion = |file: &Path| file.extension().is_some_and(|end| end == "json" || end == "targets");
        others.retain(|file| !(is_companion(file) && has_index(file)));
        // A glob with `**` matches the files inside its folders too, so it asks for each by name.
        let is_recursive = path.iter().any(|part| part == "**");
        entries.retain(|entry| entry.is_dir() && !is_recursive);
        Ok(Self { folders: entries, indexes, others })
    }

    fn select_text(&self, split: Split) -> Result<Vec<PathBuf>> {
        let files = self.select(&self.others, |folder, files| dataset::select_text(folder, files, split))?;
        Ok(dataset::without_metadata(files))
    }

    /// Lets `choose` pick among those of `files` that lie in each folder. Files that a glob matched itself all stay.
    fn select(
        &self,
        files: &[PathBuf],
        choose: impl Fn(&Path, &[PathBuf]) -> Result<Vec<PathBuf>>,
    ) -> Result<Vec<PathBuf>> {
        let mut folders: Vec<&PathBuf> = self.folders.iter().collect();
        folders.sort();
        let mut selected = Vec::new();
        let mut rest = files;
        for folder in folders {
            // Paths sort by component, so a folder's files lie together.
            let (before, from_folder) = rest.split_at(rest.partition_point(|file| file < folder));
            let (inside, after) = from_folder.split_at(from_folder.partition_point(|file| file.starts_with(folder)));
            selected.extend_from_slice(before);
            selected.extend(choose(folder, inside)?);
            rest = after;
        }
        selected.extend_from_slice(rest);
        Ok(selected)
    }
}
