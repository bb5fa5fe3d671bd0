//! The keys for programs that extend the library: `[custom]`, `[model.custom]`, and the names that they register.

use primus_rt_model::api::{Options, bridge};
use primus_rt_model::{CustomSpec, MixerKind, MlpKind, Named, Sizes};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};
use toml::{Table, Value};

use super::document::shorten;
use super::reader::{Kind, Reader};

const MIXERS: [&str; 8] = ["gdn", "kda", "mamba2", "attention", "mla", "conv", "mlp", "moe"];
const MLPS: [&str; 6] = ["swiglu", "geglu", "gelu", "relu2", "moe", "none"];

pub(super) fn options(reader: &mut Reader) -> Options {
    bridge::options("custom", json_table(&table(reader, "custom")))
}

/// The entry of `all` that `key` names, or else the first entry.
pub(super) fn named<T: ?Sized + 'static>(reader: &mut Reader, key: &str, all: Vec<Named<T>>) -> Named<T> {
    let default = all[0].clone();
    let expected = choices(&[], &all);
    let find =
        move |value: &Value| all.iter().find(|known| value.as_str().is_some_and(|name| known.is_called(name))).cloned();
    let chosen = reader.take(key, Kind::new(expected, find)).unwrap_or(default);
    reader.resolved.set(key, &*chosen.name);
    chosen
}

pub(super) fn pattern(reader: &mut Reader) -> Option<Vec<MixerKind>> {
    let expected = format!("a list, each entry of which is {}", choices(&MIXERS, &reader.registry.sublayers));
    let mixer = sublayer(reader, MixerKind::Custom);
    reader.take("model.pattern", Kind::new(expected, move |value| value.as_array()?.iter().map(&mixer).collect()))
}

pub(super) fn mlp(reader: &mut Reader) -> Option<MlpKind> {
    let kind = Kind::new(choices(&MLPS, &reader.registry.sublayers), sublayer(reader, MlpKind::Custom));
    reader.take("model.mlp", kind)
}

/// The registered sublayers that `sizes` names, each with its table.
pub(super) fn sublayers(reader: &mut Reader, sizes: &Sizes) -> Vec<CustomSpec> {
    let mut tables = table(reader, "model.custom");
    let mut specs = Vec::new();
    let mut unused = Table::new();
    for name in sizes.custom_names() {
        let key = tables.keys().find(|key| key.eq_ignore_ascii_case(name)).cloned();
        let options = match key.and_then(|key| tables.remove_entry(&key)) {
            Some((_, Value::Table(options))) => json_table(&options),
            other => {
                unused.extend(other);
                Map::new()
            }
        };
        let code = reader.registry.sublayers.iter().find(|known| known.is_called(name));
        specs.extend(code.map(|code| CustomSpec::new(code.clone(), options)));
    }
    // A name that is not known has its own fault.
    let is_read = |key, value: bool| value || !reader.has(key);
    if is_read("model.pattern", sizes.pattern.is_some()) && is_read("model.mlp", sizes.mlp.is_some()) {
        let way_out = "use the table of a sublayer that model.pattern or model.mlp names, or remove it";
        let fault =
            |(key, value): (String, Value)| format!("{}: {way_out}", shorten(&format!("model.custom.{key} = {value}")));
        reader.faults.extend(unused.into_iter().chain(tables).map(fault));
    }
    specs
}

/// A parser for a sublayer's name, which tries the registered sublayers before the built-in ones.
fn sublayer<T: DeserializeOwned>(reader: &Reader, custom: fn(String) -> T) -> impl Fn(&Value) -> Option<T> + use<T> {
    let registered = reader.registry.sublayers.clone();
    move |value| {
        let name = value.as_str()?;
        let own = registered.iter().find(|known| known.is_called(name)).map(|known| custom(known.name.to_string()));
        own.or_else(|| Value::from(name.to_lowercase()).try_into().ok())
    }
}

fn choices<T: ?Sized>(builtin: &[&str], registered: &[Named<T>]) -> String {
    let names = builtin.iter().copied().chain(registered.iter().map(|known| &*known.name));
    let mut names: Vec<_> = names.map(|name| format!("{name:?}")).collect();
    let last = names.pop().unwrap_or_default();
    let list = if names.is_empty() { last } else { format!("{} or {last}", names.join(", ")) };
    format!("{list}; any other name needs the program that registers it")
}

fn table(reader: &mut Reader, key: &str) -> Table {
    let table = reader.take(key, Kind::new(format!("a table, [{key}]"), |value| value.as_table().cloned()));
    table.inspect(|table| reader.resolved.keep(key, table.clone().into())).unwrap_or_default()
}

fn json_table(table: &Table) -> Map<String, Json> {
    table.iter().map(|(key, value)| (key.clone(), json(value))).collect()
}

/// Converts a TOML value to JSON by hand, since serde would turn dates into tables.
fn json(value: &Value) -> Json {
    match value {
        Value::Table(table) => json_table(table).into(),
        Value::Array(values) => values.iter().map(json).collect(),
        Value::Datetime(date) => date.to_string().into(),
        plain => serde_json::json!(plain),
    }
}
