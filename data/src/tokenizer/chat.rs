//! What conversations need of a tokenizer: its chat templates, and the tokens that those refer to.

use std::path::Path;

use chrono::NaiveDate;
use serde_json::Value;

use super::Tokenizer;
use super::folder::{CHAT_TEMPLATE, CHAT_TEMPLATE_JSON, CHAT_TEMPLATES, CONFIG};
use super::settings::{Settings, content};
use crate::error::refused;
use crate::{Result, files};

const MAX_TEMPLATE_BYTES: u64 = 1 << 18;

/// The ids of a text, and the start and end of each one's bytes in it.
type IdsAndOffsets = (Vec<u32>, Vec<(usize, usize)>);

impl Tokenizer {
    /// The template that transformers takes for a conversation with or without tools.
    pub fn chat_template(&self, has_tools: bool) -> Option<String> {
        let files = &self.pretrained.files;
        let for_tools = files.texts.get(&format!("{CHAT_TEMPLATES}/tool_use.jinja")).filter(|_| has_tools);
        let in_settings = |name: &str| match &files.json(name)["chat_template"] {
            Value::Array(named) => {
                let find = |name: &str| named.iter().find(|entry| entry["name"] == name);
                find("tool_use").filter(|_| has_tools).or(find("default"))?["template"].as_str().map(String::from)
            }
            only => only.as_str().map(String::from),
        };
        let in_file = for_tools.or(files.texts.get(CHAT_TEMPLATE)).cloned();
        in_file.or_else(|| in_settings(CONFIG)).or_else(|| in_settings(CHAT_TEMPLATE_JSON))
    }

    /// Makes `source` the only template, also in the files that checkpoints and exports get.
    pub fn set_chat_template(&mut self, source: String) {
        let files = &mut self.pretrained.files;
        files.texts.retain(|name, _| !name.starts_with(CHAT_TEMPLATES) && name != CHAT_TEMPLATE_JSON);
        if files.json(CONFIG).get("chat_template").is_some() {
            files.edit(CONFIG, |config| config["chat_template"] = source.as_str().into());
        }
        files.texts.insert(CHAT_TEMPLATE.into(), source);
    }

    /// This tokenizer with the template in the file at `path`, if there is a path.
    pub fn with_chat_template(mut self, path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(self) };
        let fault = |problem: String| {
            refused!("data.chat_template (--chat-template) = {path:?}: {problem}; give the path of a Jinja file")
        };
        let bytes = files::read_start(path, MAX_TEMPLATE_BYTES).map_err(|cause| fault(cause.to_string()))?;
        if bytes.len() as u64 == MAX_TEMPLATE_BYTES {
            return Err(fault(format!("it has {} KiB or more", MAX_TEMPLATE_BYTES >> 10)));
        }
        let source = String::from_utf8(bytes).map_err(|_| fault("it is not UTF-8".into()))?;
        self.set_chat_template(source.replace("\r\n", "\n"));
        Ok(self)
    }

    /// The date that templates take for today's. A resumed run keeps that of its first start, and so its tokens.
    pub fn chat_date(&self) -> NaiveDate {
        self.today
    }

    /// [`chat_date`](Self::chat_date) as text, if a template asks for it.
    pub fn shown_chat_date(&self) -> Option<String> {
        let mut templates = [false, true].into_iter().filter_map(|has_tools| self.chat_template(has_tools));
        templates.any(|source| source.contains("strftime_now")).then(|| self.today.to_string())
    }

    /// The name and text of each token that a template has as a variable, such as `eos_token`.
    pub fn special_tokens(&self) -> Vec<(String, String)> {
        let settings = Settings::new(&self.pretrained.files, self.pretrained.class).map(|settings| settings.values);
        let settings = settings.unwrap_or_default();
        let named = settings.as_object().into_iter().flatten().filter(|(key, _)| key.ends_with("_token"));
        let named = named.map(|(key, entry)| (key.as_str(), content(entry)));
        // The run's own come last and win, as they do in its export.
        let own = ["bos_token", "eos_token"].into_iter().zip(self.id.mark_tokens());
        named.chain(own).filter_map(|(key, token)| Some((key.into(), token?.into()))).collect()
    }

    /// The text of each token that is matched whole, before the text around it is split into words.
    pub fn added_tokens(&self) -> Vec<String> {
        let added = self.pretrained.inner.get_added_vocabulary().get_vocab().keys();
        let mut tokens: Vec<String> = added.filter(|token| !token.trim().is_empty()).cloned().collect();
        tokens.sort();
        tokens
    }

    /// The id of a text that is one token.
    pub fn single_id(&self, text: &str) -> Option<u32> {
        self.pretrained.inner.token_to_id(text).filter(|_| !self.is_bytes())
    }

    pub fn encode_with_offsets(&self, text: &str) -> tokenizers::Result<IdsAndOffsets> {
        if self.is_bytes() {
            return Ok((self.encode(text)?, (0..text.len()).map(|at| (at, at + 1)).collect()));
        }
        let encoding = self.pretrained.inner.encode(text, false)?;
        Ok((encoding.get_ids().to_vec(), encoding.get_offsets().to_vec()))
    }
}
