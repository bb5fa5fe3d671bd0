//! A Hugging Face tokenizer's files: which ones a folder or repository has, and their contents.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::class::{self, Class};
use super::definition::byte_level_bpe;
use super::tiktoken;
use crate::error::refused;
use crate::hub::Repository;
use crate::{Error, Result, files};

pub(super) const TOKENIZER: &str = "tokenizer.json";
const VOCAB: &str = "vocab.json";
const MERGES: &str = "merges.txt";
const TIKTOKEN: &str = "tiktoken.model";
pub(super) const SENTENCEPIECE: &str = "tokenizer.model";
pub(super) const CONFIG: &str = "tokenizer_config.json";
pub(super) const SPECIAL_TOKENS_MAP: &str = "special_tokens_map.json";
pub(super) const ADDED_TOKENS: &str = "added_tokens.json";
pub(super) const GENERATION: &str = "generation_config.json";
/// The model's config, whose `model_type` can decide the tokenizer's class.
const MODEL_CONFIG: &str = "config.json";
/// The file of a tokenizer's default chat template.
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub(super) const CHAT_TEMPLATE_JSON: &str = "chat_template.json";
/// The folder of a tokenizer's named chat templates.
pub const CHAT_TEMPLATES: &str = "additional_chat_templates";
/// The named templates that a mirror of the hub is asked for if it lists no files.
const USUAL_TEMPLATES: [&str; 2] = ["additional_chat_templates/tool_use.jinja", "additional_chat_templates/rag.jinja"];
/// The files that hold a tokenizer, where they exist, beside those in [`CHAT_TEMPLATES`].
pub const TOKENIZER_FILES: &[&str] = &[
    TOKENIZER,
    VOCAB,
    MERGES,
    TIKTOKEN,
    SENTENCEPIECE,
    CONFIG,
    SPECIAL_TOKENS_MAP,
    ADDED_TOKENS,
    GENERATION,
    CHAT_TEMPLATE,
    CHAT_TEMPLATE_JSON,
];
/// The forms that a vocabulary comes in, the best first.
const VOCABULARIES: [&[&str]; 4] = [&[TOKENIZER], &[VOCAB, MERGES], &[TIKTOKEN], &[SENTENCEPIECE]];
const MAX_FILE_BYTES: u64 = 1 << 28;

/// The contents of a tokenizer's files. Written out and read again, they give the same tokenizer.
pub(super) struct Files {
    /// The `tokenizer.json`, or the one that stands for a vocabulary in another form.
    pub definition: Value,
    /// Whether the definition was made from `vocab.json` and `merges.txt`, which do not say how a text is split.
    pub is_vocab_and_merges: bool,
    /// The settings and chat templates, by their names.
    pub texts: BTreeMap<String, String>,
}

pub(super) fn has_tokenizer(folder: &Path) -> bool {
    vocabulary_in(folder).is_some_and(|file| !file.ends_with(SENTENCEPIECE))
}

/// The main file of the best vocabulary that `folder` has.
fn vocabulary_in(folder: &Path) -> Option<PathBuf> {
    let names = VOCABULARIES.iter().find(|names| names.iter().all(|name| folder.join(name).is_file()))?;
    Some(folder.join(names[0]))
}

/// The names of the files that go with any form of vocabulary.
fn settings_names() -> impl Iterator<Item = &'static str> {
    TOKENIZER_FILES.iter().copied().filter(|name| !VOCABULARIES.concat().contains(name))
}

fn is_named_template(name: &str) -> bool {
    Path::new(name).parent() == Some(CHAT_TEMPLATES.as_ref()) && name.ends_with(".jinja")
}

/// Downloads the files that a repository's tokenizer is read from, into [`Repository::folder`].
pub fn download_tokenizer(repository: &Repository) -> Result<()> {
    let named_templates = repository.files().filter(|name| is_named_template(name));
    let names: Vec<&str> = settings_names().chain([MODEL_CONFIG]).chain(USUAL_TEMPLATES).collect();
    for name in named_templates.chain(names) {
        repository.download(name)?;
    }
    // The vocabulary comes last, so that a download that breaks off leaves no tokenizer without its settings.
    for names in VOCABULARIES {
        let paths = names.iter().map(|name| repository.download(name)).collect::<Result<Vec<_>>>()?;
        if paths.iter().all(Option::is_some) {
            break;
        }
    }
    Ok(())
}

impl Files {
    pub fn of_definition(definition: Value) -> Self {
        Self { definition, is_vocab_and_merges: false, texts: BTreeMap::new() }
    }

    /// Reads GPT-2's two files, and no settings.
    pub fn of_vocab_and_merges(vocab: &Path, merges: &Path) -> Result<Self> {
        let vocab = read_json(vocab)?;
        let merges = read_text(merges)?;
        let lines = merges.split(['\r', '\n']).map(|line| line.trim_matches(' '));
        let merges: Vec<_> = lines.filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
        Ok(Self { is_vocab_and_merges: true, ..Self::of_definition(byte_level_bpe(vocab, &merges)) })
    }

    /// Reads one file, with the settings beside it if it has the name that a Hugging Face folder gives it.
    pub fn of_file(path: &Path) -> Result<Self> {
        if path.ends_with(TOKENIZER) || path.ends_with(TIKTOKEN) {
            Self::with_settings(path)
        } else {
            read_json(path).map(Self::of_definition)
        }
    }

