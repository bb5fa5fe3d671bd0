//! Hugging Face tokenizers: finding their files, and reading their start and end tokens.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{END_OF_TEXT, tiktoken};
use crate::error::refused;
use crate::{Error, Result, TokenizerSpec, files, hub};

pub(super) const TOKENIZER: &str = "tokenizer.json";
const VOCAB: &str = "vocab.json";
const MERGES: &str = "merges.txt";
const TIKTOKEN: &str = "tiktoken.model";
/// The files that name special tokens; the first to name one counts.
pub(super) const SETTINGS: [&str; 2] = ["tokenizer_config.json", "special_tokens_map.json"];
/// Training does not use these, but keeps them for an export.
const CARRIED: [&str; 3] = ["chat_template.jinja", "chat_template.json", GENERATION];
const GENERATION: &str = "generation_config.json";
/// The folder of a tokenizer's named chat templates, which are carried too.
pub const CHAT_TEMPLATES: &str = "additional_chat_templates";
/// Those that a hub is asked for, since its folders are not listed.
const USUAL_TEMPLATES: [&str; 2] = ["additional_chat_templates/tool_use.jinja", "additional_chat_templates/rag.jinja"];
/// The files of a folder or repository that a tokenizer is read from, where they exist.
pub const TOKENIZER_FILES: &[&str] = &[
    TOKENIZER,
    VOCAB,
    MERGES,
    TIKTOKEN,
    SETTINGS[0],
    SETTINGS[1],
    CARRIED[0],
    CARRIED[1],
    CARRIED[2],
    USUAL_TEMPLATES[0],
    USUAL_TEMPLATES[1],
];
/// End-of-text tokens, for a tokenizer whose settings name none.
const USUAL_ENDS: [&str; 5] = [END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]"];
const MAX_FILE_BYTES: u64 = 1 << 28;

/// Finds a file of the tokenizer by name.
type Find<'a> = &'a dyn Fn(&str) -> Result<Option<PathBuf>>;

pub(super) struct Pretrained {
    pub inner: tokenizers::Tokenizer,
    /// Each as its two halves with a space between.
    pub merges: Vec<String>,
    pub files: Vec<(String, Vec<u8>)>,
    settings: Vec<Value>,
}

pub(super) fn is_in(folder: &Path) -> bool {
    let has = |name| folder.join(name).is_file();
    has(TOKENIZER) || (has(VOCAB) && has(MERGES)) || has(TIKTOKEN)
}

impl Pretrained {
    /// `None` for bytes.
    pub fn load(spec: &TokenizerSpec) -> Result<Option<Self>> {
        let within = |folder: &Path, name: &str| Ok(Some(folder.join(name)).filter(|path| path.is_file()));
        let nowhere: Find = &|_| Ok(None);
        Ok(Some(match spec {
            TokenizerSpec::Bytes => return Ok(None),
            TokenizerSpec::Hub(id) => Self::from_files(spec, &|name| hub::download(id, name))?,
            TokenizerSpec::Path(path) if path.is_dir() => Self::from_files(spec, &|name| within(path, name))?,
            TokenizerSpec::Path(path) if path.ends_with(TOKENIZER) => {
                Self::new(spec, read_json(path)?, &|name| within(files::folder_of(path), name))?
            }
            TokenizerSpec::Path(path) if path.ends_with(TIKTOKEN) => {
                Self::from_tiktoken(spec, path, &|name| within(files::folder_of(path), name))?
            }
            TokenizerSpec::Path(path) => Self::new(spec, read_json(path)?, nowhere)?,
            TokenizerSpec::VocabAndMerges { vocab, merges } => Self::new(spec, read_bpe(vocab, merges)?, nowhere)?,
        }))
    }

    fn from_files(spec: &TokenizerSpec, find: Find) -> Result<Self> {
        if let Some(path) = find(TOKENIZER)? {
            return Self::new(spec, read_json(&path)?, find);
        }
        if let (Some(vocab), Some(merges)) = (find(VOCAB)?, find(MERGES)?) {
            return Self::new(spec, read_bpe(&vocab, &merges)?, find);
        }
        let kinds = format!("neither {TOKENIZER} nor {VOCAB} with {MERGES}, nor {TIKTOKEN}");
        let missing = || refused!("{spec} has {kinds}; transformers' save_pretrained writes them");
        Self::from_tiktoken(spec, &find(TIKTOKEN)?.ok_or_else(missing)?, find)
    }

    fn from_tiktoken(spec: &TokenizerSpec, path: &Path, find: Find) -> Result<Self> {
        let settings = find(SETTINGS[0])?.map(|path| read_json(&path)).transpose()?.unwrap_or_default();
        Self::new(spec, tiktoken::definition(path, &read_text(path)?, &settings)?, find)
    }

