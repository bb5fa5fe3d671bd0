//! A trained model's tokenizer, for sampling from the model and for exporting it.

use std::path::Path;

use serde_json::{Value, json};

use super::id::Mark;
use super::pretrained::{self, Pretrained, SETTINGS, TOKENIZER};
use super::{BYTES_VOCAB_SIZE, Tokenizer, TokenizerId, bytes, tiktoken};
use crate::error::refused;
use crate::{Cursor, Error, Result, Special, TokenizerSpec};

/// transformers' class that takes `tokenizer.json` as it stands. Those of its families put their own rules in place.
const PLAIN_CLASS: &str = "PreTrainedTokenizerFast";

/// Text to ids and back, with the start and end tokens that a model was trained with.
pub struct Codec(Tokenizer);

impl Codec {
    /// The tokenizer in a checkpoint's or Hugging Face `folder`. Without one it is that which `trained`, a checkpoint's
    /// cursor, names, or else bytes if they fit the model's vocabulary.
    pub fn open(folder: &Path, vocab_size: usize, trained: Option<&Cursor>) -> Result<Self> {
        let recorded = trained.and_then(Cursor::tokenizer);
        let spec = match recorded {
            _ if pretrained::is_in(folder) => TokenizerSpec::Path(folder.into()),
            Some(recorded) if recorded.is_bytes() => TokenizerSpec::Bytes,
            Some(recorded) => TokenizerSpec::new(&recorded.name, Path::new("")),
            None if vocab_size == BYTES_VOCAB_SIZE => TokenizerSpec::Bytes,
            None => return Err(refused!("{} holds no tokenizer; put the model's {TOKENIZER} there", folder.display())),
        };
        let Some(recorded @ TokenizerId { bos, eos, .. }) = recorded else {
            return Tokenizer::load(&spec, &Special::Default, &Special::Default).map(Self);
        };
        let [bos, eos] = [bos, eos].map(|mark| mark.clone().map_or(Special::Off, |mark| Special::Token(mark.token)));
        let cause = match Tokenizer::load(&spec, &bos, &eos) {
            Ok(tokenizer) if tokenizer.id.same_as(recorded) => return Ok(Self(tokenizer)),
            Ok(_) => format!("{spec} is another one"),
            Err(error) => format!("it cannot be read ({error})"),
        };
        let folder = folder.display();
        Err(refused!("the model was trained with {recorded}, but {cause}; put its {TOKENIZER} in {folder}"))
    }

    /// The ids of a document that begins with `prompt`.
    pub fn encode(&self, prompt: &str) -> Result<Vec<i32>> {
        let ids = self.0.encode(prompt).map_err(|cause| refused!("cannot tokenise {prompt:?}: {cause}"))?;
        Ok(self.bos().into_iter().chain(ids.into_iter().map(|id| id as i32)).collect())
    }

    /// The text of `ids`. Those that the tokenizer lacks are left out, and half a character becomes U+FFFD.
    pub fn decode(&self, ids: &[i32]) -> Result<String> {
        let Some(pretrained) = &self.0.pretrained else {
            let bytes: Vec<u8> = ids.iter().filter_map(|&id| id.try_into().ok()).collect();
            return Ok(String::from_utf8_lossy(&bytes).into_owned());
        };
        let ids: Vec<u32> = ids.iter().filter_map(|&id| id.try_into().ok()).collect();
        pretrained.inner.decode(&ids, false).map_err(|cause| Error::Failed(format!("cannot decode {ids:?}: {cause}")))
    }

    /// The token before each document.
    pub fn bos(&self) -> Option<i32> {
        self.0.id.bos.as_ref().map(|mark| mark.id as i32)
    }

    /// The token after each document.
    pub fn eos(&self) -> Option<i32> {
        self.0.id.eos.as_ref().map(|mark| mark.id as i32)
    }

    /// One more than the tokenizer's largest id. The model's vocabulary may be larger.
    pub fn vocab_size(&self) -> usize {
        self.0.vocab_size()
    }

    /// The name and contents of each file by which transformers marks and encodes a text as training did.
    pub fn files(&self) -> Result<Vec<(String, Vec<u8>)>> {
        let bytes = bytes::as_pretrained()?;
        let pretrained = self.0.pretrained.as_ref().unwrap_or(&bytes);
        // Byte-level BPE has its own spelling of a byte such as "\n".
        let respell = |id| Some(Mark { token: pretrained.inner.id_to_token(id)?, id });
        let [bos, eos] = &self.0.id.mark_ids().map(|id| id.and_then(respell));
        let mut files = pretrained.files.clone();
        if pretrained.added_first().as_ref() != bos.as_ref().map(|mark| &mark.token) {
            edit(&mut files, TOKENIZER, |json| json["post_processor"] = bos.as_ref().map(put_first).into());
        }
        edit(&mut files, SETTINGS[0], |json| settle_class_and_start(json, pretrained, bos.as_ref()));
        if self.0.is_bytes() {
            // A text that spells the end token is only its bytes.
            edit(&mut files, SETTINGS[0], |json| json["split_special_tokens"] = json!(true));
        }
        for (key, mark) in [("bos_token", bos), ("eos_token", eos)] {
            let Some(Mark { token, .. }) = mark else { continue };
            for name in SETTINGS {
                if files.iter().any(|(other, _)| *other == name) {
                    edit(&mut files, name, |json| json[key] = json!(token));
                }
            }
        }
        Ok(files)
    }
}

fn settle_class_and_start(settings: &mut Value, pretrained: &Pretrained, bos: Option<&Mark>) {
    // The code that `auto_map` names is not kept.
    let has_own_code = settings.as_object_mut().and_then(|settings| settings.remove("auto_map")).is_some();
    if has_own_code || settings["tokenizer_class"].as_str().is_none_or(|class| class == tiktoken::CLASS) {
        settings["tokenizer_class"] = json!(PLAIN_CLASS);
        // GPT-2's files leave this name to its class.
        if let (None, Some(token)) = (settings.get("bos_token"), pretrained.generation_start()) {
            settings["bos_token"] = json!(token);
        }
    }
    if pretrained.bos().is_some() != bos.is_some() {
        settings["add_bos_token"] = json!(bos.is_some());
    }
}

/// The post-processor that starts every text with `bos`.
fn put_first(Mark { token, id }: &Mark) -> Value {
    let start = |type_id| json!({"SpecialToken": {"id": token, "type_id": type_id}});
    let text = |name, type_id| json!({"Sequence": {"id": name, "type_id": type_id}});
    json!({
        "type": "TemplateProcessing",
        "single": [start(0), text("A", 0)],
        "pair": [start(0), text("A", 0), start(1), text("B", 1)],
        "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]}},
    })
}

/// Changes the JSON object in the file `name`, which starts empty if there is none.
fn edit(files: &mut Vec<(String, Vec<u8>)>, name: &str, change: impl FnOnce(&mut Value)) {
    let old = files.extract_if(.., |(other, _)| *other == name).next();
    let mut json = Value::Object(old.and_then(|(_, text)| serde_json::from_slice(&text).ok()).unwrap_or_default());
    change(&mut json);
    files.push((name.into(), format!("{json:#}\n").into_bytes()));
}
