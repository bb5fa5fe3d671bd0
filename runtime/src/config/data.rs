//! `[data]`, and the keys of `[train]` that decide which samples a step takes.

use primus_rt_data::{DataOptions, Source, Special, TokenizerSpec};
use serde::{Deserialize, Serialize};
use toml::Value;

use super::reader::{Kind, Reader, flag, text, whole, word};

const MAX_SIZE: usize = 1 << 24;

/// A data source, as `data.train` and `data.valid` list it.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    path: String,
    weight: Option<f64>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields)]
enum Tokenizer {
    Named(String),
    Files { vocab: String, merges: String },
}

pub(super) fn read(reader: &mut Reader) -> DataOptions {
    let mix = "a path or \"mock\" in quotes, or a list such as [{ path = \"web\", weight = 0.7 }, ...]";
    reader.require("data.train", &entries(mix));
    let train = sources(reader, "data.train", entries(mix));
    let unweighted = |entries: &Vec<Entry>| entries.iter().all(|entry| entry.weight.is_none());
    let valid = sources(reader, "data.valid", entries("a path in quotes, or a list of them").such_that(unweighted));

    let train = train.unwrap_or_else(|| vec![Source::new("mock", reader.base("data.train"), None)]);
    let mut options = DataOptions::new(train, 1, 1);
    options.valid = valid.unwrap_or_default();
    options.split = reader.optional("data.split", Kind::any("a list of shares, such as [949, 50, 1]"));
    options.tokenizer = tokenizer(reader);
    options.replace_tokenizer = reader.optional("data.replace_tokenizer", flag()).unwrap_or(false);
    options.bos = special(reader, "data.bos");
    options.eos = special(reader, "data.eos");
    options.field = reader.or("data.field", text("the name of a column"), options.field);
    options.chat_template = reader.path("data.chat_template");
    let overlong = word("\"refuse\", \"truncate\" or \"drop\"");
    options.overlong = reader.optional("data.overlong", overlong).unwrap_or(options.overlong);
    options.seq_len = reader.required("data.seq_len", whole(1..=MAX_SIZE)).unwrap_or(1);
    options.shuffle = reader.or("data.shuffle", flag(), options.shuffle);
    options.packed = reader.or("data.packed", flag(), options.packed);
    options.skip = reader.or("data.skip", ranges(), options.skip);
    options.global_batch = reader.required("train.global_batch", whole(1..=MAX_SIZE)).unwrap_or(1);
    options.seed = reader.or("train.seed", whole(0..=i64::MAX as u64), options.seed);
    if let Err(error) = options.check() {
        reader.faults.extend(error.to_string().lines().map(String::from));
    }
    options
}

fn entries(expected: &str) -> Kind<Vec<Entry>> {
    fn entry(value: &Value) -> Option<Entry> {
        let entry = match value {
            Value::String(path) => Entry { path: path.clone(), weight: None },
            Value::Table(table) => table.clone().try_into().ok()?,
            _ => return None,
        };
        (!entry.path.is_empty()).then_some(entry)
    }
    Kind::new(expected, |value| match value {
        Value::Array(values) => values.iter().map(entry).collect(),
        _ => Some(vec![entry(value)?]),
    })
}

fn sources(reader: &mut Reader, key: &str, kind: Kind<Vec<Entry>>) -> Option<Vec<Source>> {
    let entries = reader.take(key, kind)?;
    let sources: Vec<_> =
        entries.iter().map(|entry| Source::new(&entry.path, reader.base(key), entry.weight)).collect();
    let resolve = |source: &Source| Entry { path: source.location.to_string(), weight: source.weight };
    match &sources.iter().map(resolve).collect::<Vec<_>>()[..] {
        [Entry { path, weight: None }] => reader.resolved.set(key, path),
        mix => reader.resolved.set(key, mix),
    }
    Some(sources)
}

fn tokenizer(reader: &mut Reader) -> Option<TokenizerSpec> {
    let key = "data.tokenizer";
    let expected = "\"bytes\", a path or a hub id in quotes, or { vocab = \"...\", merges = \"...\" }";
    let (spec, resolved) = match reader.take(key, Kind::any(expected))? {
        Tokenizer::Named(name) => {
            let spec = TokenizerSpec::new(&name, reader.base(key));
            (spec.clone(), Tokenizer::Named(spec.to_string()))
        }
        Tokenizer::Files { vocab, merges } => {
            let vocab = reader.base("data.tokenizer.vocab").join(vocab);
            let merges = reader.base("data.tokenizer.merges").join(merges);
            let resolved =
                Tokenizer::Files { vocab: vocab.display().to_string(), merges: merges.display().to_string() };
            (TokenizerSpec::VocabAndMerges { vocab, merges }, resolved)
        }
    };
    reader.resolved.set(key, resolved);
    Some(spec)
}

fn special(reader: &mut Reader, key: &str) -> Special {
    let is_valid = |value: &Value| value.is_str() || value.as_bool() == Some(false);
    match reader.optional(key, Kind::any("a token in quotes, or false").such_that(is_valid)) {
        Some(Value::String(token)) => Special::Token(token),
        Some(_) => Special::Off,
        None => Special::Default,
    }
}

fn ranges() -> Kind<Vec<[u64; 2]>> {
    Kind::any("a list of [first, last] batches, such as [[100, 120]]")
}
