//! Where `model.from` leads: a Hugging Face folder, the hub, or a checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use primus_rt_collectives::Group;
use primus_rt_data::{Cursor, download_tokenizer, hub};
use primus_rt_model::{ModelSpec, WEIGHT_FILES, read_settings, read_spec};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::checkpoint::{Checkpoint, Store};
use crate::config::{Init, ModelLocation, Resolved};
use crate::consensus::Consensus;
use crate::error::OnFile;
use crate::{Config, Error, Observer, Result};

/// The end of the error for a model's folder that does not exist.
pub const NO_FOLDER: &str = "there is no such folder, so check its spelling";
/// The name of a Hugging Face folder's settings for generation.
pub const GENERATION: &str = "generation_config.json";

/// The model that `model.from` names: a Hugging Face folder, or a checkpoint of primus-rt.
pub enum Origin {
    /// A Hugging Face folder, which may be in the hub's cache.
    HuggingFace {
        /// The folder with its `config.json`.
        folder: PathBuf,
        /// The architecture that the config describes.
        spec: Box<ModelSpec>,
    },
    /// A checkpoint of primus-rt.
    Ours(Box<Checkpoint>),
}

impl Origin {
    /// Opens the model at `place`. From the hub it downloads only what `init` needs. Every rank must call it.
    pub fn open(place: &ModelLocation, init: Init, world: &Group, observer: &mut dyn Observer) -> Result<Self> {
        let not_ours = || {
            let way_out = "name a run or checkpoint of primus-rt, or use \"pretrained\"";
            let place = place.to_string();
            Error::refused(format!("{place:?} has no optimizer state for model.init = \"continue\"; {way_out}"))
        };
        let folder = world.agree(match place {
            ModelLocation::Folder(folder) if init == Init::Continue && is_hugging_face(folder) => Err(not_ours()),
            ModelLocation::Hub(_) if init == Init::Continue => Err(not_ours()),
            ModelLocation::Folder(folder) if folder.is_dir() => Ok(folder.clone()),
            ModelLocation::Folder(_) => Err(refuse(place, NO_FOLDER)),
            ModelLocation::Hub(id) => download(id, init).map_err(|cause| refuse(place, cause)),
        })?;
        if Checkpoint::is_at(&folder) && !is_hugging_face(&folder) {
            return Ok(Self::Ours(Checkpoint::open(&folder, world).map_err(|cause| refuse(place, cause))?.into()));
        }
        if is_hugging_face(&folder) {
            let spec = world.agree(read_spec(&folder).map_err(Error::from))?;
            return Ok(Self::HuggingFace { folder, spec: spec.into() });
        }
        if folder.join("adapter_config.json").is_file() {
            return Err(refuse(place, "it holds a LoRA adapter without its base, and must be merged first"));
        }
        let newest = Store::of_run(&folder).newest(world, observer)?;
        Ok(Self::Ours(newest.ok_or_else(|| refuse(place, "it holds neither a config.json nor a checkpoint"))?.into()))
    }

    /// The model's architecture, with any adapters merged.
    pub fn spec(&self) -> &ModelSpec {
        match self {
            Self::HuggingFace { spec, .. } => spec,
            Self::Ours(checkpoint) => checkpoint.merged_model(),
        }
    }

    /// A checkpoint's data position, which also says what tokenizer its run was trained with.
    pub fn cursor(&self) -> Option<&Cursor> {
        match self {
            Self::HuggingFace { .. } => None,
            Self::Ours(checkpoint) => Some(&checkpoint.run().data),
        }
    }

    /// The `config.json` that the model first came from.
    pub fn source_config(&self) -> Option<PathBuf> {
        match self {
            Self::HuggingFace { folder, .. } => Some(folder.join("config.json")),
            Self::Ours(checkpoint) => checkpoint.source_config(),
        }
    }

    /// The token ids at which the model's settings end a generation. They need not include its tokenizer's end of text.
    pub fn generation_ends(&self) -> Vec<i64> {
        let paths = [Some(self.folder().join(GENERATION)), self.source_config()];
        let ends_in = |path: PathBuf| text_setting(&read_settings(&path)?, "eos_token_id").cloned();
        match (paths.into_iter().flatten().find_map(ends_in), self) {
            (Some(Value::Array(ends)), _) => ends.iter().filter_map(Value::as_i64).collect(),
            (Some(end), Self::HuggingFace { .. }) => end.as_i64().into_iter().collect(),
            // A run's own end token replaces a single one, as in its export.
            _ => Vec::new(),
        }
    }

    /// The folder of the model's files, and of its tokenizer if it has one.
    pub fn folder(&self) -> &Path {
        match self {
            Self::HuggingFace { folder, .. } => folder,
            Self::Ours(checkpoint) => checkpoint.folder(),
        }
    }
}

