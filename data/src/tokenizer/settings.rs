//! The special and added tokens that a tokenizer's settings name, merged from their files as transformers does.

use std::collections::{BTreeMap, HashSet};

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::class::Class;
use super::folder::{ADDED_TOKENS, CONFIG, Files, SPECIAL_TOKENS_MAP};

/// The keys of the standard special tokens, in the order in which those that a vocabulary lacks get their ids.
const STANDARD_KEYS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
/// The keys of the list of further special tokens, in transformers 5 and 4.
pub(super) const LIST_KEYS: [&str; 2] = ["extra_special_tokens", "additional_special_tokens"];
const ADDED_TOKENS_DECODER: &str = "added_tokens_decoder";

pub(super) struct Settings {
    /// The class's default tokens, overridden by `tokenizer_config.json`, and in older folders by
    /// `special_tokens_map.json`.
    pub values: Value,
    /// The added tokens that the settings give an id, keyed by that id. The id decides only the order in which they are
    /// added.
    numbered: BTreeMap<u64, AddedToken>,
}

impl Settings {
    /// Merges the settings in `files`. The error names an entry that is not a token.
    pub fn new(files: &Files, class: Option<Class>) -> Result<Self, String> {
        let config = files.json(CONFIG);
        // Settings that list the added tokens are complete, and transformers then reads neither older file.
        let is_complete = config.get(ADDED_TOKENS_DECODER).is_some();
        let older = |name| if is_complete { Value::Null } else { files.json(name) };
        let layers = [class.map(Class::default_tokens).unwrap_or_default(), config, older(SPECIAL_TOKENS_MAP)];
        let values: Map<_, _> =
            layers.iter().flat_map(entries).map(|(key, value)| (key.clone(), value.clone())).collect();
        let mut settings = Self { values: values.into(), numbered: BTreeMap::new() };

        for (id, entry) in entries(&settings.values[ADDED_TOKENS_DECODER]) {
            let token = id.parse().ok().zip(added_token(entry, entry["special"] == true));
            settings
                .numbered
                .extend([token.ok_or_else(|| format!("{id:?}: {entry} in {CONFIG} is no id with its token"))?]);
        }
        let special: HashSet<_> = settings.special_tokens().into_iter().map(|token| token.content).collect();
        for (content, id) in entries(&older(ADDED_TOKENS)) {
            let id =
                id.as_u64().ok_or_else(|| format!("{content:?}: {id} in {ADDED_TOKENS} is no token with its id"))?;
            settings.numbered.insert(id, AddedToken::from(content, special.contains(content)));
        }
        if !is_complete {
            // `tokenizer.json` overrides `added_tokens.json`.
            let defined = files.definition["added_tokens"].as_array().into_iter().flatten();
            let numbered = |entry: &Value| entry["id"].as_u64().zip(added_token(entry, entry["special"] == true));
            settings.numbered.extend(defined.filter_map(numbered));
        }
        Ok(settings)
    }

    /// The token under a key such as `eos_token`.
    pub fn token(&self, key: &str) -> Option<String> {
        content(&self.values[key]).map(Into::into)
    }

    /// The tokens to add to a tokenizer whose added tokens are `existing`, in the order in which they get their ids.
    pub fn tokens_to_add(&self, existing: impl Iterator<Item = String>) -> Vec<AddedToken> {
        let mut known: HashSet<_> = existing.chain(self.numbered.values().map(|token| token.content.clone())).collect();
        let standard: Vec<_> = STANDARD_KEYS.iter().filter_map(|key| self.token(key)).collect();
        let numbered = self.numbered.values().map(|token| {
            let special = token.special || standard.contains(&token.content);
            token.clone().special(special)
        });
        numbered.chain(self.special_tokens().into_iter().filter(|token| known.insert(token.content.clone()))).collect()
    }

    /// The standard special tokens, those of the model's own keys such as `image_token`, and the list of further ones.
    fn special_tokens(&self) -> Vec<AddedToken> {
        let standard = STANDARD_KEYS.iter().map(|key| &self.values[key]);
        let own_keys = entries(&self.values).filter(|(key, _)| key.ends_with("_token"));
        let named = own_keys.chain(entries(&self.values[LIST_KEYS[0]])).map(|(_, entry)| entry);
        let list = LIST_KEYS.iter().find_map(|key| self.values[key].as_array()).into_iter().flatten();
        standard.chain(named).chain(list).filter_map(|entry| added_token(entry, true)).collect()
    }
}

/// The text of a token, which the settings give as a string or as an object with its flags.
pub(super) fn content(entry: &Value) -> Option<&str> {
    entry.as_str().or(entry["content"].as_str()).filter(|content| !content.is_empty())
}

fn added_token(entry: &Value, special: bool) -> Option<AddedToken> {
    let token = AddedToken::from(content(entry)?, special)
        .single_word(entry["single_word"] == true)
        .lstrip(entry["lstrip"] == true)
        .rstrip(entry["rstrip"] == true);
    Some(token.normalized(entry["normalized"].as_bool().unwrap_or(!special)))
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}
