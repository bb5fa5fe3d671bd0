//! Text to ids, and the tokens around each document.

mod bytes;
mod codec;
mod id;
mod pretrained;
#[cfg(test)]
mod tests;
mod tiktoken;

use std::path::Path;

pub use codec::Codec;
pub(crate) use id::TokenizerId;
use id::{BYTES_HASH, Mark, fingerprint};
use pretrained::Pretrained;
pub use pretrained::{CHAT_TEMPLATES, TOKENIZER_FILES};

use crate::error::refused;
use crate::{DataOptions, Error, Result, Special, TokenizerSpec};

const BYTES_VOCAB_SIZE: usize = 257;
const BYTES_END: u32 = 256;
/// What `bytes` calls its last id.
const END_OF_TEXT: &str = "<|endoftext|>";

pub(crate) struct Tokenizer {
    /// `None` for bytes, unless they come from an export's files.
    pretrained: Option<Pretrained>,
    id: TokenizerId,
    /// Neither its files nor the user said how a document ends. That matters only to text.
    lacks_eos: bool,
}

impl Tokenizer {
    /// The one that the options name, or else the model's, or else bytes if they fit the vocabulary.
    pub fn for_run(options: &DataOptions) -> Result<Option<Self>> {
        let of_model = options.model_folder.clone().filter(|folder| pretrained::is_in(folder)).map(TokenizerSpec::Path);
        let bytes = options.vocab_size.is_none_or(|size| size == BYTES_VOCAB_SIZE).then_some(TokenizerSpec::Bytes);
        let spec = options.tokenizer.clone().or(of_model).or(bytes);
        spec.map(|spec| Self::load(&spec, &options.bos, &options.eos)).transpose()
    }

    pub fn load(spec: &TokenizerSpec, bos: &Special, eos: &Special) -> Result<Self> {
        let pretrained = Pretrained::load(spec).map_err(|error| match error {
            Error::Refused(message) => refused!("data.tokenizer (--tokenizer): {message}"),
            failure => failure,
        })?;
        let (own_bos, own_eos) = match &pretrained {
            Some(pretrained) => (pretrained.bos(), pretrained.eos()),
            None => (None, Some(END_OF_TEXT.into())),
        };
        let lacks_eos = *eos == Special::Default && own_eos.is_none();
        let mark = |key: &str, special: &Special, own: Option<String>| {
            let token = match special {
                Special::Default => own,
                Special::Off => None,
                Special::Token(token) => Some(token.clone()),
            };
            let mark = token.map(|token| match id_of(pretrained.as_ref(), &token) {
                Some(id) => Ok(Mark { token, id }),
                None => Err(refused!(
                    "data.{key} (--{key}) = {token:?}: the tokenizer {spec} has no such token; name one of its tokens, or false"
                )),
            });
            mark.transpose()
        };
        let hash = pretrained.as_ref().map(fingerprint).filter(|hash| hash != bytes::FINGERPRINT);
        let id = TokenizerId {
            name: spec.to_string(),
            hash: hash.unwrap_or_else(|| BYTES_HASH.into()),
            vocab_size: pretrained.as_ref().map_or(BYTES_VOCAB_SIZE, Pretrained::vocab_size),
            bos: mark("bos", bos, own_bos)?,
            eos: mark("eos", eos, own_eos)?,
        };
        Ok(Self { pretrained, id, lacks_eos })
    }

    pub fn id(&self) -> &TokenizerId {
        &self.id
    }

    pub fn is_bytes(&self) -> bool {
        self.id.is_bytes()
    }

    pub fn vocab_size(&self) -> usize {
        self.id.vocab_size
    }

    /// The name and contents of each file, as a Hugging Face folder holds them.
    pub fn files(&self) -> &[(String, Vec<u8>)] {
        self.pretrained.as_ref().map_or(&[], |pretrained| &pretrained.files)
    }

    /// The ids before and after each document.
    pub fn document_marks(&self) -> Result<[Option<u32>; 2]> {
        if self.lacks_eos {
            let name = &self.id.name;
            return Err(refused!(
                "the tokenizer {name} names no end-of-text token; set data.eos (--eos) to one, or false"
            ));
        }
        Ok(self.id.mark_ids())
    }

    /// The ids of `text` alone, with no start or end token.
    pub fn encode(&self, text: &str) -> tokenizers::Result<Vec<u32>> {
        match &self.pretrained {
            Some(pretrained) if !self.is_bytes() => pretrained.encode(text),
            _ => Ok(text.bytes().map(u32::from).collect()),
        }
    }

    /// Refuses token files whose `PREFIX.json`, at `path`, records another tokenizer or other tokens around documents.
    pub fn check_record(&self, recorded: &TokenizerId, path: &Path) -> Result<()> {
        let ([bos, eos], [recorded_bos, recorded_eos]) = (self.id.mark_ids(), recorded.mark_ids());
        let setting = if !self.id.same_ids_as(recorded) {
            format!("data.tokenizer = {:?}", recorded.name)
        } else if bos != recorded_bos {
            format!("data.bos = {}", id::setting(&recorded.bos))
        } else if eos != recorded_eos && !self.lacks_eos {
            format!("data.eos = {}", id::setting(&recorded.eos))
        } else {
            return Ok(());
        };
        let (path, own) = (path.display(), &self.id);
        Err(refused!("{path} records {recorded}, but this run has {own}; set {setting}, or prepare the text again"))
    }
}

fn id_of(pretrained: Option<&Pretrained>, token: &str) -> Option<u32> {
    match (pretrained, token.as_bytes()) {
        (Some(pretrained), _) => pretrained.inner.token_to_id(token),
        (None, &[byte]) => Some(byte.into()),
        (None, _) => (token == END_OF_TEXT).then_some(BYTES_END),
    }
}
