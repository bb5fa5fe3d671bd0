//! A conversation as a chat template takes it, and the assistant's replies in it.

use minijinja::value::ValueKind;
use minijinja::{Value, context};

use super::message::{is_tool, role};
use super::values::{entries, get, items, with};

/// All that a template gets from a row.
#[derive(Clone)]
pub(super) struct Conversation {
    pub messages: Vec<Value>,
    /// The template's other variables, such as `tools`.
    pub variables: Vec<(Value, Value)>,
    /// The number of leading messages that are a prompt, whose replies are not learned.
    pub prompt_messages: usize,
}

/// One of the assistant's messages.
pub(super) struct Reply {
    /// The number of tools' results right before it.
    pub tool_results: usize,
    pub has_calls: bool,
    /// Whether it is the conversation's last message.
    pub is_last: bool,
    /// Whether its tokens are targets.
    pub is_learned: bool,
}

impl Conversation {
    pub fn new(messages: Vec<Value>) -> Self {
        Self { messages, variables: Vec::new(), prompt_messages: 0 }
    }

    pub fn of_question(content: impl Into<Value>) -> Self {
        Self::new(vec![context! { role => "user", content => content.into() }])
    }

    pub fn has_tools(&self) -> bool {
        self.variables.iter().any(|(name, _)| name.as_str() == Some("tools"))
    }

    /// The assistant's messages, in order. One with `"weight": 0` is not learned, as in OpenAI's format.
    pub fn replies(&self) -> Vec<Reply> {
        let replies = self.messages.iter().enumerate().filter(|(_, message)| role(message) == "assistant");
        let reply = |(index, message): (usize, &Value)| Reply {
            tool_results: self.messages[..index].iter().rev().take_while(|message| is_tool(&role(message))).count(),
            has_calls: get(message, "tool_calls").is_some(),
            is_last: index + 1 == self.messages.len(),
            is_learned: index >= self.prompt_messages && get(message, "weight").is_none_or(|weight| weight.is_true()),
        };
        replies.map(reply).collect()
    }

    /// A copy in which `change` has been applied to every string but the roles.
    pub fn map_strings(&self, change: &mut dyn FnMut(&str) -> String) -> Self {
        fn map(value: &Value, change: &mut dyn FnMut(&str) -> String) -> Value {
            match (value.as_str(), value.kind()) {
                (Some(text), _) => change(text).into(),
                (_, ValueKind::Seq) => items(value).map(|item| map(&item, change)).collect(),
                (_, ValueKind::Map) => Value::from_pairs(entries(value).map(|(key, item)| (key, map(&item, change)))),
                _ => value.clone(),
            }
        }
        let map_message = |message| with(&map(message, change), "role", role(message).into());
        Self {
            messages: self.messages.iter().map(map_message).collect(),
            variables: self.variables.iter().map(|(name, value)| (name.clone(), map(value, change))).collect(),
            ..*self
        }
    }
}
