//! Takes typed values out of a document, collecting every fault instead of stopping at the first.
//!
//! Asking for a key is what makes it known. A faulty key reads as absent, so that the rest can still be checked.

mod suggest;

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use toml::{Table, Value};

use super::Resolved;
use super::document::{Document, is_inside, lookup, shorten};
use crate::Registry;

const MAX_UNKNOWN_KEYS: usize = 50;

pub(super) struct Reader {
    pub document: Document,
    pub registry: Registry,
    pub resolved: Resolved,
    pub faults: Vec<String>,
    known: Vec<String>,
}

/// The values that a key takes.
pub(super) struct Kind<T> {
    /// A description of the values, which completes the message "use ...".
    expected: String,
    read: Read<T>,
}

type Read<T> = Box<dyn Fn(&Value) -> Option<T>>;

impl<T: 'static> Kind<T> {
    pub fn new(expected: impl Display, read: impl Fn(&Value) -> Option<T> + 'static) -> Self {
        Self { expected: expected.to_string(), read: Box::new(read) }
    }

    /// Accepts any value that deserializes as a `T`.
    pub fn any(expected: impl Display) -> Self
    where
        T: DeserializeOwned,
    {
        Self::new(expected, |value| value.clone().try_into().ok())
    }

    pub fn such_that(self, holds: impl Fn(&T) -> bool + 'static) -> Self {
        Self::new(self.expected, move |value| (self.read)(value).filter(&holds))
    }
}

pub(super) fn whole<T: DeserializeOwned + PartialOrd + Display + 'static>(range: RangeInclusive<T>) -> Kind<T> {
    Kind::any(format!("a whole number from {} to {}", range.start(), range.end())).such_that(move |n| range.contains(n))
}

pub(super) fn number(range: RangeInclusive<f64>) -> Kind<f64> {
    let show = |x: f64| if x == 0.0 || (1e-3..1e6).contains(&x) { x.to_string() } else { format!("{x:e}") };
    let expected = format!("a number from {} to {}", show(*range.start()), show(*range.end()));
    Kind::any(expected).such_that(move |x| range.contains(x))
}

pub(super) fn flag() -> Kind<bool> {
    Kind::any("true or false")
}

pub(super) fn text(what: &str) -> Kind<String> {
    Kind::any(format!("{what}, in quotes")).such_that(|text: &String| !text.is_empty())
}

/// A variant of the enum `T`, in any letter case.
pub(super) fn word<T: DeserializeOwned + 'static>(choices: &str) -> Kind<T> {
    Kind::new(choices, |value| Value::from(value.as_str()?.to_lowercase()).try_into().ok())
}

impl Reader {
    pub fn new(document: Document, registry: Registry) -> Self {
        Self { document, registry, resolved: Resolved::default(), faults: Vec::new(), known: Vec::new() }
    }

    pub fn has(&self, key: &str) -> bool {
        lookup(&self.document.table, key).is_some()
    }

    /// The value of `key`, which the caller records in `resolved`.
    pub fn take<T>(&mut self, key: &str, kind: Kind<T>) -> Option<T> {
        self.known.push(key.to_owned());
        let value = (kind.read)(lookup(&self.document.table, key)?);
        if value.is_none() {
            self.refuse(key, format!("use {}", kind.expected));
        }
        value
    }

    pub fn optional<T: Serialize>(&mut self, key: &str, kind: Kind<T>) -> Option<T> {
        self.take(key, kind).inspect(|value| self.resolved.set(key, value))
    }

    pub fn or<T: Serialize>(&mut self, key: &str, kind: Kind<T>, default: T) -> T {
        self.resolved.set(key, &default);
        self.optional(key, kind).unwrap_or(default)
    }

    pub fn required<T: Serialize>(&mut self, key: &str, kind: Kind<T>) -> Option<T> {
        self.require(key, &kind);
        self.optional(key, kind)
    }

    pub fn require<T>(&mut self, key: &str, kind: &Kind<T>) {
        if !self.has(key) {
            self.faults.push(format!("{key} is missing: set it to {}", kind.expected));
        }
    }

    /// The value of `key` as an absolute path.
    pub fn path(&mut self, key: &str) -> Option<PathBuf> {
        let path: PathBuf =
            self.take(key, text("a path")).map(|text| self.base(key).join(text))?.components().collect();
        self.resolved.set(key, path.to_string_lossy());
        Some(path)
    }

    pub fn base(&self, key: &str) -> &Path {
        self.document.base(key)
    }

    /// Calls `read`, and also returns the keys that it asked for.
    pub fn noting_keys<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> (T, Vec<String>) {
        let before = self.known.len();
        (read(self), self.known[before..].to_vec())
    }

    /// Notes a fault in the value of `key`.
    pub fn refuse(&mut self, key: &str, problem: impl Display) {
        let value = lookup(&self.document.table, key).map(Value::to_string).unwrap_or_default();
        self.faults.push(format!("{key} = {}: {problem}", shorten(&value)));
    }

    /// Every fault in the config. Unknown keys come first, since a misspelled key also makes another one missing.
    pub fn all_faults(&self) -> Vec<String> {
        let mut faults = Vec::new();
        self.find_unknown("", &self.document.table, &mut faults);
        faults.extend_from_slice(&self.faults);
        faults
    }

    fn find_unknown(&self, prefix: &str, table: &Table, faults: &mut Vec<String>) {
        for (name, value) in table {
            let key = if name.contains('.') { format!("{prefix}{name:?}") } else { format!("{prefix}{name}") };
            if self.known.contains(&key) || faults.len() >= MAX_UNKNOWN_KEYS {
                continue;
            }
            let is_section = self.known.iter().any(|known| is_inside(known, &key));
            let key = shorten(&key);
            let shown = || shorten(&value.to_string());
            match value {
                Value::Table(inner) if is_section || !inner.is_empty() => {
                    self.find_unknown(&format!("{key}."), inner, faults);
                }
                _ if is_section => faults.push(format!("{key} = {}: this is a table; write [{key}]", shown())),
                _ => faults.push(format!("{key} = {}: unknown key; {}", shown(), suggest::advice(&key, &self.known))),
            }
        }
    }
}
