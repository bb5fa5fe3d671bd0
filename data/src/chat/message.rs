//! One message of a conversation: checking it, and giving it the keys and forms that chat templates take.

use minijinja::value::ValueKind;
use minijinja::{Value, context};

use super::Checked;
use super::values::{entries, get, items, parsed, with};

const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];
/// ShareGPT's names for the roles. The value of a `function_call` is the JSON of one call, or of a list of them.
const SHAREGPT_ROLES: [(&str, &str); 5] = [
    ("human", "user"),
    ("gpt", "assistant"),
    ("function_call", "assistant"),
    ("observation", "tool"),
    ("function_response", "tool"),
];

/// A message with transformers' keys. The error continues "message 3".
pub(super) fn read(value: Value) -> Checked<Value> {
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
    let is_flag = |weight: &Value| [Value::from(0), 1.into(), false.into(), true.into()].contains(weight);
    if role == "assistant" && get(&message, "weight").is_some_and(|weight| !is_flag(&weight)) {
        return Err("has a \"weight\" other than 0 or 1; give 1 to learn the reply, or 0 to leave it out".into());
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

/// `message` with a content that is a list of text parts replaced by their text.
pub(super) fn with_joined_parts(message: &Value) -> Value {
    let text = get(message, "content").as_ref().and_then(text_of_parts);
    text.map_or_else(|| message.clone(), |text| with(message, "content", text.into()))
}

/// `message` with its calls' arguments as objects, where they are JSON text as in OpenAI's format.
pub(super) fn with_parsed_arguments(message: &Value) -> Value {
    fn parse(call: Value) -> Value {
        match (get(&call, "function"), get(&call, "arguments")) {
            (Some(function), _) => with(&call, "function", parse(function)),
            (None, Some(arguments)) => with(&call, "arguments", parsed(arguments)),
            (None, None) => call,
        }
    }
    let calls = get(message, "tool_calls").map(|calls| items(&calls).map(parse).collect());
    calls.map_or_else(|| message.clone(), |calls| with(message, "tool_calls", calls))
}

/// The text of a content such as `[{"type": "text", "text": "Hi"}]`.
fn text_of_parts(content: &Value) -> Option<String> {
    let text = |part: Value| get(&part, "text")?.as_str().map(String::from);
    (content.kind() == ValueKind::Seq).then(|| items(content).map(text).collect())?
}

pub(super) fn role(message: &Value) -> String {
    get(message, "role").unwrap_or_default().to_string()
}

pub(super) fn is_tool(role: &str) -> bool {
    matches!(role, "tool" | "ipython")
}
