//! Short conversations whose text shows what a template writes around a message, and which forms of one it takes.

use minijinja::{Value, context};

use super::Checked;
use super::conversation::Conversation;
use super::message;
use super::template::Template;

/// The text of the probing messages. It has nine letters and digits, as Mistral's ids of tool calls must.
pub(super) const QUESTION: &str = "Question1";
pub(super) const ANSWER: &str = "Answered1";
const ARGUMENT: &str = "Argument1";
const CALL: &str = "CallToOne";

/// Which of the forms that a message may have a template understands.
pub(super) struct Forms {
    /// A content that is a list of text parts.
    text_parts: bool,
    /// A tool call whose arguments are JSON text.
    text_arguments: bool,
}

impl Forms {
    pub fn of(template: &Template) -> Self {
        let render = |content: Value| template.render(&Conversation::of_question(content), false);
        let of_parts = render(vec![context! { type => "text", text => QUESTION }].into());
        let question = context! { role => "user", content => QUESTION };
        let calling = Conversation::new(vec![question, call(text_arguments())]);
        Self {
            text_parts: of_parts.is_ok() && of_parts == render(QUESTION.into()),
            text_arguments: template.render(&calling, false).is_ok(),
        }
    }

    /// Replaces the forms in `conversation` that the template does not understand.
    pub fn apply(&self, conversation: &mut Conversation) {
        for message in &mut conversation.messages {
            if !self.text_parts {
                *message = message::with_joined_parts(message);
            }
            if !self.text_arguments {
                *message = message::with_parsed_arguments(message);
            }
        }
    }
}

/// Renders short conversations with a template.
pub(super) struct Probe<'a> {
    pub template: &'a Template,
    pub added_tokens: &'a [String],
    /// The system message, for a template that needs one.
    pub start: Vec<Value>,
}

impl Probe<'_> {
    pub fn render(&self, messages: &[&Value], add_generation_prompt: bool) -> Checked<String> {
        let messages = self.start.iter().chain(messages.iter().copied()).cloned().collect();
        self.template.render(&Conversation::new(messages), add_generation_prompt)
    }

    /// What ends a tool call, if none of `ends` does, and the header of the reply to its result, if that is not `header`.
    pub fn tools(
        &self,
        question: &Value,
        answer: &Value,
        header: &str,
        is_open_ended: bool,
        ends: &[String],
    ) -> (Option<String>, Option<String>) {
        let [call, result] = self.call_and_result(question);
        let calling = self.render(&[question, &call], false).unwrap_or_default();
        let answered = self.render(&[question, &call, &result, answer], false).unwrap_or_default();
        let end = after(&calling, ARGUMENT).and_then(|tail| match is_open_ended {
            true => self.first_token(after(&answered, ARGUMENT)?.strip_prefix(tail)?),
            false if ends.iter().any(|end| tail.contains(end)) => None,
            false => self.last_token(tail),
        });
        let header = between(&answered, CALL, ANSWER)
            .filter(|before_reply| !before_reply.contains(header))
            .and_then(|before_reply| self.header(&[question, &call, &result], &[before_reply]).ok()?);
        (end.map(String::from), header)
    }

    /// Whether two tools' results in a row have `header` twice.
    pub fn follows_each_result(&self, question: &Value, answer: &Value, header: &str) -> bool {
        let [call, result] = self.call_and_result(question);
        let text = self.render(&[question, &call, &result, &result, answer], false).unwrap_or_default();
        between(&text, ARGUMENT, ANSWER).is_some_and(|results| results.matches(header).count() > 1)
    }

    /// The header of a reply to `messages`: the generation prompt, as far as each text `before_replies` has it too.
    /// Those texts lie between the last message's content and a reply's.
    pub fn header(&self, messages: &[&Value], before_replies: &[&str]) -> Checked<Option<String>> {
        let [closed, prompting] = [false, true].map(|add_generation_prompt| {
            let text = self.render(messages, add_generation_prompt)?;
            Ok::<_, String>(after(&text, CALL).or(after(&text, QUESTION)).unwrap_or_default().to_owned())
        });
        let prompting = prompting?;
        let end = before_replies.iter().map(|text| self.shared_start(&prompting, text)).min().unwrap_or(0);
        // Without a generation prompt, as in Mistral's template, the text that closes the last message is the header.
        let start = Some(self.shared_start(&prompting, &closed?)).filter(|&start| start < end).unwrap_or(0);
        Ok(Some(prompting[start..end].to_owned()).filter(|header| !header.trim().is_empty()))
    }

    /// A message that calls a tool, and the tool's message. The arguments are an object, unless the template takes only
    /// text, as DeepSeek-V3's does.
    fn call_and_result(&self, question: &Value) -> [Value; 2] {
        let with_object = call(context! { argument => ARGUMENT });
        let is_taken = self.render(&[question, &with_object], false).is_ok();
        [
            if is_taken { with_object } else { call(text_arguments()) },
            context! { role => "tool", name => "call", tool_call_id => CALL, content => CALL },
        ]
    }

    /// The length of the longest start of `text` that `other` shares, and that ends inside no added token.
    fn shared_start(&self, text: &str, other: &str) -> usize {
        let shared = text.chars().zip(other.chars()).take_while(|(a, b)| a == b).map(|(c, _)| c.len_utf8()).sum();
        let tokens = self.added_tokens.iter().flat_map(|token| text.match_indices(token));
        tokens.filter(|(at, token)| shared < at + token.len()).map(|(at, _)| at).fold(shared, usize::min)
    }

    /// The added token with which `text` ends, but for white space.
    pub fn last_token<'t>(&self, text: &'t str) -> Option<&'t str> {
        let text = text.trim_end();
        let len = self.added_tokens.iter().filter(|token| text.ends_with(*token)).map(String::len).max()?;
        Some(&text[text.len() - len..])
    }

    pub fn first_token<'t>(&self, text: &'t str) -> Option<&'t str> {
        let found = self.added_tokens.iter().filter_map(|token| text.match_indices(token).next());
        found.min_by_key(|&(at, token)| (at, usize::MAX - token.len())).map(|(_, token)| token)
    }
}

/// An assistant's message that calls a tool.
fn call(arguments: Value) -> Value {
    let calls = vec![context! { type => "function", id => CALL, function => context! { name => "call", arguments } }];
    context! { role => "assistant", content => "", tool_calls => calls }
}

fn text_arguments() -> Value {
    format!(r#"{{"argument": "{ARGUMENT}"}}"#).into()
}

pub(super) fn after<'t>(text: &'t str, mark: &str) -> Option<&'t str> {
    text.rsplit_once(mark).map(|(_, after)| after)
}

pub(super) fn between<'t>(text: &'t str, first: &str, second: &str) -> Option<&'t str> {
    after(text.split_once(second)?.0, first)
}