    pub fn new(spec: &TokenizerSpec, mut definition: Value, find: Find) -> Result<Self> {
        let mut files = vec![(TOKENIZER.into(), definition.to_string().into_bytes())];
        let mut settings = Vec::new();
        for name in SETTINGS {
            if let Some(json) = find(name)?.map(|path| read_json(&path)).transpose()? {
                files.push((name.into(), format!("{json:#}").into_bytes()));
                settings.push(json);
            }
        }
        for name in carried_names(find)? {
            files.extend(find(&name)?.map(|path| read_text(&path)).transpose()?.map(|text| (name, text.into_bytes())));
        }
        // Documents are encoded whole, and always alike.
        for setting in ["/truncation", "/padding", "/model/dropout"] {
            definition.pointer_mut(setting).map(Value::take);
        }
        let inner = tokenizers::Tokenizer::from_bytes(definition.to_string());
        let inner = inner.map_err(|cause| refused!("{spec} is no valid tokenizer: {cause}; give a {TOKENIZER}"))?;
        let merges = definition["model"]["merges"].as_array().into_iter().flatten().map(|merge| match merge {
            Value::Array(halves) => halves.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(" "),
            whole => whole.as_str().unwrap_or_default().into(),
        });
        let loaded = Self { inner, merges: merges.collect(), files, settings };
        match loaded.vocab_size() {
            1..=0x7fff_ffff => Ok(loaded),
            size => Err(refused!("{spec} has a vocabulary of {size}; use one of 1 to {} ids", i32::MAX)),
        }
    }

    /// One more than the largest id: some vocabularies have gaps.
    pub fn vocab_size(&self) -> usize {
        self.inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1)
    }

    pub fn encode(&self, text: &str) -> tokenizers::Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false)?.get_ids().to_vec())
    }

    /// The token that it puts before a text when it encodes, if any.
    pub fn bos(&self) -> Option<String> {
        match self.settings.iter().find_map(|settings| settings["add_bos_token"].as_bool()) {
            Some(false) => None,
            Some(true) => self.named("bos_token").or_else(|| self.added_first()),
            None => self.added_first(),
        }
    }

    pub fn eos(&self) -> Option<String> {
        let usual = || USUAL_ENDS.into_iter().find(|token| self.inner.token_to_id(token).is_some()).map(Into::into);
        self.named("eos_token").or_else(usual)
    }

    /// The token that the post-processor puts before a text of one token.
    pub fn added_first(&self) -> Option<String> {
        let text = tokenizers::Encoding::from_tokens(vec![tokenizers::Token::new(0, String::new(), (0, 0))], 0);
        let marked = self.inner.post_process(text, None, true).ok()?;
        let is_added = *marked.get_special_tokens_mask().first()? == 1;
        self.inner.id_to_token(*marked.get_ids().first()?).filter(|_| is_added)
    }

    /// The token that `generation_config.json` starts from when there is no prompt.
    pub fn generation_start(&self) -> Option<String> {
        let (_, text) = self.files.iter().find(|(name, _)| name == GENERATION)?;
        let id = serde_json::from_slice::<Value>(text).ok()?["bos_token_id"].as_u64()?;
        self.inner.id_to_token(id.try_into().ok()?)
    }

    fn named(&self, key: &str) -> Option<String> {
        let name = self.settings.iter().find_map(|json| json[key].as_str().or(json[key]["content"].as_str()));
        name.map(Into::into)
    }
}

/// The files to keep for an export, where they exist.
fn carried_names(find: Find) -> Result<BTreeSet<String>> {
    let mut names: BTreeSet<_> = CARRIED.into_iter().chain(USUAL_TEMPLATES).map(String::from).collect();
    let main_file = find(TOKENIZER).transpose().or_else(|| find(VOCAB).transpose()).transpose()?;
    if let Some(folder) = main_file.map(|path| path.with_file_name(CHAT_TEMPLATES)).filter(|folder| folder.is_dir()) {
        let entries = std::fs::read_dir(&folder).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
        let entries = entries.map_err(|cause| Error::reading(&folder, cause))?;
        let listed = entries.iter().map(|entry| format!("{CHAT_TEMPLATES}/{}", entry.file_name().display()));
        names.extend(listed.filter(|name| name.ends_with(".jinja")));
    }
    Ok(names)
}

/// The `tokenizer.json` that GPT-2's two files stand for.
fn read_bpe(vocab: &Path, merges: &Path) -> Result<Value> {
    let (vocab, merges) = (read_json(vocab)?, read_text(merges)?);
    let merges: Vec<&str> = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
    Ok(byte_level_bpe(vocab, &merges))
}

pub(super) fn byte_level_bpe(vocab: Value, merges: &[&str]) -> Value {
    let end = vocab.get(END_OF_TEXT).map(|id| special_token(id, END_OF_TEXT));
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    json!({
        "version": "1.0",
        "added_tokens": end.as_slice(),
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    })
}

pub(super) fn special_token(id: &Value, content: &str) -> Value {
    json!({"id": id, "content": content, "special": true,
           "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
}

fn read_json(path: &Path) -> Result<Value> {
    serde_json::from_str(&read_text(path)?)
        .map_err(|cause| refused!("{} is not valid JSON: {cause}; copy or save the tokenizer again", path.display()))
}

fn read_text(path: &Path) -> Result<String> {
    let bytes = files::read_start(path, MAX_FILE_BYTES).map_err(|cause| Error::reading(path, cause))?;
    if bytes.len() as u64 == MAX_FILE_BYTES {
        return Err(refused!(
            "{} has {} MiB or more, so it is no tokenizer; check the path",
            path.display(),
            MAX_FILE_BYTES >> 20
        ));
    }
    String::from_utf8(bytes).map_err(|_| refused!("{} is not text; give a {TOKENIZER}, or its folder", path.display()))
}
