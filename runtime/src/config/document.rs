//! The TOML of a config: its file, with the overrides applied.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

use crate::{Error, Result};

const MAX_BYTES: usize = 4 << 20;
const MAX_DEPTH: usize = 32;

/// Where a config's keys came from. Checkpoints store these fields.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ConfigSource {
    /// The file's canonical path, or nothing if it has none, as a pipe does not.
    pub file: String,
    /// The keys and tables that `--set` gave.
    pub overridden: Vec<String>,
}

impl ConfigSource {
    pub fn is_overridden(&self, key: &str) -> bool {
        self.overridden.iter().any(|set| key == set || is_inside(key, set))
    }
}

pub(super) struct Document {
    pub table: Table,
    pub source: ConfigSource,
    file_dir: PathBuf,
    pub working_dir: PathBuf,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self> {
        let refuse = |problem: &str| Error::refused(format!("{}: {problem}", path.display()));
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|cause| refuse(&format!("{cause}; give --config a TOML file, such as `primus-rt init` writes")))?;
        if bytes.len() > MAX_BYTES {
            return Err(refuse(&format!("a config has at most {} MiB; is this the right file?", MAX_BYTES >> 20)));
        }
        let text = String::from_utf8(bytes).map_err(|cause| refuse(&format!("{cause}; save the file as UTF-8")))?;
        Self::parse(&text, path)
    }

    /// Reads `text` as if it were the file at `path`.
    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        if DeTable::parse(text).is_ok_and(|table| depth(DeValue::Table(table.into_inner())) > MAX_DEPTH) {
            let problem = format!("tables and lists nest more than {MAX_DEPTH} deep; flatten them");
            return Err(Error::refused(format!("{}: {problem}", path.display())));
        }
        let table = text.parse().map_err(|error| syntax_error(text, path, &error))?;
        let working_dir = std::env::current_dir()
            .map_err(|cause| Error::refused(format!("the working directory: {cause}; change to one that exists")))?;
        let file_dir = working_dir.join(path.parent().unwrap_or(path)).components().collect();
        let file = path.canonicalize().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { table, source: ConfigSource { file, overridden: Vec::new() }, file_dir, working_dir })
    }

    /// Applies one `KEY=VALUE` of `--set`, or says what is wrong with it.
    pub fn set(&mut self, assignment: &str) -> Result<(), String> {
        let fault = |problem: &str| format!("--set {}: {problem}", shorten(assignment));
        let (key, text) = assignment.split_once('=').unwrap_or_default();
        let key = key.trim();
        let text = text.trim();
        if key.split('.').any(str::is_empty) {
            return Err(fault("write a dotted key, `=` and a value, such as train.steps=100"));
        }
        if key.split('.').count() + DeValue::parse(text).map_or(0, |value| depth(value.into_inner())) > MAX_DEPTH {
            return Err(fault(&format!("tables and lists nest more than {MAX_DEPTH} deep; flatten them")));
        }
        insert(&mut self.table, key, text.parse().unwrap_or_else(|_| Value::from(text)));
        self.source.overridden.push(key.to_owned());
        Ok(())
    }

    /// The folder that a path under `key` is relative to.
    pub fn base(&self, key: &str) -> &Path {
        if self.source.is_overridden(key) { &self.working_dir } else { &self.file_dir }
    }
}

/// The value under a dotted key.
pub(super) fn lookup<'a>(table: &'a Table, key: &str) -> Option<&'a Value> {
    match key.split_once('.') {
        Some((name, rest)) => lookup(table.get(name)?.as_table()?, rest),
        None => table.get(key),
    }
}

/// Sets a dotted key, making tables on the way to it.
pub(super) fn insert(table: &mut Table, key: &str, value: Value) {
    let Some((name, rest)) = key.split_once('.') else {
        table.insert(key.to_owned(), value);
        return;
    };
    match table.entry(name).or_insert(Table::new().into()) {
        Value::Table(inner) => insert(inner, rest, value),
        other => {
            let mut inner = Table::new();
            insert(&mut inner, rest, value);
            *other = inner.into();
        }
    }
}

pub(super) fn is_inside(key: &str, table: &str) -> bool {
    key.strip_prefix(table).is_some_and(|rest| rest.starts_with('.'))
}

/// Cuts a user's text to what one line of a message can hold.
pub(super) fn shorten(text: &str) -> String {
    let mut characters = text.chars().map(|character| if character.is_control() { ' ' } else { character });
    let start: String = characters.by_ref().take(120).collect();
    if characters.next().is_some() { start + "..." } else { start }
}

/// How deeply `value` nests. It takes the value apart in a loop, since the parser allows a depth at which recursion
/// would overflow the stack.
fn depth(value: DeValue) -> usize {
    let mut pending = vec![(value, 0)];
    let mut deepest = 0;
    while let Some((value, depth)) = pending.pop() {
        deepest = deepest.max(depth);
        match value {
            DeValue::Array(values) => pending.extend(values.into_iter().map(|value| (value.into_inner(), depth + 1))),
            DeValue::Table(table) => {
                pending.extend(table.into_iter().map(|(_, value)| (value.into_inner(), depth + 1)))
            }
            _ => {}
        }
    }
    deepest
}

fn syntax_error(text: &str, path: &Path, error: &toml::de::Error) -> Error {
    let path = path.display();
    let problem = error.message().trim_end();
    let Some(span) = error.span() else { return Error::refused(format!("{path}: {problem}; correct the TOML")) };
    let index = text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
    // A no-break space pasted from a web page would otherwise look right.
    let visible = |c: char| if c.is_ascii() { c.to_string() } else { c.escape_debug().to_string() };
    let line: String = shorten(text.lines().nth(index).unwrap_or_default()).chars().map(visible).collect();
    Error::refused(format!("{path}, line {}: {problem}; correct the TOML of `{line}`", index + 1))
}
