//! All of an export but its weights: the config, the tokenizer, and what a base has beside them.

use std::fs;
use std::path::Path;

use primus_rt_data::Codec;
use primus_rt_model::Export;
use serde_json::{Map, Value, json};

use super::{CONFIG, ExportOptions, Folder, weights};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::error::OnFile;

const GENERATION: &str = "generation_config.json";
/// The endings of a base's tokenizer, processors, chat templates and code.
const COPIED: [&str; 6] = ["json", "jinja", "txt", "model", "tiktoken", "py"];

type Object = Map<String, Value>;

pub(super) fn write(
    folder: &Folder,
    checkpoint: &Checkpoint,
    export: &Export,
    codec: Option<&Codec>,
    options: &ExportOptions,
) -> Result<()> {
    let mut config = export.config.clone();
    match &options.base {
        Some(base) => copy_settings(base, folder)?,
        None => inherit(&mut config, checkpoint),
    }
    for (name, contents) in codec.map(Codec::files).transpose()?.into_iter().flatten() {
        folder.write(name, &contents)?;
    }
    let in_vocabulary = |&id: &i32| (id as usize) < checkpoint.run().model.vocab_size();
    let marks = codec.map_or([None; 2], |codec| [codec.bos(), codec.eos()].map(|id| id.filter(in_vocabulary)));
    if let Some(mut generation) = read_object(&folder.draft(GENERATION)) {
        set_marks(&mut generation, marks);
        folder.write_json(GENERATION, &generation)?;
    }
    set_dtype(&mut config, options);
    if let Some(Value::Object(text_config)) = config.get_mut("text_config") {
        set_dtype(text_config, options);
        set_marks(text_config, marks);
    } else {
        set_marks(&mut config, marks);
    }
    folder.write_json(CONFIG, &config)
}

/// Takes the special ids from the config that the model started with. Those that it lacks become null, since a library
/// would otherwise put in those of its own published tokenizer.
fn inherit(config: &mut Object, checkpoint: &Checkpoint) {
    let source = Value::from(checkpoint.source_config().and_then(|path| read_object(&path)));
    for key in ["bos_token_id", "eos_token_id"] {
        config.insert(key.into(), source["text_config"].get(key).unwrap_or(&source[key]).clone());
    }
}

/// The ends that a model already had, such as that of a chat's turn, still end a generation.
fn set_marks(settings: &mut Object, [bos, eos]: [Option<i32>; 2]) {
    settings.extend(bos.map(|id| ("bos_token_id".into(), json!(id))));
    let Some(eos) = eos.map(Value::from) else { return };
    match settings.entry("eos_token_id").or_insert(Value::Null) {
        Value::Array(ends) if ends.contains(&eos) => {}
        Value::Array(ends) => ends.insert(0, eos),
        end => *end = eos,
    }
}

fn set_dtype(config: &mut Object, options: &ExportOptions) {
    let name = json!(options.dtype.torch_name());
    // The key's name before transformers 4.56.
    config.entry("torch_dtype").and_modify(|old| *old = name.clone());
    config.insert("dtype".into(), name);
}

fn copy_settings(base: &Path, folder: &Folder) -> Result<()> {
    for entry in fs::read_dir(base).reading(base)? {
        let (path, name) = entry.map(|entry| (entry.path(), entry.file_name())).reading(base)?;
        let is_setting = path.extension().is_some_and(|ending| COPIED.iter().any(|copied| ending == *copied));
        let is_index = name.to_string_lossy().ends_with(weights::INDEX_ENDING);
        if is_setting && !is_index && path.is_file() {
            folder.write(name, &fs::read(&path).reading(&path)?)?;
        }
    }
    Ok(())
}

/// `None` for a file that is missing or holds no JSON object.
fn read_object(path: &Path) -> Option<Object> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}
