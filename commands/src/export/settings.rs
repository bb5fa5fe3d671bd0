//! All of an export but its weights: the config, any code, the tokenizer, and what a base has beside them.

use std::path::PathBuf;

use primus_rt_data::{Codec, Cursor};
use primus_rt_model::{Export, read_settings};
use primus_rt_runtime::Result;
use primus_rt_runtime::setup::origin::{GENERATION, text_setting};
use serde_json::{Map, Value, json};

use super::base::Base;
use super::folder::{CONFIG, Folder};
use super::weights::ExportType;

type Object = Map<String, Value>;

/// What a model's special ids follow from, beside its tokenizer.
pub(super) struct History<'a> {
    pub vocab_size: usize,
    /// The `config.json` that the model first came from.
    pub source_config: Option<PathBuf>,
    /// The data position of its run, if it is a checkpoint.
    pub cursor: Option<&'a Cursor>,
}

pub(super) fn write(
    folder: &Folder,
    History { vocab_size, source_config, cursor }: History,
    export: &Export,
    codec: Option<&Codec>,
    base: Option<&Base>,
    dtype: ExportType,
) -> Result<()> {
    let mut config = export.config.clone();
    match base {
        Some(base) => base.copy_settings(folder)?,
        None => inherit(&mut config, source_config),
    }
    for (name, contents) in codec.map(Codec::files).transpose()?.into_iter().flatten() {
        folder.write(name, &contents)?;
    }
    export.code.iter().try_for_each(|(name, code)| folder.write(name, code.as_bytes()))?;
    let in_vocabulary = |&id: &i32| (id as usize) < vocab_size;
    let marks = codec.map_or([None; 2], |codec| [codec.bos(), codec.eos()].map(|id| id.filter(in_vocabulary)));
    let reply_ends = cursor.map(Cursor::reply_ends).unwrap_or_default();
    if let Some(mut generation) = read_settings(&folder.draft(GENERATION)) {
        set_marks(&mut generation, marks);
        add_ends(&mut generation, reply_ends);
        folder.write_json(GENERATION, &generation)?;
    }
    set_dtype(&mut config, dtype);
    if let Some(Value::Object(text_config)) = config.get_mut("text_config") {
        set_dtype(text_config, dtype);
        set_marks(text_config, marks);
        add_ends(text_config, reply_ends);
    } else {
        set_marks(&mut config, marks);
        add_ends(&mut config, reply_ends);
    }
    folder.write_json(CONFIG, &config)
}

/// Takes the special ids from the config that the model started with. Those that it lacks become null, since a library
/// would otherwise put in those of its own published tokenizer.
fn inherit(config: &mut Object, source_config: Option<PathBuf>) {
    let source = source_config.and_then(|path| read_settings(&path)).unwrap_or_default();
    for key in ["bos_token_id", "eos_token_id"] {
        config.insert(key.into(), text_setting(&source, key).cloned().into());
    }
    // The model itself knows this one only in families whose embedding leaves its row untrained.
    let key = "pad_token_id";
    if let (None, Some(id)) = (text_setting(config, key), text_setting(&source, key)) {
        config.insert(key.into(), id.clone());
    }
}

/// Sets the BOS and EOS ids. EOS ids that the model already had, such as that of a chat's turn, still end a generation.
fn set_marks(settings: &mut Object, [bos, eos]: [Option<i32>; 2]) {
    settings.extend(bos.map(|id| ("bos_token_id".into(), json!(id))));
    let Some(eos) = eos.map(Value::from) else { return };
    match settings.entry("eos_token_id").or_insert(Value::Null) {
        Value::Array(ends) if ends.contains(&eos) => {}
        Value::Array(ends) => ends.insert(0, eos),
        end => *end = eos,
    }
}

/// Makes a generation stop at the tokens with which the model has learned to end a reply.
fn add_ends(settings: &mut Object, reply_ends: &[u32]) {
    for id in reply_ends.iter().map(|&id| Value::from(id)) {
        match settings.entry("eos_token_id").or_insert(Value::Null) {
            Value::Array(ends) if ends.contains(&id) => {}
            Value::Array(ends) => ends.push(id),
            end if end.is_null() || *end == id => *end = id,
            end => *end = json!([end, id]),
        }
    }
}

fn set_dtype(config: &mut Object, dtype: ExportType) {
    let name = json!(dtype.torch_name());
    // The key's name before transformers 4.56.
    config.entry("torch_dtype").and_modify(|old| *old = name.clone());
    config.insert("dtype".into(), name);
}
