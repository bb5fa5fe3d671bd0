//! What chat templates expect of Python: its methods, its way of writing numbers, and `json.dumps` as `tojson`.

use std::sync::LazyLock;

use minijinja::value::{Kwargs, StringInput, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters};
use minijinja_contrib::pycompat::unknown_method_callback;

use super::values::{entries, items};

/// The deepest nesting that is written. A template can build a value that holds itself.
const MAX_DEPTH: usize = 200;
const MAX_INDENT: usize = 1 << 10;

/// What Python strips by default: Unicode's white space, and ASCII's four separators.
static WHITESPACE: LazyLock<String> =
    LazyLock::new(|| ('\0'..='\u{3000}').filter(|c| c.is_whitespace() || ('\x1c'..='\x1f').contains(c)).collect());

pub(super) fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

pub(super) fn imitate(environment: &mut Environment) {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    environment.set_unknown_method_callback(|state, value, method, arguments| match (method, arguments) {
        ("strip" | "lstrip" | "rstrip", []) => {
            unknown_method_callback(state, value, method, &[WHITESPACE.as_str().into()])
        }
        _ => unknown_method_callback(state, value, method, arguments),
    });
    environment.add_filter("trim", trim);
    environment.add_test("iterable", |value: &Value| matches!(value.kind(), Undefined | String | Seq | Map | Iterable));
    environment.add_test("sequence", |value: &Value| matches!(value.kind(), Undefined | String | Seq | Map));
    environment.add_filter("tojson", tojson);
    environment.add_filter("string", |value: &Value| as_float(value).map_or_else(|| value.to_string(), float));
    environment.set_formatter(|output, state, value| match as_float(value) {
        Some(number) => Ok(output.write_str(&float(number))?),
        None => minijinja::escape_formatter(output, state, value),
    });
}

fn trim(text: StringInput<'_>, characters: Option<&str>) -> Value {
    filters::trim(text, Some(characters.unwrap_or(&WHITESPACE).into()))
}

fn as_float(value: &Value) -> Option<f64> {
    (value.is_number() && !value.is_integer()).then(|| value.clone().try_into().ok())?
}

fn tojson(state: &State, value: &Value, ensure_ascii: Option<bool>, named: Kwargs) -> Result<String, Error> {
    let indent = named.get::<Option<Value>>("indent")?.map(|indent| match indent.as_usize() {
        Some(spaces) => " ".repeat(spaces.min(MAX_INDENT)),
        None => indent.to_string(),
    });
    let [comma, colon] = match named.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given.try_into().map_err(|_| invalid("tojson takes two separators".into()))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let is_set = |name| named.get::<Option<Value>>(name).map(|flag| flag.is_some_and(|flag| flag.is_true()));
    let ensure_ascii = is_set("ensure_ascii")? || ensure_ascii == Some(true);
    let sort_keys = is_set("sort_keys")?;
    named.assert_all_used()?;
    let mut writer = Writer { state, text: String::new(), indent, comma, colon, ensure_ascii, sort_keys };
    writer.value(value, 0)?;
    Ok(writer.text)
}

struct Writer<'a> {
    state: &'a State<'a, 'a>,
    text: String,
    indent: Option<String>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl Writer<'_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let before = self.text.len();
        match value.kind() {
            _ if depth > MAX_DEPTH => return Err(invalid("tojson got a value that is nested too deeply".into())),
            ValueKind::Seq | ValueKind::Iterable => {
                return self.container(['[', ']'], items(value).map(|item| (None, item)).collect(), depth);
            }
            ValueKind::Map => {
                let mut members: Vec<_> = entries(value).map(|(key, item)| (Some(key), item)).collect();
                if self.sort_keys {
                    members.sort_by(|(a, _), (b, _)| a.cmp(b));
                }
                return self.container(['{', '}'], members, depth);
            }
            ValueKind::None => self.text += "null",
            ValueKind::Bool => self.text += &value.is_true().to_string(),
            ValueKind::Number => self.text += &as_float(value).map_or_else(|| value.to_string(), float),
            ValueKind::String => self.string(&value.to_string()),
            kind => return Err(invalid(format!("tojson cannot write a value that is {kind}"))),
        }
        self.charge_since(before)
    }

    fn container(&mut self, ends: [char; 2], members: Vec<(Option<Value>, Value)>, depth: usize) -> Result<(), Error> {
        self.text.push(ends[0]);
        for (index, (key, item)) in members.iter().enumerate() {
            let before = self.text.len();
            if index > 0 {
                self.text += &self.comma;
            }
            self.new_line(depth + 1);
            if let Some(key) = key {
                self.string(&key.to_string());
                self.text += &self.colon;
            }
            self.charge_since(before)?;
            self.value(item, depth + 1)?;
        }
        if !members.is_empty() {
            self.new_line(depth);
        }
        self.text.push(ends[1]);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text.push('\n');
            self.text += &indent.repeat(depth);
        }
    }

    fn string(&mut self, text: &str) {
        for c in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && c > '~' {
                self.text.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                self.text.push(c);
            }
        }
    }

    /// Takes what was written from the template's fuel. A small value may hold its parts many times over.
    fn charge_since(&self, before: usize) -> Result<(), Error> {
        self.state.consume_fuel(1 + (self.text.len() - before) as u64 / 64)
    }
}

/// Python's `repr`. It differs from Rust's in the exponent, which has a sign and at least two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text.replace("inf", "Infinity"),
    }
}
