//! Tells a data set's train, validation and test files apart by their names, with the words that the `datasets`
//! library knows.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::Result;
use crate::error::refused;
use crate::format::lowercase_name;

/// A data set's split: train, validation or test.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Split {
    Train,
    Validation,
    Test,
}

impl Split {
    fn name(self) -> &'static str {
        match self {
            Self::Train => "train",
            Self::Validation => "validation",
            Self::Test => "test",
        }
    }

    fn of_word(word: &str) -> Option<Self> {
        match word {
            "train" | "training" => Some(Self::Train),
            "validation" | "valid" | "dev" | "val" => Some(Self::Validation),
            "test" | "testing" | "eval" | "evaluation" => Some(Self::Test),
            _ => None,
        }
    }

    /// The split that a word of `name` stands for. The last such word counts, as in `pre-training_test.jsonl`.
    fn of_name(name: &str) -> Option<Self> {
        let name = name.to_lowercase();
        // Spark and pyarrow write a partition column as a folder such as `split=train`.
        if let Some((column, value)) = name.split_once('=') {
            let holds_splits = column.contains("split") || column.ends_with("set") || column == "partition";
            return Self::of_name(value).filter(|_| holds_splits);
        }
        name.rsplit(|c: char| c.is_ascii_digit() || "-._ ".contains(c)).find_map(Self::of_word)
    }
}

/// A folder's files by the name of their split. Files that belong to none have the empty name.
#[derive(Default)]
pub(super) struct Splits(BTreeMap<String, Vec<PathBuf>>);

impl Splits {
    /// Groups `files` by the first naming scheme that tells any of them apart.
    pub fn by_names(folder: &Path, files: &[PathBuf]) -> Self {
        let group = |split_of: fn(&Path) -> Option<String>| {
            let mut splits = Self::default();
            for file in files {
                let name = split_of(file.strip_prefix(folder).unwrap_or(file));
                splits.add(&name.unwrap_or_default(), file.clone());
            }
            splits
        };
        let mut schemes = [hub_shard_split, folder_split, file_split].into_iter().map(group);
        let found =
            schemes.find(|splits| splits.0.len() > 1 && splits.names().any(|name| Split::of_name(name).is_some()));
        found.unwrap_or_else(|| Self(BTreeMap::from([(String::new(), files.to_vec())])))
    }

    pub fn add(&mut self, split: &str, file: PathBuf) {
        self.0.entry(split.into()).or_default().push(file);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_several(&self) -> bool {
        self.0.len() > 1
    }

    /// Whether the names clearly mark splits: there is a train split and another, and most files belong to a split.
    pub fn are_evident(&self) -> bool {
        let unassigned = self.0.get("").map_or(0, Vec::len);
        let all: usize = self.0.values().map(Vec::len).sum();
        self.names().count() > 1 && !self.names_of(Split::Train).is_empty() && 2 * unassigned < all
    }

    /// The files of the `wanted` split, in sorted order. A folder with only one split gives that, whatever its name.
    pub fn take(mut self, wanted: Split, folder: &Path) -> Result<Vec<PathBuf>> {
        let is_held_out = |name: &str| Split::of_name(name).is_some();
        let mut files = match &self.names_of(wanted)[..] {
            _ if !self.has_several() => self.0.into_values().flatten().collect(),
            [name] => self.0.remove(name).unwrap_or_default(),
            // Without a train split, all that is not held out is training data.
            [] if wanted == Split::Train && !self.0.keys().all(|name| is_held_out(name)) => {
                self.0.into_iter().filter(|(name, _)| !is_held_out(name)).flat_map(|(_, files)| files).collect()
            }
            names => return Err(self.ambiguous(wanted, names.len(), folder)),
        };
        files.sort();
        files.dedup();
        Ok(files)
    }

    fn names(&self) -> impl Iterator<Item = &String> {
        self.0.keys().filter(|name| !name.is_empty())
    }

    /// The splits that could be `wanted`: the one with just that name, or else those such as `train_sft`.
    fn names_of(&self, wanted: Split) -> Vec<String> {
        if self.0.contains_key(wanted.name()) {
            return vec![wanted.name().into()];
        }
        self.names().filter(|name| Split::of_name(name) == Some(wanted)).cloned().collect()
    }

    fn ambiguous(&self, wanted: Split, candidates: usize, folder: &Path) -> crate::Error {
        let describe = |name: &String| format!("{name} ({})", self.0[name][0].display());
        refused!(
            "{} has {} {} split; name the files to read, or a glob of them. Its splits, each with its first file: {}",
            folder.display(),
            if candidates == 0 { "no" } else { "more than one" },
            wanted.name(),
            self.names().map(describe).collect::<Vec<_>>().join(", ")
        )
    }
}

/// The split in a name such as `data/train_sft-00000-of-00003.parquet`, which `push_to_hub` writes.
fn hub_shard_split(file: &Path) -> Option<String> {
    let name = lowercase_name(file);
    let (split, number) = name.split_once("-of-")?.0.rsplit_once('-')?;
    let is_number = number.len() == 5 && number.bytes().all(|byte| byte.is_ascii_digit());
    let is_word = split.chars().all(|c| c.is_alphanumeric() || "_.".contains(c));
    let is_in_data = file.parent() == Some(Path::new("data"));
    (is_number && is_word && is_in_data).then(|| split.into())
}

/// The split that the innermost of a file's folders names.
fn folder_split(file: &Path) -> Option<String> {
    let split = file.parent()?.iter().rev().find_map(|name| Split::of_name(&name.to_string_lossy()))?;
    Some(split.name().into())
}

fn file_split(file: &Path) -> Option<String> {
    Some(Split::of_name(&lowercase_name(file))?.name().into())
}
