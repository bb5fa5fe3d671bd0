//! The architecture of a Hugging Face folder: what its config says, and what only its tensors show.

use std::path::Path;

use serde_json::{Map, Value};

use super::config::Config;
use super::families;
use super::family::Family;
use super::weight_files::WeightFiles;
use crate::error::{Error, Result};
use crate::spec::ModelSpec;

/// Files in which Zebra-Llama and MambaInLlama list the true layers, beside the config of the model that they began as.
const LAYER_LISTS: [&str; 2] = ["hybrid_config.json", "mamba_config.json"];

/// The architecture of the model in `folder`. The weights may be absent.
pub fn read_spec(folder: &Path) -> Result<ModelSpec> {
    let (family, config) = open(folder)?;
    let mut spec = family.spec(&config)?;
    // `Pretrained::open` reports what is wrong with the weights, if the run needs them.
    if let Ok(weights) = WeightFiles::open(folder, family, &config, spec.layers()) {
        // transformers does not tie a head that is stored with values of its own.
        spec.tie_embeddings = spec.tie_embeddings && !weights.has_own_head(family);
        spec.untrained = weights.untrained_patterns;
    }
    Ok(spec)
}

/// What the config in `folder` asks for and training leaves out on purpose, to be shown once.
pub fn read_notes(folder: &Path) -> Result<Vec<String>> {
    let (family, config) = open(folder)?;
    let config = config.text_model()?;
    let (keys, default) = family.dropout;
    let mut rates = Vec::new();
    for key in keys {
        let rate = config.get_or(key, Some(default))?.filter(|&rate| rate > 0.0);
        rates.extend(rate.map(|rate| format!("{key} = {rate}")));
    }
    let note = format!("{}: dropout is ignored ({})", config.path.display(), rates.join(", "));
    Ok(if rates.is_empty() { vec![] } else { vec![note] })
}

/// Like [`ModelSpec::untrained`], but going by the `config.json` at `path` alone.
pub fn untrained_by_config(path: &Path) -> Result<Vec<String>> {
    let (family, config) = open_config(path)?;
    let text_model = config.text_model()?;
    let is_announced = |key| [&config, &text_model].iter().any(|level| level.is_set(key));
    let modules = family.names.untrained.iter().filter(|module| is_announced(module.key));
    let layers = family.spec(&config)?.layers();
    let mtp_layers = WeightFiles::mtp_layers(family, &config, layers)?;
    let prefixes = modules.map(|module| module.prefix.to_owned()).chain(mtp_layers);
    Ok(prefixes.map(|prefix| prefix + "*").collect())
}

/// The config in `folder`, and its family.
pub(super) fn open(folder: &Path) -> Result<(&'static Family, Config)> {
    if let Some(path) = LAYER_LISTS.iter().map(|name| folder.join(name)).find(|path| path.exists()) {
        let problem = "it replaces the layers of config.json by a hybrid's, which is not implemented; give such a \
            model by its sizes, or remove this file to read config.json alone";
        return Err(Error::file(&path, problem));
    }
    open_config(&folder.join("config.json"))
}

/// The keys of a `config.json` or `generation_config.json`, or `None` if the file is missing or holds no object.
pub fn read_settings(path: &Path) -> Option<Map<String, Value>> {
    Config::read(path).ok().map(|config| config.keys)
}

fn open_config(path: &Path) -> Result<(&'static Family, Config)> {
    let config = Config::read(path)?;
    let family = config.get::<String>("model_type")?.and_then(|name| families::named(&name));
    let unknown = || {
        let listed = "docs/models.md lists the families that can be read, under \"From a checkpoint\"";
        config.refuse("model_type", format!("{listed}: {}", families::names()))
    };
    Ok((family.ok_or_else(unknown)?, config))
}
