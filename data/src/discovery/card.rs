//! A data set's card: the YAML at the top of its `README.md`, whose `configs` list the files of each split.

use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use yaml_rust2::{Yaml, YamlLoader};

use super::split::Splits;
use crate::error::refused;
use crate::files::read_start;
use crate::{Error, Result};

const FILE: &str = "README.md";
const MAX_BYTES: u64 = 16 << 20;

pub(super) struct Card(Yaml);

impl Card {
    /// The card of `folder`, if its `README.md` starts with YAML that describes a data set.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE);
        if !path.is_file() {
            return Ok(None);
        }
        let bytes = read_start(&path, MAX_BYTES).map_err(|cause| Error::reading(&path, cause))?;
        let text = String::from_utf8_lossy(&bytes);
        let Some((yaml, _)) = text.trim_start().strip_prefix("---").and_then(|rest| rest.split_once("\n---")) else {
            return Ok(None);
        };
        let keys = ["configs:", "dataset_info:", "task_categories:", "size_categories:", "pretty_name:", "license:"];
        if !yaml.lines().any(|line| keys.iter().any(|key| line.starts_with(key))) {
            return Ok(None);
        }
        let documents = YamlLoader::load_from_str(yaml).map_err(|cause| {
            refused!("{}: its YAML is not valid ({cause}); mend it, or name the data files by a glob", path.display())
        })?;
        Ok(documents.into_iter().next().map(Self))
    }

    /// The splits of the default config, or of the only config that has any of `files`: a download may be partial.
    /// `None` if the card lists none of them.
    pub fn splits(&self, folder: &Path, files: &[PathBuf]) -> Result<Option<Splits>> {
        let configs = one_or_many(&self.0["configs"]).iter().map(|config| (config, splits_of(config, folder, files)));
        let mut present: Vec<_> = configs.filter(|(_, splits)| !splits.is_empty()).collect();
        if let Some(default) = present.iter().position(|(config, _)| is_default(config)) {
            return Ok(Some(present.swap_remove(default).1));
        }
        if present.len() > 1 {
            let names: Vec<&str> = present.iter().take(20).map(|(config, _)| name_of(config)).collect();
            return Err(refused!(
                "{} lists {} configs and no default, among them {names:?}; name the folder of one, or a glob of its files",
                folder.join(FILE).display(),
                present.len()
            ));
        }
        Ok(present.pop().map(|(_, splits)| splits))
    }
}

fn name_of(config: &Yaml) -> &str {
    config["config_name"].as_str().unwrap_or_default()
}

fn is_default(config: &Yaml) -> bool {
    name_of(config) == "default" || config["default"].as_bool() == Some(true)
}

/// A config's `data_files` are globs, relative to its `data_dir`: for the train split, or as `{split, path}` entries.
fn splits_of(config: &Yaml, folder: &Path, files: &[PathBuf]) -> Splits {
    let base = folder.join(config["data_dir"].as_str().unwrap_or_default());
    let inside: Vec<PathBuf> = files.iter().filter(|file| file.starts_with(&base)).cloned().collect();
    let entries = one_or_many(&config["data_files"]);
    if entries.is_empty() && !inside.is_empty() {
        return Splits::by_names(&base, &inside);
    }
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    let mut splits = Splits::default();
    for entry in entries {
        let split = entry["split"].as_str().unwrap_or("train");
        let globs = one_or_many(if entry.is_hash() { &entry["path"] } else { entry });
        for pattern in globs.iter().filter_map(Yaml::as_str).filter_map(pattern) {
            let matches =
                |file: &&PathBuf| pattern.matches_path_with(file.strip_prefix(&base).unwrap_or(file), options);
            inside.iter().filter(matches).for_each(|file| splits.add(split, file.clone()));
        }
    }
    splits
}

/// A card's glob. Older cards write `**.parquet` for `**/*.parquet`.
fn pattern(glob: &str) -> Option<Pattern> {
    let glob = glob.trim_start_matches("./");
    Pattern::new(glob).or_else(|_| Pattern::new(&glob.replace("**", "**/*"))).ok()
}

/// The items of a list, or a single value as a list of one.
fn one_or_many(value: &Yaml) -> &[Yaml] {
    match value {
        Yaml::Array(items) => items,
        Yaml::BadValue | Yaml::Null => &[],
        _ => std::slice::from_ref(value),
    }
}
