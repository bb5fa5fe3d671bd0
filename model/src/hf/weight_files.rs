//! The safetensors files of a Hugging Face folder, memory-mapped, and which tensors are the language model's.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Component, Path, PathBuf};

use memmap2::Mmap;
use safetensors::SafeTensors;

use super::config::Config;
use super::family::Family;
use super::stored::{self, ScaleBlock, Stored};
use crate::error::{Error, Result};
use crate::spec::MAX_LAYERS;

const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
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
    /// Opens `model.safetensors` in `folder`, or the shards that its index lists, for a model with this number of
    /// `layers`.
    pub fn open(folder: &Path, family: &Family, config: &Config, layers: usize) -> Result<Self> {
        let mut this = Self::default();
        let mut untrained = Self::mtp_layers(family, config, layers)?;
        untrained.extend(family.names.untrained.iter().map(|module| module.prefix.to_owned()));
        let mut patterns = BTreeSet::new();
        for stored in this.map_all(folder, stored::read_scale_block(config)?)? {
            let name = family.names.usual_name(&stored.name);
            let module = untrained.iter().find(|&prefix| name.starts_with(prefix));
            patterns.extend(module.map(|prefix| format!("{prefix}*")));
            // transformers saves empty matrices in the place of a shared expert that a model lacks.
            let is_placeholder = stored.bytes.is_empty() && name.contains(".shared_experts.");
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
        let (header_len, header) = SafeTensors::read_metadata(&map).map_err(|cause| {
            Error::file(&path, format!("truncated or not a safetensors file ({cause}); fetch the model again"))
        })?;
        let file = self.files.len();
        let data_start = size_of::<u64>() + header_len;
        self.files.push((path, map));
        let tensors = BTreeMap::from_iter(header.tensors()).into_iter().map(|(name, info)| {
            let bytes = data_start + info.data_offsets.0..data_start + info.data_offsets.1;
            Stored { name, file, bytes, dtype: info.dtype, shape: info.shape.clone(), scales: None }
        });
        Ok(tensors.collect())
    }
}

fn paths(folder: &Path) -> Result<Vec<PathBuf>> {
    if folder.join(SINGLE_FILE).exists() {
        return Ok(vec![folder.join(SINGLE_FILE)]);
    }
    if !folder.join(INDEX_FILE).exists() {
        let way_out = "save the weights as safetensors, or set model.init = \"random\" to take only the architecture";
        return Err(Error::file(folder, format!("it has neither {SINGLE_FILE} nor {INDEX_FILE}; {way_out}")));
    }
    let index = Config::read(&folder.join(INDEX_FILE))?;
    let shards: BTreeSet<PathBuf> = index.get_or("weight_map", BTreeMap::<String, _>::new())?.into_values().collect();
    let inside = |shard: &PathBuf| shard.components().all(|part| matches!(part, Component::Normal(_)));
    if shards.is_empty() || !shards.iter().all(inside) {
        return Err(index.refuse("weight_map", "it must map each tensor to a file inside this folder"));
    }
    Ok(shards.iter().map(|shard| folder.join(shard)).collect())
}
