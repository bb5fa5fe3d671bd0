//! JSON files of a model folder, read key by key so that an error names its key.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Error, Result};

/// A type that a key can have, and what to call it in a message.
pub(super) trait Setting: DeserializeOwned {
    const WANTED: &str;
}

macro_rules! settings {
    ($($type:ty => $wanted:literal,)*) => { $(impl Setting for $type { const WANTED: &str = $wanted; })* };
}

settings! {
    usize => "a whole number that is not negative, with no point or quotes",
    isize => "a whole number, with no point or quotes",
    f64 => "a number, with no quotes",
    bool => "true or false",
    String => "a name in quotes",
    BTreeMap<String, PathBuf> => "an object from tensor names to file names",
}

impl<T: Setting> Setting for Option<T> {
    const WANTED: &str = T::WANTED;
}

pub(super) struct Config {
    pub path: PathBuf,
    keys: Map<String, Value>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let text = fs::read_to_string(path).map_err(|cause| {
            Error::file(path, format!("{cause}; give a folder with a UTF-8 config.json and .safetensors weights"))
        })?;
        let keys = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|cause| Error::file(path, format!("not a JSON object ({cause}); repair it or fetch it again")))?;
        Ok(Self { path: path.to_owned(), keys })
    }

    /// The value of `key`, or `None` if it is absent.
    pub fn get<T: Setting>(&self, key: &str) -> Result<Option<T>> {
        let value = self.keys.get(key).map(T::deserialize).transpose();
        value.map_err(|_| self.refuse(key, format!("use {}", T::WANTED)))
    }

    /// The value of `key`, or `default` if it is absent. Only a `T` that is an `Option` may be null.
    pub fn get_or<T: Setting>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    /// Refuses a switch that changes the mathematics in a way that is not implemented, unless it is absent or `off`.
    pub fn require(&self, key: &str, off: &[Value]) -> Result<()> {
        match self.keys.get(key) {
            Some(value) if !off.contains(value) => {
                Err(self.refuse(key, format!("not implemented; only models with {key} = {} can be read", off[0])))
            }
            _ => Ok(()),
        }
    }

    pub fn refuse(&self, key: &str, problem: impl Display) -> Error {
        match self.keys.get(key) {
            Some(value) => Error::file(&self.path, format!("{key} = {:.200}: {problem}", value.to_string())),
            None => Error::file(&self.path, format!("{key} is not set: {problem}")),
        }
    }
}
