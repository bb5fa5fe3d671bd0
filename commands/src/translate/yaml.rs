//! The YAML files of AMD's Primus, with their `extends` and `${VAR:default}`, as flat tables.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use primus_rt_runtime::{Error, Result};
use yaml_rust2::scanner::{Scanner, TokenType};
use yaml_rust2::{Yaml, YamlLoader};

use super::flags::read_text;

/// The most files that one file may draw on. It also ends a cycle.
const MOST_FILES: usize = 64;
/// The most aliases in a file. Each may double the size of what is read.
const MOST_ALIASES: usize = 12;
const MAX_BYTES: usize = 1 << 16;

/// A file's settings, by their dotted keys.
pub(super) type Settings = BTreeMap<String, Setting>;

#[derive(Clone)]
pub(super) struct Setting {
    pub value: Value,
    /// The file that gave the value.
    pub file: PathBuf,
}

#[derive(Clone, PartialEq)]
pub(super) enum Value {
    Null,
    Bool(bool),
    /// A string or a number.
    Text(String),
    List(Vec<String>),
}

/// Reads `path` on top of the files that it extends.
pub(super) fn load(path: &Path) -> Result<Settings> {
    load_counting(path, &mut 0)
}

fn load_counting(path: &Path, files: &mut usize) -> Result<Settings> {
    let refuse = |problem: String| Error::refused(format!("{}: {problem}", path.display()));
    *files += 1;
    if *files > MOST_FILES {
        return Err(refuse(format!("`extends` leads to over {MOST_FILES} files; does one extend itself?")));
    }
    let text = read_text(path).map_err(refuse)?;
    let is_alias = |token: &yaml_rust2::scanner::Token| matches!(token.1, TokenType::Alias(_));
    let aliases = Scanner::new(text.chars()).filter(is_alias).count();
    if aliases > MOST_ALIASES || (aliases > 0 && text.len() > MAX_BYTES) {
        return Err(refuse(format!("it has {aliases} aliases, too many to expand; write their values out")));
    }
    let documents = YamlLoader::load_from_str(&text).map_err(|cause| refuse(format!("{cause}; correct its YAML")))?;
    let root = documents.first().filter(|root| root.is_hash());
    let root = root.ok_or_else(|| refuse("it holds no keys; is this the right file?".into()))?;
    let mut own = BTreeMap::new();
    flatten("", root, &mut own).map_err(refuse)?;

    let parents = match own.remove("extends") {
        Some(Value::List(parents)) => parents,
        Some(Value::Text(parent)) => vec![parent],
        _ => Vec::new(),
    };
    let mut settings = Settings::new();
    for parent in parents {
        settings.extend(load_counting(&path.with_file_name(parent), files)?);
    }
    settings.extend(own.into_iter().map(|(key, value)| (key, Setting { value, file: path.into() })));
    Ok(settings)
}

fn flatten(key: &str, node: &Yaml, values: &mut BTreeMap<String, Value>) -> std::result::Result<(), String> {
    let value = match node {
        Yaml::Hash(table) => {
            // The keys that `<<` merges in come first, since the table's own override them.
            let (merged, own): (Vec<_>, Vec<_>) = table.iter().partition(|(name, _)| name.as_str() == Some("<<"));
            for (_, more) in merged {
                more.as_vec()
                    .map_or(std::slice::from_ref(more), Vec::as_slice)
                    .iter()
                    .rev()
                    .try_for_each(|more| flatten(key, more, values))?;
            }
            let dot = if key.is_empty() { "" } else { "." };
            return own
                .into_iter()
                .try_for_each(|(name, node)| flatten(&format!("{key}{dot}{}", text(name)?), node, values));
        }
        Yaml::Array(items) => Value::List(items.iter().map(text).collect::<std::result::Result<_, _>>()?),
        // Python's reader takes more words for these than YAML 1.2 does.
        scalar => match text(scalar)? {
            word if ["true", "yes", "on"].contains(&&*word.to_lowercase()) => Value::Bool(true),
            word if ["false", "no", "off"].contains(&&*word.to_lowercase()) => Value::Bool(false),
            word if ["", "null"].contains(&&*word.to_lowercase()) => Value::Null,
            word => Value::Text(word),
        },
    };
    values.insert(key.into(), value);
    Ok(())
}

fn text(node: &Yaml) -> std::result::Result<String, String> {
    Ok(match node {
        Yaml::String(text) => substitute(text)?,
        Yaml::Real(digits) => digits.clone(),
        Yaml::Integer(number) => number.to_string(),
        Yaml::Boolean(flag) => flag.to_string(),
        Yaml::Array(items) => {
            format!("[{}]", items.iter().map(text).collect::<std::result::Result<Vec<_>, _>>()?.join(","))
        }
        _ => String::new(),
    })
}

/// Replaces each `${VAR}` and `${VAR:default}` by the environment's value.
fn substitute(text: &str) -> std::result::Result<String, String> {
    let mut done = String::new();
    let mut rest = text;
    while let Some((before, (inside, after))) =
        rest.split_once("${").and_then(|(before, open)| Some((before, open.split_once('}')?)))
    {
        let (name, default) = inside.split_once(':').map_or((inside, None), |(name, default)| (name, Some(default)));
        let value = std::env::var(name).ok().or(default.map(String::from));
        done += before;
        done += &value
            .ok_or(format!("the environment variable {name} is not set; set it, or write ${{{name}:default}}"))?;
        rest = after;
    }
    Ok(done + rest)
}
