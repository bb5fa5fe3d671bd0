//! Text to ids, and the start (BOS) and end (EOS) tokens around each document.

mod bytes;
mod chat;
mod class;
mod definition;
mod export;
mod folder;
mod id;
mod pretrained;
mod sentencepiece;
mod settings;
mod spec;
mod teacher;
#[cfg(test)]
mod tests;
mod tiktoken;
mod weights;

use std::path::Path;
use std::sync::Once;

use chrono::NaiveDate;
pub use folder::{CHAT_TEMPLATE, CHAT_TEMPLATES, TOKENIZER_FILES, download_tokenizer};
pub(crate) use id::ChatUse;
pub use id::TokenizerId;
use id::{BYTES_HASH, Mark, fingerprint};
use pretrained::Pretrained;
pub use spec::{Special, TokenizerSpec};
pub use weights::StartingWeights;
use xxhash_rust::xxh3::Xxh3;

use crate::error::refused;
use crate::{Error, Result};

/// How much of a tokenizer's files decides its ids.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    /// The definition and its settings, as in transformers.
    WithSettings,
    /// The definition alone, as in release 0.1.0. Its runs must go on with the ids that they began with.
    DefinitionOnly,
}

pub(crate) struct Tokenizer {
    spec: TokenizerSpec,
    pretrained: Pretrained,
    id: TokenizerId,
    /// The ids that release 0.1.0 put around a document with the same options, which its token files record.
    former_mark_ids: [Option<u32>; 2],
    /// Whether neither the files nor the user said how a document ends. That matters only to text.
    lacks_eos: bool,
    /// Whether the tokenizer puts several tokens before a text, and the user chose none. That too matters only to text.
    has_several_starts: bool,
    /// Whether the run's weights have learned this tokenizer's ids, so that no error may suggest another tokenizer.
    is_tied_to_weights: bool,
    /// Whether a new run's pretrained weights have learned the ids that the settings give, and not those of 0.1.0.
    needs_settings: bool,
    former_reading_warning: Once,
    /// The date that chat templates take for today's.
    today: NaiveDate,
}

impl Tokenizer {
    pub fn load(spec: &TokenizerSpec, bos: &Special, eos: &Special) -> Result<Self> {
        Self::read(spec, bos, eos, Reading::WithSettings)
    }

    fn read(spec: &TokenizerSpec, bos: &Special, eos: &Special, reading: Reading) -> Result<Self> {
        let name_key = |error| match error {
            Error::Refused(message) => refused!("data.tokenizer (--tokenizer): {message}"),
            failure => failure,
        };
        let marks_of = |pretrained: &Pretrained| {
            let bos = mark(spec, pretrained, "bos", bos, pretrained.start_tokens.first());
            let eos = mark(spec, pretrained, "eos", eos, pretrained.end_token.as_ref());
            [bos, eos]
        };
        let mut pretrained = Pretrained::define(spec).map_err(name_key)?;
        let former_mark_ids = marks_of(&pretrained).map(|mark| Some(mark.ok()??.id));
        let mut hash = fingerprint(&pretrained);
        let mut definition_hash = None;
        if reading == Reading::WithSettings {
            pretrained.apply_settings().map_err(name_key)?;
            definition_hash = Some(std::mem::replace(&mut hash, fingerprint(&pretrained)));
        }
        let [start, end] = marks_of(&pretrained);
        let vocab_size = pretrained.vocab_size();
        Ok(Self {
            id: TokenizerId {
                name: spec.to_string(),
                hash,
                definition_hash,
                vocab_size,
                bos: start?,
                eos: end?,
                chat: None,
            },
            spec: spec.clone(),
            former_mark_ids,
            lacks_eos: *eos == Special::Default && pretrained.end_token.is_none(),
            has_several_starts: *bos == Special::Default && pretrained.start_tokens.len() > 1,
            is_tied_to_weights: false,
            needs_settings: false,
            former_reading_warning: Once::new(),
            today: chrono::Local::now().date_naive(),
            pretrained,
        })
    }

    pub fn id(&self) -> &TokenizerId {
        &self.id
    }

    /// A hash that changes with anything that could change a text's ids. It is stricter than the hash in
    /// [`TokenizerId`].
    pub fn cache_key(&self) -> u128 {
        let mut hasher = Xxh3::new();
        hasher.update(format!("{:?}", (&self.id.hash, &self.id.definition_hash)).as_bytes());
        self.files().iter().for_each(|(_, contents)| hasher.update(contents));
        hasher.digest128()
    }

    pub fn is_bytes(&self) -> bool {
        self.id.hash == BYTES_HASH
    }

    pub fn vocab_size(&self) -> usize {
        self.id.vocab_size
    }

