//! `[model]`.

use std::path::{Path, PathBuf};

use primus_rt_data::hub;
use primus_rt_model::{DeltaRuleSizes, Sizes};
use serde::{Deserialize, Serialize};

use super::reader::{Kind, Reader, flag, text, word, words};

/// That of the default tokenizer.
pub(crate) const BYTES_VOCAB_SIZE: usize = 257;

#[derive(Clone, Debug)]
pub(crate) enum ModelConfig {
    Sizes(Box<Sizes>),
    From { place: Place, init: Init },
}

/// What `model.from` names.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Place {
    Folder(PathBuf),
    Hub(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Init {
    Pretrained,
    Random,
}

impl ModelConfig {
    pub(super) fn read(reader: &mut Reader) -> Self {
        let place = Place::read(reader);
        let init = reader.available_word("model.init", "\"pretrained\" or \"random\"", &["continue"]);
        reader.only_absent("model.family", "export");
        let (sizes, mut size_keys) = reader.noting_keys(read_sizes);
        size_keys.retain(|key| reader.has(key));

        if reader.has("model.from") {
            for key in size_keys {
                reader.refuse(&key, "model.from gives the architecture; remove one of the two");
            }
            let init = init.unwrap_or(Init::Pretrained);
            reader.resolved.set("model.init", init);
            return Self::From { place: place.unwrap_or(Place::Folder(PathBuf::new())), init };
        }
        if init == Some(Init::Pretrained) {
            reader.refuse("model.init", "there are no weights without model.from; set that, or use \"random\"");
        }
        if !size_keys.is_empty() {
            reader.require("model.hidden_size", &size());
            reader.require("model.layers", &size());
        } else {
            reader.faults.push("[model] is missing: set model.from, or model.hidden_size and model.layers".into());
        }
        // The tokenizer's own vocabulary is not known before the data is opened.
        if let Err(error) = sizes.clone().spec(BYTES_VOCAB_SIZE) {
            reader.faults.extend(error.to_string().lines().map(String::from));
        }
        reader.resolved.set("model.init", Init::Random);
        Self::Sizes(Box::new(sizes))
    }
}

impl Place {
    /// A folder that is relative to `base`, or else a hub id.
    pub fn new(text: &str, base: &Path) -> Self {
        let folder: PathBuf = base.join(text).components().collect();
        if !folder.exists() && hub::is_id(text) { Self::Hub(text.into()) } else { Self::Folder(folder) }
    }

    fn read(reader: &mut Reader) -> Option<Self> {
        let text = reader.take("model.from", text("a folder or a hub id"))?;
        let place = Self::new(&text, reader.base("model.from"));
        reader.resolved.set("model.from", place.to_string());
        Some(place)
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Folder(folder) => folder.display().fmt(f),
            Self::Hub(id) => f.write_str(id),
        }
    }
}

/// The model crate checks ranges, so only types are checked here.
fn size() -> Kind<usize> {
    Kind::any("a whole number above 0")
}

fn real() -> Kind<f64> {
    Kind::any("a number")
}

fn read_sizes(reader: &mut Reader) -> Sizes {
    let pattern: Option<Vec<_>> = reader.take("model.pattern", words("a list of \"gdn\" and \"kda\""));
    let fitting_layers = pattern.as_ref().map_or(1, Vec::len).max(1);
    let hidden_size = reader.take("model.hidden_size", size()).unwrap_or(1);
    let mut sizes = Sizes::new(hidden_size, reader.take("model.layers", size()).unwrap_or(fitting_layers));
    sizes.pattern = pattern;
    sizes.vocab_size = reader.take("model.vocab_size", size());
    sizes.mlp_size = reader.take("model.mlp_size", size());
    sizes.tie_embeddings = reader.take("model.tie_embeddings", flag());
    sizes.norm_eps = reader.take("model.norm_eps", real());
    sizes.init_std = reader.take("model.init_std", real());
    sizes.gdn = read_delta_rule(reader, "model.gdn");
    sizes.kda = read_delta_rule(reader, "model.kda");
    sizes
}

fn read_delta_rule(reader: &mut Reader, table: &str) -> Option<DeltaRuleSizes> {
    let key = |name| format!("{table}.{name}");
    let mut sizes = DeltaRuleSizes::default();
    sizes.key_heads = reader.take(&key("key_heads"), size());
    sizes.value_heads = reader.take(&key("value_heads"), size());
    sizes.key_dim = reader.take(&key("key_dim"), size());
    sizes.value_dim = reader.take(&key("value_dim"), size());
    sizes.conv_size = reader.take(&key("conv_size"), Kind::any("a whole number, or 0 for no convolution"));
    sizes.negative_eigenvalues = reader.take(&key("negative_eigenvalues"), flag());
    sizes.output_gate = reader.take(&key("output_gate"), word("\"silu\", \"sigmoid\" or \"none\""));
    sizes.lower_bound = reader.take(&key("lower_bound"), real());
    reader.has(table).then_some(sizes)
}
