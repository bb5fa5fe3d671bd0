//! A chat template, in the Jinja environment that transformers gives it.

use std::fmt::Write;

use chrono::NaiveDate;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind, Value};

use super::conversation::Conversation;
use super::{Checked, python};
use crate::tokenizer::Tokenizer;

/// The most work for one conversation: a unit is one instruction, or 64 bytes of text made.
const FUEL: u64 = 20_000_000;
/// The deepest nesting of macros and loops, which must fit a worker thread's stack.
const MAX_DEPTH: usize = 150;
const NAME: &str = "chat template";

pub(super) struct Template {
    environment: Environment<'static>,
}

impl Template {
    /// Compiles the tokenizer's template for rows with or without tools.
    pub fn of(tokenizer: &Tokenizer, has_tools: bool) -> Checked<Self> {
        let source = tokenizer.chat_template(has_tools).ok_or_else(|| {
            format!(
                "the tokenizer {} has no chat template; use an instruction-tuned model's tokenizer, or name a Jinja \
                 file in data.chat_template (--chat-template)",
                tokenizer.id().name()
            )
        })?;
        let mut environment = environment(tokenizer.chat_date()).map_err(explain)?;
        tokenizer.special_tokens().into_iter().for_each(|(name, token)| environment.add_global(name, token));
        // Jinja reads every line end as LF.
        let source = without_generation_tags(&source.replace("\r\n", "\n").replace('\r', "\n"));
        environment.add_template_owned(NAME, source).map_err(explain)?;
        Ok(Self { environment })
    }

    /// The text of a conversation. With `add_generation_prompt` it ends in the header of the assistant's next reply.
    pub fn render(&self, conversation: &Conversation, add_generation_prompt: bool) -> Checked<String> {
        let standard = [
            ("messages", conversation.messages.clone().into()),
            ("tools", ().into()),
            ("documents", ().into()),
            ("add_generation_prompt", add_generation_prompt.into()),
        ];
        let standard = standard.map(|(name, value): (&str, Value)| (Value::from(name), value));
        let variables = Value::from_pairs(standard.into_iter().chain(conversation.variables.iter().cloned()));
        self.environment.get_template(NAME).and_then(|template| template.render(variables)).map_err(explain)
    }
}

fn environment(date: NaiveDate) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_recursion_limit(MAX_DEPTH);
    python::imitate(&mut environment);
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(python::invalid(message)));
    environment.add_function("strftime_now", move |format: &str| {
        let mut text = String::new();
        let written = write!(text, "{}", date.and_time(chrono::NaiveTime::MIN).format(format));
        written.map(|()| text).map_err(|_| python::invalid(format!("{format:?} is no format of a date")))
    });
    Ok(environment)
}

/// Turns transformers' `{% generation %}` blocks into ones that only write their body.
fn without_generation_tags(source: &str) -> String {
    let is_padding = |c: char| c.is_whitespace() || c == '-' || c == '+';
    let plain = |tag: &str| match tag.split_once("%}").map(|(inside, _)| inside.trim_matches(is_padding)) {
        Some("generation") => tag.replacen("generation", "with", 1),
        Some("endgeneration") => tag.replacen("endgeneration", "endwith", 1),
        _ => tag.into(),
    };
    source.split("{%").map(plain).collect::<Vec<_>>().join("{%")
}

fn explain(error: Error) -> String {
    let way_out = "name another template in data.chat_template (--chat-template)";
    let place = error.line().map(|line| format!(" in its line {line}")).unwrap_or_default();
    let cause = error.detail().map_or_else(|| error.kind().to_string(), String::from);
    match error.kind() {
        ErrorKind::OutOfFuel => format!("the chat template does not end: it was stopped{place}; mend it, or {way_out}"),
        ErrorKind::SyntaxError => {
            format!("the chat template is not valid Jinja{place}: {cause}; mend it, or {way_out}")
        }
        _ => format!("the chat template fails{place}: {cause}; mend the conversation, or {way_out}"),
    }
}
