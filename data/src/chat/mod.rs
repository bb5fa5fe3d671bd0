//! Conversations: a row of a table becomes ids, and a mask of those that are targets.
//!
//! A row with messages is rendered by the model's chat template, as transformers' `apply_chat_template` does, and the
//! assistant's replies in that text are the targets. A row with a prompt and a completion needs no template.

mod conversation;
mod delimiters;
mod message;
mod probe;
mod python;
mod row;
mod template;
#[cfg(test)]
mod tests;
mod values;

use std::ops::Range;
use std::sync::OnceLock;

use conversation::Conversation;
use delimiters::Delimiters;
use probe::Forms;
use row::Row;
pub(crate) use row::{COLUMNS, NAMED, has_conversation};
use template::Template;

use crate::tokenizer::Tokenizer;

/// The most text that a conversation may have. Tokenizers need about a hundred times that in memory.
const MAX_BYTES: usize = 1 << 24;

/// A value, or what is wrong with a row. The caller adds the file and the line.
type Checked<T> = Result<T, String>;

/// A conversation's ids, and for each whether the model learns to predict it.
pub(crate) struct Example {
    pub ids: Vec<u32>,
    pub is_target: Vec<bool>,
}

/// Renders and tokenizes conversations. Threads share it.
pub(crate) struct Chat<'a> {
    tokenizer: &'a Tokenizer,
    /// The default template and the one for rows with tools, each compiled when a row first needs it.
    templates: [OnceLock<Checked<Template>>; 2],
    /// The forms of a message that each of the templates takes.
    forms: [OnceLock<Forms>; 2],
    /// What each of the templates puts around a reply.
    delimiters: [OnceLock<Checked<Delimiters>>; 2],
}

impl<'a> Chat<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, templates: Default::default(), forms: Default::default(), delimiters: Default::default() }
    }

    /// Tokenizes a row, which is a JSON object of [`COLUMNS`] and [`NAMED`].
    pub fn encode(&self, json: &str) -> Checked<Example> {
        check_size(json)?;
        let mut example = match Row::parse(json)? {
            Row::Conversation(conversation) => self.encode_conversation(conversation)?,
            Row::Completion { prompt, completion } => self.encode_completion(&prompt, &completion)?,
        };
        // Nothing comes before the first token to predict it from.
        example.is_target.iter_mut().take(1).for_each(|is_target| *is_target = false);
        if !example.is_target.contains(&true) {
            return Err("it has no target: no token of a reply is left to learn; add a reply, or remove the row".into());
        }
        Ok(example)
    }

    /// The text from which the model replies to a user's `message`.
    pub fn prompt(&self, message: &str) -> Checked<String> {
        self.template(false)?.render(&Conversation::of_question(message), true)
    }

    /// The texts with which the default template ends a reply. There are none if they cannot be found.
    pub fn reply_ends(&self) -> &[String] {
        self.delimiters(false).map_or(&[], Delimiters::ends)
    }

    /// A warning if any of those texts is not one token, so that an export cannot stop at it.
    pub fn reply_end_warning(&self) -> Option<String> {
        let ends = Vec::from_iter(self.reply_ends().iter().filter(|end| self.tokenizer.single_id(end).is_none()));
        (!ends.is_empty()).then(|| {
            format!(
                "the chat template ends a reply with {ends:?}, which is not one token, so an export's eos_token_id \
                 lacks it; give it to transformers as stop_strings and to vLLM as stop, or train with a \
                 data.chat_template that ends a reply with one token"
            )
        })
    }

    /// Whether any row has needed a template.
    pub fn has_rendered(&self) -> bool {
        self.templates.iter().any(|template| template.get().is_some())
    }

    fn encode_conversation(&self, mut conversation: Conversation) -> Checked<Example> {
        let has_tools = conversation.has_tools();
        let template = self.template(has_tools)?;
        self.forms[usize::from(has_tools)].get_or_init(|| Forms::of(template)).apply(&mut conversation);
        let mut text = template.render(&conversation, false)?;
        check_size(&text)?;
        let replies = self.delimiters(has_tools)?.find_targets(template, &conversation, &mut text)?;
        self.tokenize(&text, &replies)
    }

    fn encode_completion(&self, prompt: &str, completion: &str) -> Checked<Example> {
        let [bos, eos] = self.tokenizer.document_marks().map_err(|error| error.to_string())?;
        let text = [prompt, completion].concat();
        let completion = (!completion.is_empty()).then_some(prompt.len()..text.len());
        let mut example = self.tokenize(&text, completion.as_slice())?;
        if let Some(eos) = eos.filter(|eos| completion.is_none() || example.ids.last() != Some(eos)) {
            example.ids.push(eos);
            example.is_target.push(true);
        }
        if let Some(bos) = bos.filter(|_| !self.tokenizer.has_start_token(&example.ids)) {
            example.ids.insert(0, bos);
            example.is_target.insert(0, false);
        }
        Ok(example)
    }

    /// Tokenizes `text` whole. A token is a target if any of its bytes lies in one of `spans`.
    fn tokenize(&self, text: &str, spans: &[Range<usize>]) -> Checked<Example> {
        let unspellable = |cause| format!("cannot tokenize it: {cause}; remove what the tokenizer cannot spell");
        let (ids, offsets) = self.tokenizer.encode_with_offsets(text).map_err(unspellable)?;
        let mut is_target = vec![false; ids.len()];
        for span in spans {
            let first = offsets.partition_point(|&(_, end)| end <= span.start);
            let count = offsets[first..].partition_point(|&(start, _)| start < span.end);
            is_target[first..][..count].fill(true);
        }
        Ok(Example { ids, is_target })
    }

    fn template(&self, has_tools: bool) -> Checked<&Template> {
        let compile = || Template::of(self.tokenizer, has_tools);
        self.templates[usize::from(has_tools)].get_or_init(compile).as_ref().map_err(String::clone)
    }

    fn delimiters(&self, has_tools: bool) -> Checked<&Delimiters> {
        let learn = || Delimiters::learn(self.template(has_tools)?, &self.tokenizer.added_tokens());
        self.delimiters[usize::from(has_tools)].get_or_init(learn).as_ref().map_err(String::clone)
    }
}

fn check_size(text: &str) -> Checked<()> {
    if text.len() > MAX_BYTES {
        return Err(format!("the conversation has over {} MiB of text; split or remove it", MAX_BYTES >> 20));
    }
    Ok(())
}
