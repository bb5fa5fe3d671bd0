//! The config's `[model]` table.

use std::path::{Path, PathBuf};

use primus_rt_data::hub;
use primus_rt_model::{Model, Overrides, Sizes};
use serde::{Deserialize, Serialize};

use super::reader::{Reader, text, word};
use super::sizes::{self, size};

/// The vocabulary size of the default tokenizer.
pub(crate) const BYTES_VOCAB_SIZE: usize = 257;
/// The hub ids of our families' models that have no `OWNER/`. Any other bare name is a folder, even a mistyped one.
const IDS_WITHOUT_OWNER: [&str; 5] = ["gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl", "distilgpt2"];

/// Where a model's architecture and starting weights come from.
#[derive(Clone, Debug)]
pub enum ModelConfig {
    /// A new model with the sizes in `[model]`, and random weights.
    Sizes(Box<Sizes>),
    /// An existing model.
    From {
        /// `model.from`.
        place: ModelLocation,
        /// `model.init`.
        init: Init,
    },
}

/// The place that `model.from` or `distill.teacher` names.
#[derive(Clone, Debug, PartialEq)]
pub enum ModelLocation {
    /// A Hugging Face folder, a run or a checkpoint.
    Folder(PathBuf),
    /// An id on the Hugging Face hub.
    Hub(String),
}

/// What a run takes from an existing model besides its architecture: `model.init`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Init {
    /// The weights.
    Pretrained,
    /// Nothing: the weights are random.
    Random,
    /// The weights, the optimizer state, the step and the data position.
    Continue,
}

impl ModelConfig {
    pub(super) fn read(reader: &mut Reader, overrides: &Overrides) -> Self {
        let place = ModelLocation::read(reader, "model.from");
        let init = reader.optional("model.init", word("\"pretrained\", \"random\" or \"continue\""));
        let (sizes, mut size_keys) = reader.noting_keys(sizes::read);
        size_keys.retain(|key| reader.has(key));

        if reader.has("model.from") {
            for key in size_keys {
                reader.refuse(&key, "model.from gives the architecture; remove one of the two");
            }
            let init = init.unwrap_or(Init::Pretrained);
            reader.resolved.set("model.init", init);
            return Self::From { place: place.unwrap_or(ModelLocation::Folder(PathBuf::new())), init };
        }
        if init.is_some_and(|init| init != Init::Random) {
            reader.refuse("model.init", "there are no weights without model.from; set that, or use \"random\"");
        }
        if !size_keys.is_empty() {
            reader.require("model.hidden_size", &size());
            reader.require("model.layers", &size());
        } else {
            reader.faults.push("[model] is missing: set model.from, or model.hidden_size and model.layers".into());
        }
        // The tokenizer's own vocabulary is not known before the data is opened.
        let spec = sizes.clone().spec(BYTES_VOCAB_SIZE).and_then(|spec| spec.with_overrides(overrides));
        // A program's sublayers check their options as they are built.
        if let Err(error) = spec.and_then(|spec| spec.custom_sublayer().map(|_| Model::new(&spec)).transpose()) {
            reader.faults.extend(error.to_string().lines().map(String::from));
        }
        reader.resolved.set("model.init", Init::Random);
        Self::Sizes(Box::new(sizes))
    }
}

impl ModelLocation {
    /// Reads `text` as a folder that is relative to `base`, or else as a hub id.
    pub fn new(text: &str, base: &Path) -> Self {
        let folder: PathBuf = base.join(text).components().collect();
        let (name, _) = hub::split_id(text);
        let is_id = hub::is_id(text) && (name.contains('/') || IDS_WITHOUT_OWNER.contains(&name));
        if is_id && !folder.exists() { Self::Hub(text.into()) } else { Self::Folder(folder) }
    }

    pub(super) fn read(reader: &mut Reader, key: &str) -> Option<Self> {
        let text = reader.take(key, text("a folder or a hub id"))?;
        let place = Self::new(&text, reader.base(key));
        reader.resolved.set(key, place.to_string());
        Some(place)
    }
}

impl std::fmt::Display for ModelLocation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Folder(folder) => folder.display().fmt(f),
            Self::Hub(id) => f.write_str(id),
        }
    }
}
