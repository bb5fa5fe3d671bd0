//! JSON files of a model folder, read key by key so that an error names its key.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::error::{Error, Result};
use crate::spec::MAX_LAYERS;

/// The key under which a model that also takes images has the config of its language model.
pub(super) const TEXT_CONFIG: &str = "text_config";
pub(super) const TIED: &str = "tie_word_embeddings";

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
    Vec<usize> => "a list of whole numbers",
    Vec<String> => "a list of names in quotes",
    Map<String, Value> => "an object",
    Value => "any value",
    BTreeMap<String, PathBuf> => "an object from tensor names to file names",
}

impl<T: Setting> Setting for Option<T> {
    const WANTED: &str = T::WANTED;
}

/// A JSON file's top-level object, or an object inside it.
#[derive(Clone)]
pub(super) struct Config {
    pub path: PathBuf,
    pub keys: Map<String, Value>,
    /// The path to this object in the file, such as `text_config.`, for messages.
    prefix: String,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let text = fs::read_to_string(path).map_err(|cause| {
            Error::file(path, format!("{cause}; give a folder with a UTF-8 config.json and .safetensors weights"))
        })?;
        let text = text.trim_start_matches('\u{feff}');
        // Python writes a bare `Infinity`, which is not JSON, into the time step limits of Mamba2.
        let keys = serde_json::from_str(text)
            .or_else(|cause| serde_json::from_str(&quote_infinity(text)).map_err(|_| cause))
            .map_err(|cause| Error::file(path, format!("not a JSON object ({cause}); repair it or fetch it again")))?;
        Ok(Self::new(path, keys))
    }

    pub fn new(path: &Path, keys: Map<String, Value>) -> Self {
        Self { path: path.to_owned(), keys, prefix: String::new() }
    }

    /// The object under `key`, unless that is absent or null.
    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        Ok(self.get_or(key, None)?.map(|keys| self.inner(key, keys)))
    }

    pub fn inner(&self, key: &str, keys: Map<String, Value>) -> Self {
        Self { path: self.path.clone(), keys, prefix: format!("{}{key}.", self.prefix) }
    }

    /// The language model's config: this object, or its `text_config` in a multimodal model.
    pub fn text_model(&self) -> Result<Self> {
        let Some(mut text) = self.object(TEXT_CONFIG)? else {
            return Ok(self.clone());
        };
        // The multimodal class reads `tie_word_embeddings` at the top level, and the text model's class the inner one.
        if self.get_or(TIED, None)? == Some(true) {
            text.keys.insert(TIED.into(), json!(true));
        }
        Ok(text)
    }

    /// Whether `key` is present, and neither null nor zero.
    pub fn is_set(&self, key: &str) -> bool {
        self.keys.get(key).is_some_and(|value| !value.is_null() && *value != 0)
    }

    /// Whether `value` is Python's bare `Infinity` as [`Self::read`] gives it, or transformers 5's spelling of it.
    pub fn is_infinity(value: &Value) -> bool {
        *value == "Infinity" || value["__float__"] == "Infinity"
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

    /// The value of a key that has no default.
    pub fn needed<T: Setting>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.refuse(key, format!("use {}", T::WANTED)))
    }

    /// The first of a key's alternative names that is present, or else the first name.
    pub fn spelling<'a>(&self, keys: &[&'a str]) -> &'a str {
        keys.iter().find(|key| self.keys.contains_key(**key)).unwrap_or(&keys[0])
    }

    /// Reads the list under `key`, which names each layer's kind: false for a name in `kinds[0]`, true for one in
    /// `kinds[1]`.
    pub fn per_layer(&self, key: &str, layers: usize, kinds: [&[&str]; 2]) -> Result<Option<Vec<bool>>> {
        let Some(names) = self.get_or::<Option<Vec<String>>>(key, None)? else {
            return Ok(None);
        };
        let is_second = |name: &String| kinds.iter().position(|kind| kind.contains(&&**name)).map(|kind| kind == 1);
        let found = names.iter().map(is_second).collect::<Option<Vec<_>>>().filter(|found| found.len() == layers);
        let problem = format!("give {:?} or {:?} for each of the {layers} layers", kinds[0][0], kinds[1][0]);
        found.map(Some).ok_or_else(|| self.refuse(key, problem))
    }

    /// Reads a number of layers, and checks its range before anything is allocated for each layer.
    pub fn layers(&self, key: &str, default: usize) -> Result<usize> {
        let layers = Some(self.get_or(key, default)?).filter(|layers| (1..=MAX_LAYERS).contains(layers));
        layers.ok_or_else(|| self.refuse(key, format!("use a number from 1 to {MAX_LAYERS}")))
    }

    /// `pad_token_id`. A negative one counts from the end, as in PyTorch.
    pub fn pad_token(&self, default: Option<isize>, vocab_size: usize) -> Result<Option<usize>> {
        let Some(id) = self.get_or("pad_token_id", default)? else {
            return Ok(None);
        };
        let token = if id < 0 { vocab_size.checked_add_signed(id) } else { Some(id.unsigned_abs()) };
        token.map(Some).ok_or_else(|| self.refuse("pad_token_id", "use an id inside the vocabulary, or null"))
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
        let prefix = &self.prefix;
        match self.keys.get(key) {
            Some(value) => Error::file(&self.path, format!("{prefix}{key} = {:.200}: {problem}", value.to_string())),
            None => Error::file(&self.path, format!("{prefix}{key} is not set: {problem}")),
        }
    }
}

/// The keys of an object, and those of `more` unless that is null.
pub(super) fn merged(mut base: Value, more: Value) -> Value {
    if let (Some(base), Value::Object(more)) = (base.as_object_mut(), more) {
        base.extend(more);
    }
    base
}

/// An object with some keys under other names, given as pairs of the old and the new one.
pub(super) fn renamed(mut keys: Value, names: &[(&str, &str)]) -> Value {
    if let Some(keys) = keys.as_object_mut() {
        for &(old, new) in names {
            let value = keys.remove(old);
            keys.extend(value.map(|value| (new.to_owned(), value)));
        }
    }
    keys
}

/// An object without the keys that have these `names`.
pub(super) fn without(mut keys: Value, names: &[&str]) -> Value {
    if let Some(keys) = keys.as_object_mut() {
        keys.retain(|key, _| !names.contains(&key.as_str()));
    }
    keys
}

/// `part / whole`, such that Python's `int(whole * ratio)` is `part` again.
pub(super) fn ratio(part: usize, whole: usize) -> f64 {
    let ratio = part as f64 / whole as f64;
    if ((whole as f64 * ratio) as usize) < part { ratio.next_up() } else { ratio }
}

/// Quotes each `Infinity` that ends a list.
fn quote_infinity(text: &str) -> String {
    let mut pieces = text.split("Infinity");
    let start = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(start, |text, rest| {
        text + if rest.trim_start().starts_with(']') { "\"Infinity\"" } else { "Infinity" } + rest
    })
}
