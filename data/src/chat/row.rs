//! Reads a row's columns into the messages that transformers' chat templates take.
//!
//! Values are the template engine's own, whose objects keep the order of their keys, as Python's do.

use minijinja::value::ValueKind;
use minijinja::{Value, context};

use super::Checked;

/// The columns that a conversation is read from. The first two hold its messages.
pub(crate) const COLUMNS: [&str; 8] =
    ["messages", "conversations", "prompt", "completion", "system", "tools", "documents", "chat_template_kwargs"];

const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];
/// ShareGPT's names for the roles. The value of a `function_call` is the JSON of one call, or of a list of them.
const SHAREGPT_ROLES: [(&str, &str); 5] = [
    ("human", "user"),
    ("gpt", "assistant"),
    ("function_call", "assistant"),
    ("observation", "tool"),
    ("function_response", "tool"),
];

pub(super) enum Row {
    Conversation(Conversation),
    Completion { prompt: String, completion: String },
}

/// All that a template gets from a row.
#[derive(Clone)]
pub(super) struct Conversation {
    pub messages: Vec<Value>,
    /// The template's other variables, such as `tools`.
    pub variables: Vec<(Value, Value)>,
    /// The number of leading messages that are a prompt, whose replies are not learned.
    prompt_messages: usize,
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

impl Row {
    pub fn parse(json: &str) -> Checked<Self> {
        let row: Value = serde_json::from_str(json).map_err(|cause| {
            // The position would be that in the selected columns, and not in the file.
            let cause = cause.to_string();
            let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
            format!("the conversation cannot be read ({cause}); mend or remove the row")
        })?;
        let mut messages = Vec::new();
        if let Some(system) = get(&row, "system").filter(Value::is_true) {
            messages.push(context! { role => "system", content => system });
        }
        let column = |name: &str| list(name, get(&row, name).unwrap_or_default());
        let prompt = get(&row, "prompt").unwrap_or_default();
        let completion = get(&row, "completion").unwrap_or_default();
        let (prompt, rest) = match COLUMNS[..2].iter().find(|name| get(&row, name).is_some()) {
            Some(name) => (Vec::new(), column(name)?),
            None => match (prompt.as_str(), completion.as_str()) {
                (Some(prompt), Some(completion)) => {
                    return Ok(Self::Completion { prompt: prompt.into(), completion: completion.into() });
                }
                _ if [prompt.kind(), completion.kind()] == [ValueKind::Seq; 2] => {
                    (column("prompt")?, column("completion")?)
                }
                _ => return Err("make \"prompt\" and \"completion\" both text, or both lists of messages".into()),
            },
        };
        let learned_messages = rest.len();
        for (index, value) in prompt.into_iter().chain(rest).enumerate() {
            let message = message(value).map_err(|problem| format!("message {} {problem}", index + 1))?;
            if index == 0 && role(&message) == "system" {
                messages.clear();
            }
            messages.push(message);
        }
        let prompt_messages = messages.len() - learned_messages;
        let conversation = Conversation { messages, variables: variables(&row)?, prompt_messages };
        if !conversation.replies().iter().any(|reply| reply.is_learned) {
            return Err("it has no target: there is no assistant's message to learn; add one, or remove the row".into());
        }
        Ok(Self::Conversation(conversation))
    }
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

    /// Replaces each content that is a list of text parts by their text.
    pub fn join_parts(&mut self) {
        for message in &mut self.messages {
            if let Some(text) = get(message, "content").as_ref().and_then(text_of_parts) {
                *message = with(message, "content", text.into());
            }
        }
    }

