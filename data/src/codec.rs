//! A trained model's tokenizer, for sampling from the model and for exporting it.

use std::path::Path;

use crate::chat::Chat;
use crate::error::refused;
use crate::tokenizer::Tokenizer;
use crate::{Cursor, Error, Result};

/// Text to ids and back, with the start and end tokens that a model was trained with.
pub struct Codec(Tokenizer);

impl Codec {
    /// Loads the tokenizer in a checkpoint's or Hugging Face `folder`. If there is none, it takes the tokenizer that
    /// the checkpoint's cursor `trained` records, or else bytes if they fit the model's vocabulary.
    pub fn open(folder: &Path, vocab_size: usize, trained: Option<&Cursor>) -> Result<Self> {
        Tokenizer::of_model(folder, vocab_size, trained.and_then(Cursor::tokenizer)).map(Self)
    }

    /// The ids of a document that begins with `prompt`.
    pub fn encode(&self, prompt: &str) -> Result<Vec<i32>> {
        let ids = self.0.encode(prompt).map_err(|cause| refused!("cannot tokenize {prompt:?}: {cause}"))?;
        let bos = self.bos().filter(|_| !self.0.has_start_token(&ids));
        Ok(bos.into_iter().chain(ids.into_iter().map(|id| id as i32)).collect())
    }

    /// The ids from which the model replies to a user's `message`, by its chat template, and the texts that end the
    /// reply.
    pub fn encode_chat(&self, message: &str) -> Result<(Vec<i32>, Vec<String>)> {
        if self.0.chat_template(false).is_none() {
            return Err(refused!(
                "--chat: the model has no chat template; leave --chat out, or put a chat_template.jinja in its folder"
            ));
        }
        let chat = Chat::new(&self.0);
        let text = chat.prompt(message).map_err(|problem| refused!("--chat: {problem}"))?;
        let ids = self.0.encode(&text).map_err(|cause| refused!("cannot tokenize {text:?}: {cause}"))?;
        Ok((ids.into_iter().map(|id| id as i32).collect(), chat.reply_ends().to_vec()))
    }

    /// A warning if the chat template ends a reply with a text that `eos_token_id` cannot hold.
    pub fn reply_end_warning(&self) -> Option<String> {
        Chat::new(&self.0).reply_end_warning()
    }

    /// The text of `ids`. Ids that the tokenizer lacks are left out, and half a character becomes U+FFFD.
    pub fn decode(&self, ids: &[i32]) -> Result<String> {
        let ids: Vec<u32> = ids.iter().filter_map(|&id| id.try_into().ok()).collect();
        self.0.decode(&ids).map_err(|cause| Error::Failed(format!("cannot decode {ids:?}: {cause}")))
    }

    /// The BOS token, before each document.
    pub fn bos(&self) -> Option<i32> {
        self.0.id().mark_ids()[0].map(|id| id as i32)
    }

    /// The EOS token, after each document.
    pub fn eos(&self) -> Option<i32> {
        self.0.id().mark_ids()[1].map(|id| id as i32)
    }

    /// One more than the tokenizer's largest id. The model's vocabulary may be larger.
    pub fn vocab_size(&self) -> usize {
        self.0.vocab_size()
    }

    /// The name and contents of each tokenizer file, with which transformers gives a text the ids that training gave
    /// it.
    pub fn files(&self) -> Result<Vec<(String, Vec<u8>)>> {
        Ok(self.0.export_files())
    }
}