    /// The name and contents of each file that a checkpoint keeps, from which the same tokenizer is read again.
    pub fn files(&self) -> Vec<(String, Vec<u8>)> {
        let mut files = self.pretrained.files.contents();
        files.retain(|(name, _)| self.spec != TokenizerSpec::Bytes || name == CHAT_TEMPLATE);
        files
    }

    /// The ids of the BOS and the EOS token around each document.
    pub fn document_marks(&self) -> Result<[Option<u32>; 2]> {
        let name = &self.id.name;
        if self.lacks_eos {
            return Err(refused!(
                "the tokenizer {name} names no end-of-text token; set data.eos (--eos) to one, or false"
            ));
        }
        if self.has_several_starts {
            return Err(refused!(
                "the tokenizer {name} starts a text with {:?}, but a document gets one start token at most; put them \
                 in the text and set data.bos (--bos) to false",
                self.pretrained.start_tokens
            ));
        }
        Ok(self.id.mark_ids())
    }

    /// Whether the `ids` of a text begin with the start token already, as they do if a chat template made the text.
    pub fn has_start_token(&self, ids: &[u32]) -> bool {
        let Some(Mark { token, id }) = &self.id.bos else { return false };
        // An ordinary token that `data.bos` names may well be a text's first word too.
        let is_added = || self.pretrained.inner.get_added_vocabulary().get_vocab().contains_key(token);
        ids.first() == Some(id) && !self.id.ignores_settings() && is_added()
    }

    /// The ids of `text` alone, with no start or end token.
    pub fn encode(&self, text: &str) -> tokenizers::Result<Vec<u32>> {
        if self.is_bytes() { Ok(text.bytes().map(u32::from).collect()) } else { self.pretrained.encode(text) }
    }

    /// The text of `ids`. Ids that the tokenizer lacks are left out, and half a character becomes U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> tokenizers::Result<String> {
        if self.spec != TokenizerSpec::Bytes {
            return self.pretrained.inner.decode(ids, false);
        }
        let bytes: Vec<u8> = ids.iter().filter_map(|&id| id.try_into().ok()).collect();
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Refuses token files whose `PREFIX.json`, at `path`, records another tokenizer or other tokens around documents.
    pub fn check_record(&self, recorded: &TokenizerId, path: &Path) -> Result<()> {
        let path = path.display();
        let own = &self.id;
        let fits = |[bos, eos]: [Option<u32>; 2]| {
            let [recorded_bos, recorded_eos] = recorded.mark_ids();
            [bos == recorded_bos, eos == recorded_eos || self.lacks_eos]
        };
        let as_formerly = recorded.ignores_settings() && fits(self.former_mark_ids) == [true; 2];
        let or_set = match fits(own.mark_ids()) {
            _ if !own.same_ids_as(recorded) && self.is_tied_to_weights => String::new(),
            _ if !own.same_ids_as(recorded) => format!("set data.tokenizer = {:?}, or ", recorded.name),
            [true, true] if own.hash == recorded.hash || !recorded.ignores_settings() => return Ok(()),
            fitting if (fitting == [true; 2] || as_formerly) && self.needs_settings => {
                return Err(refused!(
                    "{path} is of release 0.1.0, which left out settings of the tokenizer {0}, so the weights of \
                     model.from would get other ids than they have learned; prepare the text again with --tokenizer \
                     {0}. To train on these ids on purpose, set data.replace_tokenizer = true",
                    own.name
                ));
            }
            fitting if fitting == [true; 2] || as_formerly => {
                self.former_reading_warning.call_once(|| {
                    tracing::warn!(
                        "{path} is of release 0.1.0, which left out settings of the tokenizer {}; prepare the text \
                         again to get the ids of transformers",
                        own.name
                    );
                });
                return Ok(());
            }
            [false, _] => format!("set data.bos = {}, or ", id::setting(&recorded.bos)),
            [true, _] => format!("set data.eos = {}, or ", id::setting(&recorded.eos)),
        };
        Err(refused!(
            "{path} records {recorded}, but this run has {own}; {or_set}prepare the text again with --tokenizer {}",
            own.name
        ))
    }
}

/// The start or end token that `choice` stands for. `key` is `bos` or `eos`, and `own` the tokenizer's default.
fn mark(
    spec: &TokenizerSpec,
    pretrained: &Pretrained,
    key: &str,
    choice: &Special,
    own: Option<&String>,
) -> Result<Option<Mark>> {
    let token = match (choice, own) {
        (Special::Token(token), _) | (Special::Default, Some(token)) => token.clone(),
        _ => return Ok(None),
    };
    let id =
        if *spec == TokenizerSpec::Bytes { bytes::token_to_id(&token) } else { pretrained.inner.token_to_id(&token) };
    let id = id.ok_or_else(|| {
        refused!(
            "data.{key} (--{key}) = {token:?}: the tokenizer {spec} has no such token; name one of its tokens, or false"
        )
    })?;
    Ok(Some(Mark { token, id }))
}