    /// A copy in which `change` has been applied to every string.
    pub fn map_strings(&self, change: &mut dyn FnMut(&str) -> String) -> Self {
        fn map(value: &Value, change: &mut dyn FnMut(&str) -> String) -> Value {
            match (value.as_str(), value.kind()) {
                (Some(text), _) => change(text).into(),
                (_, ValueKind::Seq) => items(value).map(|item| map(&item, change)).collect(),
                (_, ValueKind::Map) => Value::from_pairs(entries(value).map(|(key, item)| (key, map(&item, change)))),
                _ => value.clone(),
            }
        }
        Self {
            messages: self.messages.iter().map(|message| map(message, change)).collect(),
            variables: self.variables.iter().map(|(name, value)| (name.clone(), map(value, change))).collect(),
            ..*self
        }
    }
}

/// A message with transformers' keys. The error continues "message 3".
fn message(value: Value) -> Checked<Value> {
    let value = parsed(value);
    if value.kind() != ValueKind::Map {
        return Err("is not an object; write it as {\"role\": \"user\", \"content\": \"...\"}".into());
    }
    let [role_key, content_key] = if get(&value, "from").is_some() { ["from", "value"] } else { ["role", "content"] };
    let given = get(&value, role_key).ok_or(format!("has no \"role\"; give it one of {ROLES:?}"))?.to_string();
    let role = SHAREGPT_ROLES.iter().find(|(name, _)| *name == given).map_or(&*given, |(_, role)| role);
    if !ROLES.contains(&role) {
        let given: String = given.chars().take(40).collect();
        return Err(format!("has the unknown role {given:?}; use one of {ROLES:?}"));
    }
    // Tables give every message the keys of all the others, as nulls, which templates would take for values.
    let kept = entries(&value).filter(|(key, item)| !item.is_none() || key.as_str() == Some(content_key));
    let mut message = Value::from_pairs(kept.map(|(key, item)| match key.as_str() {
        Some(key) if key == role_key => ("role".into(), role.into()),
        Some(key) if key == content_key => ("content".into(), item),
        Some("tool_calls") => (key, parsed(item)),
        _ => (key, item),
    }));
    if given == "function_call" {
        let calls = parsed(get(&message, "content").unwrap_or_default());
        let calls = if calls.kind() == ValueKind::Seq { items(&calls).collect() } else { vec![calls] };
        let calls = calls.into_iter().map(|function| context! { type => "function", function });
        message = with(&with(&message, "content", "".into()), "tool_calls", calls.collect());
    }
    let calls = get(&message, "tool_calls").filter(Value::is_true);
    let is_call = |call: Value| get(&get(&call, "function").unwrap_or(call), "name").is_some();
    if calls.as_ref().is_some_and(|calls| calls.kind() != ValueKind::Seq || !items(calls).all(is_call)) {
        return Err("has a malformed tool call; give each one a \"name\" and its \"arguments\"".into());
    }
    if calls.is_none() {
        message = Value::from_pairs(entries(&message).filter(|(key, _)| key.as_str() != Some("tool_calls")));
    }
    match get(&message, "content") {
        None if calls.is_some() => Ok(message),
        None => Err(format!("has no {content_key:?}; give it its text")),
        Some(content) if content.as_str().is_some() || is_tool(role) || text_of_parts(&content).is_some() => {
            Ok(message)
        }
        Some(_) => Err(format!("has a {content_key:?} that is not text; give a string, or a list of text parts")),
    }
}

fn variables(row: &Value) -> Checked<Vec<(Value, Value)>> {
    let mut variables = Vec::new();
    for name in ["tools", "documents"] {
        let Some(value) = get(row, name).map(parsed).filter(Value::is_true) else { continue };
        let objects: Vec<Value> = list(name, value)?.into_iter().map(parsed).collect();
        if objects.iter().any(|object| object.kind() != ValueKind::Map) {
            return Err(format!("{name:?} holds something other than objects; mend or remove the row"));
        }
        variables.push((name.into(), objects.into()));
    }
    match get(row, "chat_template_kwargs").map(parsed) {
        Some(more) if more.kind() == ValueKind::Map => variables.extend(entries(&more)),
        Some(_) => return Err("\"chat_template_kwargs\" is not an object; mend or remove the row".into()),
        None => {}
    }
    Ok(variables)
}

fn list(column: &str, value: Value) -> Checked<Vec<Value>> {
    let value = parsed(value);
    let is_list = value.kind() == ValueKind::Seq;
    is_list.then(|| items(&value).collect()).ok_or(format!("{column:?} is not a list; mend or remove the row"))
}

/// The value of a string that holds JSON, which is how tables store objects of varying keys. Any other stays as it is.
fn parsed(value: Value) -> Value {
    value.as_str().and_then(|json| serde_json::from_str(json).ok()).unwrap_or(value)
}

/// The text of a content such as `[{"type": "text", "text": "Hi"}]`.
fn text_of_parts(content: &Value) -> Option<String> {
    let text = |part: Value| get(&part, "text")?.as_str().map(String::from);
    (content.kind() == ValueKind::Seq).then(|| items(content).map(text).collect())?
}

fn role(message: &Value) -> String {
    get(message, "role").unwrap_or_default().to_string()
}

fn is_tool(role: &str) -> bool {
    matches!(role, "tool" | "ipython")
}

/// An object's value under `key`, unless it is missing or null.
fn get(object: &Value, key: &str) -> Option<Value> {
    object.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

fn with(object: &Value, key: &str, value: Value) -> Value {
    Value::from_pairs(entries(object).chain([(key.into(), value)]))
}

/// The items of a list, or the keys of an object.
pub(super) fn items(value: &Value) -> impl Iterator<Item = Value> + use<> {
    value.try_iter().into_iter().flatten()
}

pub(super) fn entries(object: &Value) -> impl Iterator<Item = (Value, Value)> {
    items(object).map(|key| (key.clone(), object.get_item(&key).unwrap_or_default()))
}
