//! A free-form table of the config.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{Error, Result};

/// The `[custom]` table of `run.toml`. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Options {
    key: Arc<str>,
    values: Arc<Map<String, Value>>,
}

impl Options {
    /// Wraps the `values` of the config's table `key`.
    pub(super) fn new(key: &str, values: Map<String, Value>) -> Self {
        Self { key: key.into(), values: Arc::new(values) }
    }

    /// The table's name in the config, for error messages.
    pub(super) fn key(&self) -> &str {
        &self.key
    }

    /// The value under a dotted key, as anything that serde reads: a number, a string, a list, a struct.
    ///
    /// A value of another type is a refusal that names the key. Dates read as strings.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let mut names = key.split('.');
        let outer = names.next().and_then(|name| self.values.get(name));
        let value = outer.and_then(|outer| names.try_fold(outer, |table, name| table.get(name)));
        let read = |value: &Value| {
            let refuse = |cause| Error::refused(format!("{}.{key} = {:.120}: {cause}", self.key, value.to_string()));
            T::deserialize(value).map_err(refuse)
        };
        value.map(read).transpose()
    }
}
