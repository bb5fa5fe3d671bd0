//! Reads a row's columns into the messages that transformers' chat templates take.

use minijinja::value::ValueKind;
use minijinja::{Value, context};

use super::Checked;
use super::conversation::Conversation;
use super::message::{self, role};
use super::values::{entries, get, items, parsed};

/// The columns that a conversation is read from. The first two hold its messages.
pub(crate) const COLUMNS: [&str; 8] =
    ["messages", "conversations", "prompt", "completion", "system", "tools", "documents", "chat_template_kwargs"];
/// The key under which a row has the messages of a column that `data.field` names, if that is neither of those two.
pub(crate) const NAMED: &str = "field";

/// Whether the columns that a row or a table `has` make up a conversation.
pub(crate) fn has_conversation(has: impl Fn(&str) -> bool) -> bool {
    has("messages") || has("conversations") || (has("prompt") && has("completion"))
}

pub(super) enum Row {
    Conversation(Conversation),
    Completion { prompt: String, completion: String },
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
        let (prompt, rest) = match [NAMED, COLUMNS[0], COLUMNS[1]].into_iter().find(|name| get(&row, name).is_some()) {
            Some(NAMED) => {
                let named = column(NAMED)?;
                (prompt_before(&named, prompt)?, named)
            }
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
            let message = message::read(value).map_err(|problem| format!("message {} {problem}", index + 1))?;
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

/// The messages that come before those of a `named` column. One that starts with a reply is the completion of the
/// row's `prompt`, as `chosen` is in TRL's rows with an explicit prompt. Any other holds its prompt already.
fn prompt_before(named: &[Value], prompt: Value) -> Checked<Vec<Value>> {
    let first = named.first().and_then(|first| message::read(first.clone()).ok());
    if !prompt.is_true() || first.is_none_or(|first| role(&first) != "assistant") {
        return Ok(Vec::new());
    }
    let is_object = |item: Value| item.kind() == ValueKind::Map;
    if prompt.as_str().is_some() && !items(&parsed(prompt.clone())).next().is_some_and(is_object) {
        return Ok(vec![context! { role => "user", content => prompt }]);
    }
    list("prompt", prompt)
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
    match get(row, "chat_template_kwargs").map(parsed).filter(Value::is_true) {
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
