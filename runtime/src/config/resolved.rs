//! The config with every default filled in and every path absolute.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;
use serde::de::DeserializeOwned;
use toml::{Table, Value};

use super::document::{insert, lookup, shorten};

/// The config as a run records it, with defaults filled in. Its text loads as a config again.
#[derive(Clone, Debug, Default)]
pub struct Resolved(Table);

impl Resolved {
    /// Parses the config that a checkpoint recorded. It is only ever compared, so keys of other releases do no harm.
    pub fn parse(text: &str) -> Self {
        Self(text.parse().unwrap_or_default())
    }

    /// Sets a dotted key. TOML has no null, so `None` leaves it out.
    pub fn set(&mut self, key: &str, value: impl Serialize) {
        if let Ok(value) = Value::try_from(value) {
            insert(&mut self.0, key, value);
        }
    }

    /// Sets a key for each field of `fields` in the table `key`.
    pub(crate) fn set_all(&mut self, key: &str, fields: impl Serialize) {
        for (name, value) in Table::try_from(fields).unwrap_or_default() {
            insert(&mut self.0, &format!("{key}.{name}"), value);
        }
    }

    /// Sets `key` to a user's table unchanged. A detour through serde would turn its dates into tables.
    pub(super) fn keep(&mut self, key: &str, value: Value) {
        insert(&mut self.0, key, value);
    }

    /// The value of a dotted key, if it is set and is a `T`.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        lookup(&self.0, key)?.clone().try_into().ok()
    }

    /// Sets every key that only `defaults` has.
    pub(crate) fn fill_from(&mut self, defaults: Self) {
        fill(&mut self.0, defaults.0);
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        lookup(&self.0, key).is_some()
    }

    /// Removes `name` from the top-level table `table`.
    pub(crate) fn remove(&mut self, table: &str, name: &str) {
        if let Some(Value::Table(table)) = self.0.get_mut(table) {
            table.remove(name);
        }
    }

    /// The value of a dotted key, if it is a string.
    pub fn text(&self, key: &str) -> Option<&str> {
        lookup(&self.0, key)?.as_str()
    }

    /// Every value but the tables, by its dotted key.
    pub(crate) fn entries(&self) -> BTreeMap<String, &Value> {
        entries(&self.0)
    }

    /// The value of every dotted key, as TOML.
    pub fn keys(&self) -> BTreeMap<String, String> {
        flatten(&self.0)
    }

    /// A line for each key whose value is not what it was in `before`.
    pub(crate) fn changes_since(&self, before: &Self) -> Vec<String> {
        let line = |[key, now, before]: [String; 3]| format!("{key} changed from {before} to {now}");
        self.differences(before).into_iter().map(line).collect()
    }

    /// Each key whose value differs in `other`, as `[key, value here, value in other]`, shortened for a message.
    pub(crate) fn differences(&self, other: &Self) -> Vec<[String; 3]> {
        let here = flatten(&self.0);
        let there = flatten(&other.0);
        let keys: BTreeSet<_> = here.keys().chain(there.keys()).collect();
        let show = |value: Option<&String>| value.map_or("unset".into(), |value| shorten(value));
        keys.into_iter()
            .filter(|&key| here.get(key) != there.get(key))
            .map(|key| [shorten(key), show(here.get(key)), show(there.get(key))])
            .collect()
    }
}

impl fmt::Display for Resolved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

fn fill(table: &mut Table, defaults: Table) {
    for (name, default) in defaults {
        match (table.get_mut(&name), default) {
            (Some(Value::Table(inner)), Value::Table(defaults)) => fill(inner, defaults),
            (Some(_), _) => {}
            (None, default) => drop(table.insert(name, default)),
        }
    }
}

fn flatten(table: &Table) -> BTreeMap<String, String> {
    entries(table).into_iter().map(|(key, value)| (key, value.to_string())).collect()
}

fn entries(table: &Table) -> BTreeMap<String, &Value> {
    let all = table.iter().flat_map(|(name, value)| match value {
        Value::Table(inner) => {
            entries(inner).into_iter().map(|(key, value)| (format!("{name}.{key}"), value)).collect()
        }
        _ => vec![(name.clone(), value)],
    });
    all.collect()
}