    /// Reads the tokenizer's files in `folder`. `name` is what the user calls the folder.
    pub fn of_folder(folder: &Path, name: &str) -> Result<Self> {
        let problem = match vocabulary_in(folder) {
            Some(path) if !path.ends_with(SENTENCEPIECE) => return Self::with_settings(&path),
            Some(_) => format!("has only SentencePiece's {SENTENCEPIECE}, which is not read"),
            None => format!("has neither {TOKENIZER} nor {VOCAB} with {MERGES}, nor {TIKTOKEN}"),
        };
        Err(refused!("{name} {problem}; give a {TOKENIZER}, which transformers' save_pretrained writes"))
    }

    fn with_settings(vocabulary: &Path) -> Result<Self> {
        let folder = files::folder_of(vocabulary);
        let mut files = Self::of_definition(Value::Null);
        for name in settings_names().map(String::from).chain(named_templates_in(folder)?) {
            let path = folder.join(&name);
            if path.is_file() {
                let is_read = [CONFIG, SPECIAL_TOKENS_MAP, ADDED_TOKENS].contains(&&*name);
                let text = if is_read { format!("{:#}", read_object(&path)?) } else { read_text(&path)? };
                files.texts.insert(name, text);
            }
        }
        if vocabulary.ends_with(VOCAB) {
            files = Self { texts: files.texts, ..Self::of_vocab_and_merges(vocabulary, &folder.join(MERGES))? };
        } else if vocabulary.ends_with(TIKTOKEN) {
            files.definition = tiktoken::definition(vocabulary, &read_text(vocabulary)?, &files.json(CONFIG))?;
            return Ok(files);
        } else {
            files.definition = read_json(vocabulary)?;
        }
        files.settle_class(&read_model_config(&folder.join(MODEL_CONFIG))?);
        Ok(files)
    }

    /// Writes the class that transformers would choose into `tokenizer_config.json`. That choice depends on
    /// `model_config`, which a copy of the tokenizer's files lacks.
    fn settle_class(&mut self, model_config: &Value) {
        let config = self.json(CONFIG);
        let named = config["tokenizer_class"].as_str();
        let model_type = model_config["model_type"].as_str();
        let unnamed = match model_type {
            _ if !self.is_vocab_and_merges || !self.texts.contains_key(CONFIG) => None,
            Some(_) => Some(class::PLAIN),
            None => Some(Class::Gpt2.name()),
        };
        let chosen = class::choose(named.or(model_config["tokenizer_class"].as_str()), model_type).or(unnamed);
        if chosen != named {
            self.edit(CONFIG, |config| config["tokenizer_class"] = json!(chosen));
        }
    }

    /// The JSON in the file `name`, or null if there is no such file.
    pub fn json(&self, name: &str) -> Value {
        self.texts.get(name).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    /// Changes the JSON object in the file `name`, which starts empty if there is none.
    pub fn edit(&mut self, name: &str, change: impl FnOnce(&mut Value)) {
        let mut json = Some(self.json(name)).filter(Value::is_object).unwrap_or_else(|| json!({}));
        change(&mut json);
        self.texts.insert(name.into(), format!("{json:#}\n"));
    }

    /// The name and contents of each file, as a Hugging Face folder holds them.
    pub fn contents(&self) -> Vec<(String, Vec<u8>)> {
        let texts = self.texts.iter().map(|(name, text)| (name.clone(), text.clone().into_bytes()));
        [(TOKENIZER.into(), self.definition.to_string().into_bytes())].into_iter().chain(texts).collect()
    }
}

fn named_templates_in(folder: &Path) -> Result<Vec<String>> {
    let folder = folder.join(CHAT_TEMPLATES);
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let entries = std::fs::read_dir(&folder).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let entries = entries.map_err(|cause| Error::reading(&folder, cause))?;
    let names = entries.iter().map(|entry| format!("{CHAT_TEMPLATES}/{}", entry.file_name().display()));
    Ok(names.filter(|name| is_named_template(name)).collect())
}

/// A model's config, or null if there is none. Its numbers do not matter here, and Python writes some that JSON lacks.
fn read_model_config(path: &Path) -> Result<Value> {
    if !path.is_file() {
        return Ok(Value::Null);
    }
    parse(path, &read_text(path)?.replace("Infinity", "0").replace("NaN", "0"))
}

fn read_object(path: &Path) -> Result<Value> {
    let json = Some(read_json(path)?).filter(Value::is_object);
    json.ok_or_else(|| refused!("{} holds no JSON object; copy or save the tokenizer again", path.display()))
}

fn read_json(path: &Path) -> Result<Value> {
    parse(path, &read_text(path)?)
}

fn parse(path: &Path, text: &str) -> Result<Value> {
    serde_json::from_str(text)
        .map_err(|cause| refused!("{} is not valid JSON: {cause}; copy or save it again", path.display()))
}

fn read_text(path: &Path) -> Result<String> {
    let bytes = files::read_start(path, MAX_FILE_BYTES).map_err(|cause| Error::reading(path, cause))?;
    let path = path.display();
    if bytes.len() as u64 == MAX_FILE_BYTES {
        return Err(refused!("{path} has {} MiB or more, so it is no tokenizer; check the path", MAX_FILE_BYTES >> 20));
    }
    String::from_utf8(bytes).map_err(|_| refused!("{path} is not text; give a {TOKENIZER}, or its folder"))
}
