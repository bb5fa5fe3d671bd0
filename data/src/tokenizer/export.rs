//! The tokenizer files of an export, by which transformers 4 and 5 give a text the ids that it had in training.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tokenizers::ModelWrapper;

use super::class::{self, Class};
use super::definition::start_with;
use super::folder::{CONFIG, Files, GENERATION, SPECIAL_TOKENS_MAP};
use super::id::Mark;
use super::settings::LIST_KEYS;
use super::{Tokenizer, tiktoken};

impl Tokenizer {
    /// The name and contents of each of an export's tokenizer files.
    pub fn export_files(&self) -> Vec<(String, Vec<u8>)> {
        // Byte-level BPE has its own spelling of a byte such as "\n".
        let respell = |id| Some(Mark { token: self.pretrained.inner.id_to_token(id)?, id });
        let [bos, eos] = self.id.mark_ids().map(|id| id.and_then(respell));
        let texts = self.pretrained.files.texts.clone();
        let mut files = Files { texts, ..Files::of_definition(self.complete_definition(bos.as_ref())) };
        files.edit(CONFIG, |config| self.settle_config(config, bos.is_some()));
        for (key, mark) in [("bos_token", bos), ("eos_token", eos)] {
            for name in [CONFIG, SPECIAL_TOKENS_MAP] {
                if let (Some(Mark { token, .. }), true) = (&mark, files.texts.contains_key(name)) {
                    files.edit(name, |settings| settings[key] = json!(token));
                }
            }
        }
        files.contents()
    }

    /// The `tokenizer.json` with everything in it that the settings changed, for readers that look at nothing else.
    fn complete_definition(&self, bos: Option<&Mark>) -> Value {
        let pretrained = &self.pretrained;
        let inner = &pretrained.inner;
        let mut definition = pretrained.files.definition.clone();
        // Old files, such as GPT-2's, leave the type to be guessed, and llama.cpp's converter fails on them.
        if let ModelWrapper::BPE(_) = inner.get_model() {
            definition["model"]["type"] = json!("BPE");
        }
        if pretrained.class.is_some() {
            definition["normalizer"] = json!(inner.get_normalizer());
            definition["pre_tokenizer"] = json!(inner.get_pre_tokenizer());
            definition["decoder"] = json!(inner.get_decoder());
        }
        let added_tokens = BTreeMap::from_iter(inner.get_added_tokens_decoder()).into_iter().map(|(id, token)| {
            let mut entry = json!(token);
            entry["id"] = json!(id);
            entry
        });
        definition["added_tokens"] = added_tokens.collect();
        let start: Vec<_> = bos.iter().map(|mark| (mark.token.clone(), mark.id)).collect();
        if pretrained.post_processor_start() != start || pretrained.files.is_vocab_and_merges {
            definition["post_processor"] = bos.map(|mark| start_with(&mark.token, mark.id)).into();
        }
        definition
    }

    fn settle_config(&self, config: &mut Value, has_bos: bool) {
        // The code that `auto_map` names is not kept.
        let has_own_code = remove(config, "auto_map").is_some();
        if has_own_code || !config["tokenizer_class"].as_str().is_some_and(|class| self.can_keep_class(class, has_bos))
        {
            config["tokenizer_class"] = json!(class::PLAIN);
            // GPT-2's files leave this name to its class.
            if let (None, Some(token)) = (config.get("bos_token"), self.generation_start()) {
                config["bos_token"] = json!(token);
            }
        }
        // transformers 4 follows this key in some classes, and cannot load a list under the newer name.
        if config.get("add_bos_token").is_some() || self.pretrained.start_tokens.is_empty() == has_bos {
            config["add_bos_token"] = json!(has_bos);
        }
        if config[LIST_KEYS[0]].is_array() {
            config[LIST_KEYS[1]] = remove(config, LIST_KEYS[0]).into();
        }
        if self.is_bytes() {
            // A text that spells the end token is only its bytes.
            config["split_special_tokens"] = json!(true);
        }
    }

    /// Whether transformers 4 and 5 both have the class `name`, and give the run's ids with it.
    fn can_keep_class(&self, name: &str, has_bos: bool) -> bool {
        match Class::named(name) {
            Some(Class::Qwen3_5) => false,
            // That class discards the post-processor.
            Some(Class::GptNeoX) if has_bos => false,
            Some(class) => self.pretrained.class == Some(class),
            None => ![tiktoken::CLASS, "TokenizersBackend"].contains(&name),
        }
    }

    /// The token that `generation_config.json` starts from when there is no prompt.
    fn generation_start(&self) -> Option<String> {
        let id = self.pretrained.files.json(GENERATION)["bos_token_id"].as_u64()?;
        self.pretrained.inner.id_to_token(id.try_into().ok()?)
    }
}

fn remove(object: &mut Value, key: &str) -> Option<Value> {
    object.as_object_mut()?.remove(key)
}
