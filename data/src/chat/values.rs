//! Reading and editing the template engine's values, whose objects keep the order of their keys, as Python's do.

use minijinja::Value;

/// The value of a string that holds JSON, which is how tables store objects of varying keys. Any other stays as it is.
pub(super) fn parsed(value: Value) -> Value {
    value.as_str().and_then(|json| serde_json::from_str(json).ok()).unwrap_or(value)
}

/// An object's value under `key`, unless it is missing or null.
pub(super) fn get(object: &Value, key: &str) -> Option<Value> {
    object.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

/// A copy of `object` that has `value` under `key`.
pub(super) fn with(object: &Value, key: &str, value: Value) -> Value {
    Value::from_pairs(entries(object).chain([(key.into(), value)]))
}

/// The items of a list, or the keys of an object.
pub(super) fn items(value: &Value) -> impl Iterator<Item = Value> + use<> {
    value.try_iter().into_iter().flatten()
}

pub(super) fn entries(object: &Value) -> impl Iterator<Item = (Value, Value)> {
    items(object).map(|key| (key.clone(), object.get_item(&key).unwrap_or_default()))
}
