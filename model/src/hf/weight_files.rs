//! The weight files of a Hugging Face folder, memory-mapped, and which tensors are the language model's.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Component, Path, PathBuf};

use memmap2::Mmap;
use safetensors::SafeTensors;

use super::config::Config;
use super::family::Family;
use super::names::top_module;
use super::stored::{self, ScaleBlock, Stored};
use super::torch_file;
use crate::error::{Error, Result};
use crate::spec::MAX_LAYERS;

/// The names of a model's one file of weights and of the index of its shards, in transformers' order of preference.
pub const WEIGHT_FILES: [[&str; 2]; 2] =
    [["model.safetensors", "model.safetensors.index.json"], ["pytorch_model.bin", "pytorch_model.bin.index.json"]];
/// The LM head's weight, in every family.
pub(super) const HEAD: &str = "lm_head.weight";

#[derive(Debug, Default)]
pub(super) struct WeightFiles {
    pub files: Vec<(PathBuf, Mmap)>,
    /// The language model's tensors, by the names that an export has for them.
    pub found: BTreeMap<String, Stored>,
    /// The other tensors: those of untrained modules, and those that nothing reads.
    pub skipped: Vec<Stored>,
    /// A pattern for each untrained module that has tensors here, such as `mtp.*`.
    pub untrained_patterns: Vec<String>,
}

impl WeightFiles {
    /// Opens the first of the [`WEIGHT_FILES`] that `folder` has, for a model with this number of `layers`.
    pub fn open(folder: &Path, family: &Family, config: &Config, layers: usize) -> Result<Self> {
        let mut this = Self::default();
        let mut untrained = Self::mtp_layers(family, config, layers)?;
        untrained.extend(family.names.untrained.iter().map(|module| module.prefix.to_owned()));
        let mut patterns = BTreeSet::new();
        let tensors = this.map_all(folder, stored::read_scale_block(config)?)?;
        let has_base_prefix = tensors.iter().any(|tensor| tensor.name.starts_with(family.names.base_prefix()));
        for stored in tensors {
            let name = family.names.usual_name(&stored.name);
            // A module beside the base model, such as a value head, has no part in the logits.
            let is_other_head = has_base_prefix && !family.names.knows_module(&stored.name);
            let module = untrained.iter().map(String::as_str).find(|&prefix| name.starts_with(prefix));
            let module = module.or(is_other_head.then(|| top_module(&stored.name)));
            patterns.extend(module.map(|prefix| format!("{prefix}*")));
            // transformers saves empty matrices in the place of a shared expert that a model lacks.
            let is_placeholder = stored.bytes.is_empty() && name.contains(".shared_");
            if module.is_some() || is_placeholder || family.names.is_unused(&name) {
                this.skipped.push(stored);
            } else if let Some(Stored { name, .. }) = this.found.get(&name) {
                return Err(this.refuse(&stored, format!("{name} is in another shard too; fetch the model again")));
            } else {
                this.found.insert(name, stored);
            }
        }
        this.untrained_patterns = patterns.into_iter().collect();
        Ok(this)
    }

    /// The name prefixes of the multi-token prediction (MTP) layers, whose numbers continue after the model's `layers`.
    pub fn mtp_layers(family: &Family, config: &Config, layers: usize) -> Result<Vec<String>> {
        let key = config.spelling(&["num_nextn_predict_layers", "num_mtp_layers"]);
        let count = config.get_or(key, Some(family.default_mtp_layers))?.unwrap_or(0).min(MAX_LAYERS);
        Ok((layers..layers + count).map(|layer| format!("{}{layer}.", family.names.layers)).collect())
    }

    /// Whether an LM head is stored beside the embedding, with other values.
    pub fn has_own_head(&self, family: &Family) -> bool {
        let both = self.found.get(HEAD).zip(self.found.get(&family.names.embedding()));
        both.is_some_and(|(head, embedding)| !head.equals(embedding, &self.files))
    }

    /// An error about the file that holds `stored`.
    pub fn refuse(&self, stored: &Stored, problem: String) -> Error {
        Error::file(&self.files[stored.file].0, problem)
    }

    /// Maps every file, and returns their tensors. With a `block`, each FP8 tensor takes its scales.
    fn map_all(&mut self, folder: &Path, block: Option<ScaleBlock>) -> Result<Vec<Stored>> {
        let mut tensors = Vec::new();
        for path in paths(folder)? {
            tensors.extend(self.map(path)?);
        }
        let Some(block) = block else { return Ok(tensors) };
        let names: BTreeSet<_> = tensors.iter().map(|tensor| format!("{}_scale_inv", tensor.name)).collect();
        let scales = tensors.extract_if(.., |tensor| names.contains(&tensor.name));
        let mut scales: BTreeMap<_, _> = scales.map(|scales| (scales.name.clone(), Box::new(scales))).collect();
        for tensor in &mut tensors {
            tensor.scales = scales.remove(&format!("{}_scale_inv", tensor.name)).map(|scales| (scales, block));
        }
        Ok(tensors)
    }

    /// Maps a file, and returns its tensors.
    fn map(&mut self, path: PathBuf) -> Result<Vec<Stored>> {
        let unreadable = |cause| Error::file(&path, format!("{cause}; fetch the model again"));
        let file = File::open(&path).map_err(unreadable)?;
        // SAFETY: the map is only read. As with any mapped file, nobody may shorten it while the model loads.
        let map = unsafe { Mmap::map(&file) }.map_err(unreadable)?;
        let read = if path.extension() == Some("bin".as_ref()) { torch_file::tensors } else { safetensors_tensors };
        let tensors = read(&map, self.files.len())
            .map_err(|problem| Error::file(&path, format!("{problem}; fetch or save the model again")))?;
        self.files.push((path, map));
        Ok(tensors)
    }
}

/// The tensors in `bytes`, which are those of the mapped file number `file`; or what is wrong.
fn safetensors_tensors(bytes: &[u8], file: usize) -> Result<Vec<Stored>, String> {
    let (header_len, header) =
        SafeTensors::read_metadata(bytes).map_err(|cause| format!("truncated or not a safetensors file ({cause})"))?;
    let data_start = size_of::<u64>() + header_len;
    let tensors = BTreeMap::from_iter(header.tensors()).into_iter().map(|(name, info)| {
        let bytes = data_start + info.data_offsets.0..data_start + info.data_offsets.1;
        Stored { name, file, bytes, dtype: info.dtype, shape: info.shape.clone(), strides: None, scales: None }
    });
    Ok(tensors.collect())
}

fn paths(folder: &Path) -> Result<Vec<PathBuf>> {
    for [single, index] in WEIGHT_FILES.map(|names| names.map(|name| folder.join(name))) {
        if single.exists() {
            return Ok(vec![single]);
        }
        if index.exists() {
            return shard_paths(folder, &Config::read(&index)?);
        }
    }
    let way_out = "save the weights there, or set model.init = \"random\" to take only the architecture";
    Err(Error::file(folder, format!("it has none of {}; {way_out}", WEIGHT_FILES.as_flattened().join(", "))))
}

fn shard_paths(folder: &Path, index: &Config) -> Result<Vec<PathBuf>> {
    let shards: BTreeSet<PathBuf> = index.get_or("weight_map", BTreeMap::<String, _>::new())?.into_values().collect();
    let inside = |shard: &PathBuf| shard.components().all(|part| matches!(part, Component::Normal(_)));
    if shards.is_empty() || !shards.iter().all(inside) {
        return Err(index.refuse("weight_map", "it must map each tensor to a file inside this folder"));
    }
    Ok(shards.iter().map(|shard| folder.join(shard)).collect())
}
