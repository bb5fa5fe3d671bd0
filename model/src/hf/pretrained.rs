//! The weights of a Hugging Face folder, memory-mapped.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};

use memmap2::Mmap;
use rayon::prelude::*;
use safetensors::{Dtype, SafeTensors};

use super::stored::{self, Stored};
use super::{Config, Family, FileTensor, deepseek, olmo};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::params::Region;

const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
const HEAD: &str = "lm_head.weight";
const WAY_OUT: &str = "use the config.json that these weights were saved with";

/// A folder of weights that is known to hold exactly the tensors of one model.
#[derive(Debug)]
pub struct Pretrained {
    files: Vec<(PathBuf, Mmap)>,
    /// The model's tensors, under the names that these files have for them.
    tensors: Vec<(FileTensor, Stored)>,
    /// A tied head that is written out all the same.
    head_copy: Option<FileTensor>,
    /// Those that are no part of the language model.
    skipped: Vec<Stored>,
    /// Where the stretches of each of our tensors are.
    stretches: BTreeMap<String, Vec<Stretch>>,
}

/// Some `elements` of one of our tensors, which start at `offset` among the parts of `tensors[tensor]`.
#[derive(Debug)]
struct Stretch {
    elements: Range<usize>,
    tensor: usize,
    offset: usize,
}

impl Pretrained {
    /// Opens `model.safetensors` in `folder`, or the shards that its index lists, and checks them against `model`.
    pub fn open(folder: &Path, model: &Model) -> Result<Self> {
        let (family, config) = Family::open(folder)?;
        let mut this =
            Self { files: vec![], tensors: vec![], head_copy: None, skipped: vec![], stretches: BTreeMap::new() };
        let predictors = prediction_layers(&config, model)?;
        let is_predictor = |name: &str| {
            let layer = name.strip_prefix(family.names.layers).and_then(|rest| rest.split_once('.')?.0.parse().ok());
            layer.is_some_and(|layer| predictors.contains(&layer))
        };
        let mut found = this.find(folder, |name| (family.names.usual)(name).filter(|name| !is_predictor(name)))?;
        let block = stored::read_block(&config)?;
        let mut wanted = family.names.tensors(model, |name| found.contains_key(name));
        if family.name == olmo::FAMILY.name {
            follow_filter_cuts(&mut wanted, &found);
        }
        for tensor in wanted {
            let missing = || Error::file(folder, format!("the weights have no tensor {}; {WAY_OUT}", tensor.name));
            let mut stored = found.remove(&tensor.name).ok_or_else(missing)?;
            stored.scales =
                block.and_then(|block| Some((Box::new(found.remove(&format!("{}_scale_inv", tensor.name))?), block)));
            this.add(tensor, stored)?;
        }
        found.remove(HEAD).map(|head| this.add_head_copy(head)).transpose()?;
        match found.first_key_value() {
            Some((_, extra)) => {
                Err(this.refuse(extra, format!("config.json does not explain {}; {WAY_OUT}", extra.name)))
            }
            None => Ok(this),
        }
    }

    /// The values of `region`, which must lie in a tensor of the model.
    pub fn read(&self, region: &Region) -> Result<Vec<f32>> {
        let whole = Region::whole(&region.name, &region.shape);
        let inside = region.rows.end <= whole.rows.end && region.columns.end <= whole.columns.end;
        let elements = |stretches: &[Stretch]| stretches.iter().map(|stretch| stretch.elements.len()).sum::<usize>();
        let stretches = self.stretches.get(&region.name).filter(|all| inside && elements(all) == whole.elements());
        let stretches = stretches.ok_or_else(|| Error::Misuse(format!("{region:?} is not part of the model")))?;
        let values = region.tabulate(|first, row| stretches.iter().for_each(|stretch| self.copy(stretch, first, row)));
        match values.par_iter().find_first(|value| !value.is_finite()) {
            Some(value) => {
                let (_, stored) = &self.tensors[stretches[0].tensor];
                Err(self.refuse(stored, format!("{} holds {value}; use another checkpoint", stored.name)))
            }
            None => Ok(values),
        }
    }

    pub(super) fn tensors(&self) -> Vec<FileTensor> {
        self.tensors.iter().map(|(tensor, _)| tensor).chain(&self.head_copy).cloned().collect()
    }

    pub(super) fn skipped(&self) -> impl Iterator<Item = (&str, Dtype, &[usize], &[u8])> {
        self.skipped.iter().map(|stored| (&*stored.name, stored.dtype, &*stored.shape, stored.bytes(&self.files)))
    }

