//! JSON files of a model folder, read key by key so that an error names its key.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Error, Result};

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
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.keys.get(key).map(|value| T::deserialize(value).map_err(|cause| self.refuse(key, cause))).transpose()
    }

    /// The value of `key`, or `default` if it is absent. Only a `T` that is an `Option` may be null.
    pub fn get_or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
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
