//! Finding a difference between two specs, for error messages.

use std::mem::discriminant;

use serde_json::{Value, json};

use crate::spec::ModelSpec;

/// The first setting by which `theirs` computes another function than `ours`, for a message.
pub(super) fn difference(ours: &ModelSpec, theirs: &ModelSpec) -> Option<String> {
    if !ours.mixers().map(discriminant).eq(theirs.mixers().map(discriminant)) {
        return Some("it has other layers than the model".into());
    }
    let (path, ours, theirs) = first_difference(&json!(ours.function()), &json!(theirs.function()))?;
    Some(format!("it has {} = {theirs:.100} where the model has {ours:.100}", path.trim_start_matches('.')))
}

/// The path to a value that differs, and both values.
fn first_difference(a: &Value, b: &Value) -> Option<(String, String, String)> {
    let under = |key: String, a, b| first_difference(a, b).map(|(path, a, b)| (format!(".{key}{path}"), a, b));
    match (a, b) {
        _ if a == b => None,
        (Value::Object(a), Value::Object(b)) if a.keys().eq(b.keys()) => {
            a.iter().find_map(|(key, a)| under(key.clone(), a, &b[key]))
        }
        (Value::Array(a), Value::Array(b)) if a.len() == b.len() => {
            a.iter().zip(b).enumerate().find_map(|(index, (a, b))| under(index.to_string(), a, b))
        }
        _ => Some((String::new(), a.to_string(), b.to_string())),
    }
}