/// Whether `place`, with the config's overrides, is another model than the one that a checkpoint holds.
///
/// Resuming needs neither `model.from` nor the network, so a model that cannot be found is judged by its keys.
pub(crate) fn is_other_model(
    config: &Config,
    place: &ModelLocation,
    checkpoint: &Checkpoint,
    saved_config: &Resolved,
) -> Result<bool> {
    let saved_from = saved_config.text("model.from");
    let has_same_config = |folder: &Path| {
        let saved = checkpoint.source_config().and_then(|path| fs::read(path).ok());
        saved.is_some() && saved == fs::read(folder.join("config.json")).ok()
    };
    let spec = match place {
        ModelLocation::Hub(id) if saved_from.is_some_and(|from| hub::is_id(from) && from != id) => return Ok(true),
        ModelLocation::Hub(_) => None,
        // The release that started the run may have read the same file otherwise.
        ModelLocation::Folder(folder) if has_same_config(folder) => None,
        ModelLocation::Folder(folder) if is_hugging_face(folder) => match read_spec(folder) {
            Err(_) if saved_from == folder.to_str() => None,
            spec => Some(spec?),
        },
        ModelLocation::Folder(folder) => {
            let continues = saved_config.get("model.init") == Some(Init::Continue);
            let source = Checkpoint::open_unchecked(&weights_in(folder)).ok();
            source.map(|source| if continues { &source.run().model } else { source.merged_model() }.clone())
        }
    };
    Ok(match spec {
        Some(spec) => !spec.with_overrides(&config.overrides)?.same_function(&checkpoint.run().model),
        None => config.resolved.changes_since(saved_config).iter().any(|change| change.starts_with("model.rope_")),
    })
}

/// Whether `place` and `init` ask for other starting weights than a run had, which resuming it would ignore.
///
/// A new path to weights that are the same, or that can no longer be compared, is taken for a move.
pub(crate) fn has_other_weights(place: &ModelLocation, init: Init, saved_config: &Resolved) -> bool {
    let was_random = saved_config.get("model.init") == Some(Init::Random);
    match (place, saved_config.text("model.from").map(Path::new)) {
        _ if was_random || init == Init::Random => was_random != (init == Init::Random),
        (ModelLocation::Folder(now), Some(before)) if now != before && before.is_absolute() => {
            sample_weights(now).zip(sample_weights(before)).is_some_and(|(now, before)| now != before)
        }
        _ => false,
    }
}

/// The newest checkpoint if `folder` is a run's, and otherwise `folder`.
fn weights_in(folder: &Path) -> PathBuf {
    let store = Store::of_run(folder);
    store.steps().ok().and_then(|steps| steps.last().map(|&step| store.folder(step))).unwrap_or(folder.to_owned())
}

/// A sample of bytes from all over the first file of a model's weights, if that file can be read.
fn sample_weights(folder: &Path) -> Option<Vec<u8>> {
    const PIECES: usize = 256;
    const PIECE_BYTES: usize = 64;
    let paths = weights_in(folder).read_dir().ok()?.flatten().map(|entry| entry.path());
    let is_weights = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.ends_with(".safetensors") || (name.starts_with("pytorch_model") && name.ends_with(".bin"))
    };
    let file = File::open(paths.filter(is_weights).min()?).ok()?;
    let stride = file.metadata().ok()?.len() / PIECES as u64;
    let mut sample = vec![0; PIECES * PIECE_BYTES];
    for (piece, index) in sample.chunks_mut(PIECE_BYTES).zip(0..) {
        file.read_at(piece, index * stride).ok()?;
    }
    Some(sample)
}

/// The value of `key` in a `config.json`, or in its `text_config`, unless it is missing or null.
pub fn text_setting<'a>(config: &'a Map<String, Value>, key: &str) -> Option<&'a Value> {
    let nested = config.get("text_config").and_then(|text_config| text_config.get(key));
    nested.into_iter().chain(config.get(key)).find(|value| !value.is_null())
}

pub(super) fn is_hugging_face(folder: &Path) -> bool {
    folder.join("config.json").exists()
}

fn refuse(place: &ModelLocation, cause: impl std::fmt::Display) -> Error {
    let way_out = "name a Hugging Face folder, a hub id (owner/name), or a run or checkpoint of primus-rt";
    Error::refused(format!("{:?}: {cause}; {way_out}", place.to_string()))
}

/// Brings a model's files into the hub's cache, and returns their folder.
pub fn download(id: &str, init: Init) -> Result<PathBuf> {
    hub::with_repository(id, |repository| {
        require(repository, "config.json")?;
        // Zebra-Llama describes its layers in this file, for which `read_spec` looks.
        repository.download("hybrid_config.json")?;
        // Before gigabytes of weights that could not be used.
        read_spec(&repository.folder())?;
        download_tokenizer(repository)?;
        if init == Init::Pretrained {
            download_weights(repository)?;
        }
        Ok(repository.folder())
    })
}

fn download_weights(repository: &hub::Repository) -> Result<()> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    for [single, index] in WEIGHT_FILES {
        if repository.download(single)?.is_some() {
            return Ok(());
        }
        if let Some(path) = repository.download(index)? {
            let index: Index = serde_json::from_slice(&fs::read(&path).reading(&path)?).reading(&path)?;
            return BTreeSet::from_iter(index.weight_map.values())
                .iter()
                .try_for_each(|shard| require(repository, shard));
        }
    }
    Err(Error::refused(format!("the repository has none of {}", WEIGHT_FILES.as_flattened().join(", "))))
}

fn require(repository: &hub::Repository, file: &str) -> Result<()> {
    let missing = || Error::refused(format!("it is no folder, and the hub's repository has no {file}"));
    repository.download(file)?.map(drop).ok_or_else(missing)
}
