//! The entries of `data.train` and `data.valid`, with the files that they stand for.

use std::collections::HashSet;
use std::path::PathBuf;

use crate::discovery::{self, Found, Split};
use crate::error::refused;
use crate::megatron::Prefix;
use crate::{Location, Result, Source, files};

/// A source with the key that names it, and its files unless it is mock.
pub(super) struct Entry<'a> {
    key: &'a str,
    pub location: &'a Location,
    pub found: Option<Found>,
}

impl<'a> Entry<'a> {
    /// The entries of the config's `key`. Of a data set's folder, each takes the files of `split`.
    pub fn find_all(key: &'a str, sources: &'a [Source], split: Split) -> Result<Vec<Self>> {
        let entry = |Source { location, .. }: &'a Source| {
            let found = match location {
                Location::Mock => None,
                Location::Path(path) => Some(discovery::find(path, split).map_err(|error| refused!("{key}: {error}"))?),
            };
            Ok(Self { key, location, found })
        };
        sources.iter().map(entry).collect()
    }

    pub fn prefixes(&self) -> &[Prefix] {
        if let Some(Found::Tokens(prefixes)) = &self.found { prefixes } else { &[] }
    }

    pub fn is_text(&self) -> bool {
        matches!(self.found, Some(Found::Text(_)))
    }

    fn files(&self) -> Vec<PathBuf> {
        match &self.found {
            Some(Found::Text(files)) => files.clone(),
            _ => self.prefixes().iter().map(Prefix::bin).collect(),
        }
    }

    /// The identity of the folder that the entry names, if it names one.
    fn folder(&self) -> Option<[u64; 2]> {
        match self.location {
            Location::Path(path) if path.is_dir() => files::identity(path),
            _ => None,
        }
    }
}

impl std::fmt::Display for Entry<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} = \"{}\"", self.key, self.location)
    }
}

/// Looks for validation files that are also trained on. Whoever gives one folder for both expects it to have splits,
/// so that is refused. Files that the user picked get a warning.
pub(super) fn check_held_out(train: &[Entry], valid: &[Entry]) -> Result<()> {
    if valid.is_empty() {
        return Ok(());
    }
    let trained: HashSet<_> = train.iter().flat_map(Entry::files).filter_map(|path| files::identity(&path)).collect();
    let is_trained = |path: &PathBuf| files::identity(path).is_some_and(|file| trained.contains(&file));
    for entry in valid {
        let Some(path) = entry.files().into_iter().find(is_trained) else { continue };
        if entry.folder().is_some_and(|folder| train.iter().any(|other| other.folder() == Some(folder))) {
            return Err(refused!(
                "{entry}: the folder is also in data.train, and has no validation split; hold out a share of it with \
                 data.split = [99, 1] in place of data.valid, or name the validation files"
            ));
        }
        tracing::warn!(
            "{} is in both data.train and data.valid, so the validation loss is not held out",
            path.display()
        );
    }
    Ok(())
}