    /// Maps all files, and returns their tensors by the `usual` names. Those without one are skipped.
    fn find(&mut self, folder: &Path, usual: impl Fn(&str) -> Option<String>) -> Result<BTreeMap<String, Stored>> {
        let mut found = BTreeMap::new();
        for path in weight_files(folder)? {
            for stored in self.map(path)? {
                // transformers saves empty matrices in the place of a shared expert that a model lacks.
                let is_vestige = stored.bytes.is_empty() && stored.name.contains(".shared_experts.");
                let Some(usual) = usual(&stored.name).filter(|_| !is_vestige) else {
                    self.skipped.push(stored);
                    continue;
                };
                if let Some(Stored { name, .. }) = found.get(&usual) {
                    return Err(self.refuse(&stored, format!("{name} is in another shard too; fetch the model again")));
                }
                found.insert(usual, stored);
            }
        }
        Ok(found)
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
        let (file, data) = (self.files.len(), size_of::<u64>() + header_len);
        self.files.push((path, map));
        let tensors = BTreeMap::from_iter(header.tensors()).into_iter().map(|(name, info)| {
            let bytes = data + info.data_offsets.0..data + info.data_offsets.1;
            Stored { name, file, bytes, dtype: info.dtype, shape: info.shape.clone(), scales: None }
        });
        Ok(tensors.collect())
    }

    fn add(&mut self, mut tensor: FileTensor, stored: Stored) -> Result<()> {
        let Stored { name, shape, .. } = &stored;
        if *shape != tensor.shape {
            let problem = format!("{name} has shape {shape:?}, but config.json implies {:?}", tensor.shape);
            return Err(self.refuse(&stored, format!("{problem}; {WAY_OUT}")));
        }
        if let Some(problem) = stored.fault() {
            return Err(self.refuse(&stored, problem));
        }
        let mut offset = 0;
        for (ours, elements) in &tensor.parts {
            let stretch = Stretch { elements: elements.clone(), tensor: self.tensors.len(), offset };
            self.stretches.entry(ours.name.clone()).or_default().push(stretch);
            offset += elements.len();
        }
        tensor.name = name.clone();
        self.tensors.push((tensor, stored));
        Ok(())
    }

    fn add_head_copy(&mut self, head: Stored) -> Result<()> {
        let (embedding, stored) = &self.tensors[0];
        if head.bytes(&self.files) != stored.bytes(&self.files) {
            let problem =
                format!("{HEAD} differs from {}; set tie_word_embeddings to false in config.json", stored.name);
            return Err(self.refuse(&head, problem));
        }
        let mut copy = embedding.clone();
        copy.name = head.name;
        self.head_copy = Some(copy);
        Ok(())
    }

    /// Fills what `stretch` has of `row`, whose elements are those from `first` on.
    fn copy(&self, stretch: &Stretch, first: usize, row: &mut [f32]) {
        let (start, end) = (stretch.elements.start.max(first), stretch.elements.end.min(first + row.len()));
        if start >= end {
            return;
        }
        let (tensor, stored) = &self.tensors[stretch.tensor];
        let positions = (stretch.offset + start - stretch.elements.start..).map(|index| tensor.position(index));
        stored.read(&self.files, positions, &mut row[start - first..end - first]);
    }

    fn refuse(&self, stored: &Stored, problem: String) -> Error {
        Error::file(&self.files[stored.file].0, problem)
    }
}

/// The layers after the model's last, which predict further tokens and are not trained.
fn prediction_layers(config: &Config, model: &Model) -> Result<Range<usize>> {
    let default = usize::from(config.get::<String>("model_type")?.is_some_and(|name| name == deepseek::FAMILY.name));
    let count = config.get_or(config.spelling(&["num_nextn_predict_layers", "num_mtp_layers"]), Some(default))?;
    Ok(model.spec.layers()..model.spec.layers().saturating_add(count.unwrap_or(0)))
}

/// transformers 5.17 saves OLMo's stacked q, k and v filters as equal thirds, whatever their true sizes.
fn follow_filter_cuts(wanted: &mut [FileTensor], found: &BTreeMap<String, Stored>) {
    let is_filter = |tensor: &FileTensor| tensor.name.ends_with("_conv1d.weight");
    for filters in wanted.chunk_by_mut(|a, b| is_filter(a) && is_filter(b)).filter(|set| set.len() > 1) {
        let total: usize = filters.iter().map(|filter| filter.shape[0]).sum();
        let third = total.div_ceil(3);
        let thirds = [third, third, total.saturating_sub(2 * third)];
        let rows = filters.iter().map(|filter| found.get(&filter.name).and_then(|stored| stored.shape.first()));
        if rows.eq(thirds.iter().map(Some)) {
            FileTensor::recut(filters, &thirds);
        }
    }
}

fn weight_files(folder: &Path) -> Result<Vec<PathBuf>> {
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
