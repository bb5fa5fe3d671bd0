//! A Megatron command line, which remembers what became of each flag so that none is dropped unseen.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use primus_rt_runtime::{Error, Result};
use serde_json::Value;

const MAX_FILE_BYTES: u64 = 4 << 20;

/// The flags of a command line. Methods take `names` such as `"a|b"`: spellings of one setting, of which the first that is given counts.
#[derive(Default)]
pub(super) struct Flags(Vec<Flag>);

pub(super) struct Flag {
    /// The name without `--`, and with `-` for `_`. A key of DeepSpeed's config is dotted, and keeps its `_`.
    pub name: String,
    /// The flag as the user wrote it, with its values.
    pub shown: String,
    pub fate: Fate,
    /// Whether it is a default that the user never wrote, which is not listed if nothing reads it.
    pub is_default: bool,
    values: Vec<String>,
}

/// What the translation did with a flag.
#[derive(PartialEq)]
pub(super) enum Fate {
    Unread,
    Carried,
    /// The flag is not carried over, or only in part, for this reason.
    Left(String),
    /// The flag decides the architecture, and cannot be carried over for this reason.
    Blocks(String),
}

impl Flags {
    /// Adds the flags among `words`, and the keys of the DeepSpeed config that they name.
    pub fn parse(self, words: &[String]) -> Result<Self> {
        let mut flags = self;
        let earlier = flags.0.len();
        for word in words.iter().filter(|word| *word != "--") {
            let shown = if word.is_empty() || word.contains(' ') { format!("{word:?}") } else { word.clone() };
            match (word.strip_prefix("--"), flags.0[earlier..].last_mut()) {
                (Some(flag), _) => {
                    let (name, value) = flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value)));
                    flags.push(&name.replace('_', "-"), shown, value, Fate::Unread);
                }
                (None, Some(flag)) => {
                    flag.shown.extend([" ", &shown]);
                    flag.values.push(word.clone());
                }
                (None, None) => flags.push("", shown, None, Fate::Unread),
            }
        }
        if let Some(text) = flags.file("deepspeed-config")? {
            let keys = serde_json::from_str(&text)
                .map_err(|cause| Error::refused(format!("--deepspeed_config: {cause}; correct the file's JSON")))?;
            flags.push_json("", &Value::Object(keys));
        }
        Ok(flags)
    }

    fn push(&mut self, name: &str, shown: String, value: Option<&str>, fate: Fate) {
        let values = Vec::from_iter(value.map(String::from));
        self.0.push(Flag { name: name.into(), shown, fate, is_default: false, values });
    }

    /// Adds a key of one of Primus's files.
    pub fn push_setting(&mut self, name: &str, shown: String, values: Vec<String>, is_default: bool) {
        self.0.push(Flag { name: name.replace('_', "-"), shown, fate: Fate::Unread, is_default, values });
    }

    fn push_json(&mut self, key: &str, value: &Value) {
        if let Value::Object(fields) = value {
            let dot = if key.is_empty() { "" } else { "." };
            return fields.iter().for_each(|(name, value)| self.push_json(&format!("{key}{dot}{name}"), value));
        }
        let fate = if value == "auto" { Fate::Left("the flags alone decide".into()) } else { Fate::Unread };
        let text = value.as_str().map_or_else(|| value.to_string(), String::from);
        self.push(key, format!("DeepSpeed's {key} = {value}"), Some(&text), fate);
    }

    pub fn iter(&self) -> impl Iterator<Item = &Flag> {
        self.0.iter()
    }

    /// Whether any of the flags is given. Asking does not mark it as carried over.
    pub fn has(&self, names: &str) -> bool {
        self.0.iter().any(|flag| names.split('|').any(|name| name == flag.name))
    }

    /// Finds a flag and marks it as carried over. As in Megatron, its last mention wins.
    fn take(&mut self, names: &str) -> Option<&Flag> {
        let is_open = |flag: &Flag, name| flag.name == name && matches!(flag.fate, Fate::Unread | Fate::Carried);
        let at = names.split('|').find_map(|name| self.0.iter().rposition(|flag| is_open(flag, name)))?;
        let values = self.0[at].values.clone();
        let overridden = format!("{} overrides it", self.0[at].shown);
        let number = |values: &[String]| values.concat().parse::<f64>().ok().filter(|_| values.len() == 1);
        for flag in self.0.iter_mut().filter(|flag| names.split('|').any(|name| is_open(flag, name))) {
            let agrees = flag.values == values || number(&values).is_some_and(|x| number(&flag.values) == Some(x));
            flag.fate = if agrees { Fate::Carried } else { Fate::Left(overridden.clone()) };
        }
        Some(&self.0[at])
    }

    /// Lists a flag that has been taken as not carried over after all.
    pub fn leave(&mut self, names: &str, why: &str) {
        self.carried(names).for_each(|flag| flag.fate = Fate::Left(why.into()));
    }

    /// Marks a flag that has been taken as one without which the model would be another.
    pub fn block(&mut self, names: &str, why: &str) {
        self.carried(names).for_each(|flag| flag.fate = Fate::Blocks(why.into()));
    }

    fn carried(&mut self, names: &str) -> impl Iterator<Item = &mut Flag> {
        self.0
            .iter_mut()
            .filter(move |flag| flag.fate == Fate::Carried && names.split('|').any(|name| name == flag.name))
    }

    /// Lists a difference from Megatron that belongs to no given flag.
    pub fn note(&mut self, what: &str, why: &str) {
        self.push("", what.into(), None, Fate::Left(why.into()));
    }

    /// Lists a flag as not carried over or, if it is absent, Megatron's default for it.
    pub fn leave_or_default(&mut self, name: &str, default: &str, why: &str) {
        if self.has(name) {
            self.take(name);
            self.leave(name, why);
        } else {
            self.note(&format!("--{name} {default} (Megatron's default)"), why);
        }
    }

    pub fn list<T>(
        &mut self,
        names: &str,
        expected: &str,
        parse: impl Fn(&[String]) -> Option<T>,
    ) -> Result<Option<T>> {
        let refuse = |flag: &Flag| Error::refused(format!("{}: give it {expected}", super::printable(&flag.shown)));
        self.take(names).map(|flag| parse(&flag.values).ok_or_else(|| refuse(flag))).transpose()
    }

    pub fn one<T>(&mut self, names: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        self.list(names, expected, |values| if let [value] = values { parse(value) } else { None })
    }

    /// Whether a flag without a value is given. Primus's files also write such a key as 1 or 0.
    pub fn switch(&mut self, names: &str) -> Result<bool> {
        let is_on = |values: &[String]| match values {
            [] => Some(true),
            [digit] => ["0", "1"].contains(&digit.as_str()).then_some(digit == "1"),
            _ => None,
        };
        Ok(self.list(names, "no value", is_on)? == Some(true))
    }

    pub fn text(&mut self, names: &str) -> Result<Option<String>> {
        self.one(names, "one value", |text| (!text.is_empty()).then(|| text.into()))
    }

    pub fn whole(&mut self, names: &str) -> Result<Option<i64>> {
        self.one(names, "one whole number, 0 or more", whole)
    }

    pub fn count(&mut self, names: &str) -> Result<Option<i64>> {
        self.one(names, "one whole number above 0", |text| whole(text).filter(|&count| count > 0))
    }

    pub fn real(&mut self, names: &str) -> Result<Option<f64>> {
        self.one(names, "one number, 0 or more", real)
    }

    /// The entry of `options` for the flag's value. Any other word is listed, with `otherwise` as the reason.
    pub fn choice<T: Copy>(&mut self, names: &str, options: &[(&str, T)], otherwise: &str) -> Result<Option<T>> {
        let found = self.find(names, options)?;
        if found.is_none() {
            self.leave(names, otherwise);
        }
        Ok(found)
    }

    /// As [`choice`](Self::choice), for a flag that decides the architecture. Any other word blocks the translation.
    pub fn architecture<T: Copy>(&mut self, names: &str, options: &[(&str, T)]) -> Result<Option<T>> {
        let found = self.find(names, options)?;
        if found.is_none() {
            let known: Vec<_> = options.iter().map(|&(option, _)| option).collect();
            self.block(names, &format!("the choices here are {}", known.join(", ")));
        }
        Ok(found)
    }

    fn find<T: Copy>(&mut self, names: &str, options: &[(&str, T)]) -> Result<Option<T>> {
        let Some(word) = self.text(names)? else { return Ok(None) };
        Ok(options.iter().find(|(option, _)| option.eq_ignore_ascii_case(&word)).map(|&(_, value)| value))
    }

    /// The text of the file that a flag names.
    pub fn file(&mut self, name: &str) -> Result<Option<String>> {
        let Some(path) = self.text(name)? else { return Ok(None) };
        read_text(path.as_ref()).map(Some).map_err(|problem| Error::refused(format!("--{name} {path:?}: {problem}")))
    }
}

/// The text of a small file, or what is wrong with it.
pub(super) fn read_text(path: &Path) -> std::result::Result<String, String> {
    let mut text = String::new();
    match File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)) {
        Ok(bytes) if bytes as u64 <= MAX_FILE_BYTES => Ok(text.trim_start_matches('\u{feff}').into()),
        Ok(_) => Err(format!("it is above {} MiB; is this the right file?", MAX_FILE_BYTES >> 20)),
        Err(cause) => Err(format!("{cause}; name a UTF-8 file on this host")),
    }
}

/// Parses a whole number, 0 or more. As in Python, `_` may stand between digits.
pub(super) fn whole(text: &str) -> Option<i64> {
    text.trim().replace('_', "").parse().ok().filter(|&number| number >= 0)
}

pub(super) fn real(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number| (0.0..=f64::MAX).contains(number))
}
