//! The weights of a Hugging Face folder, memory-mapped.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};

use half::{bf16, f16};
use memmap2::Mmap;
use rayon::prelude::*;
use safetensors::{Dtype, SafeTensors};

use super::Config;
use crate::error::{Error, Result};
use crate::model::{EMBEDDING, HEAD, Model};
use crate::params::Region;

const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";

/// A folder of weights that is known to hold exactly the tensors of one model.
#[derive(Debug)]
pub struct Pretrained {
    files: Vec<(PathBuf, Mmap)>,
    tensors: BTreeMap<String, Stored>,
}

#[derive(Debug)]
struct Stored {
    file: usize,
    bytes: Range<usize>,
    dtype: Dtype,
    shape: Vec<usize>,
}

impl Pretrained {
    /// Opens `model.safetensors` in `folder`, or the shards that its index lists, and checks them against `model`.
    pub fn open(folder: &Path, model: &Model) -> Result<Self> {
        let mut pretrained = Self { files: Vec::new(), tensors: BTreeMap::new() };
        for path in weight_files(folder)? {
            pretrained.add(path)?;
        }
        pretrained.check(folder, model)?;
        Ok(pretrained)
    }

    /// The values of `region`, which must lie in a tensor of the model.
    pub fn read(&self, region: &Region) -> Result<Vec<f32>> {
        let whole = Region::whole(&region.name, &region.shape);
        let inside = region.rows.end <= whole.rows.end && region.columns.end <= whole.columns.end;
        let stored = self.tensors.get(&region.name).filter(|stored| inside && stored.shape == region.shape);
        let stored = stored.ok_or_else(|| Error::Misuse(format!("{region:?} is not part of the model")))?;
        let bytes = self.bytes(stored);
        let values = match stored.dtype {
            Dtype::BF16 => decode(region, bytes, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            Dtype::F16 => decode(region, bytes, |bytes| f16::from_le_bytes(bytes).to_f32()),
            _ => decode(region, bytes, f32::from_le_bytes),
        };
        match values.par_iter().find_first(|value| !value.is_finite()) {
            Some(value) => Err(self.refuse(stored, format!("{} holds {value}; use another checkpoint", region.name))),
            None => Ok(values),
        }
    }

    fn add(&mut self, path: PathBuf) -> Result<()> {
        let unreadable = |cause| Error::file(&path, format!("{cause}; fetch the model again"));
        let file = File::open(&path).map_err(unreadable)?;
        // SAFETY: the map is only read. As with any mapped file, nobody may shorten it while the model loads.
        let map = unsafe { Mmap::map(&file) }.map_err(unreadable)?;
        let (header_len, header) = SafeTensors::read_metadata(&map).map_err(|cause| {
            Error::file(&path, format!("truncated or not a safetensors file ({cause}); fetch the model again"))
        })?;
        let data = size_of::<u64>() + header_len;
        for (name, info) in header.tensors() {
            let bytes = data + info.data_offsets.0..data + info.data_offsets.1;
            let stored = Stored { file: self.files.len(), bytes, dtype: info.dtype, shape: info.shape.clone() };
            if self.tensors.insert(name.clone(), stored).is_some() {
                return Err(Error::file(&path, format!("{name} is in another shard too; fetch the model again")));
            }
        }
        self.files.push((path, map));
        Ok(())
    }

    fn check(&self, folder: &Path, model: &Model) -> Result<()> {
        const WAY_OUT: &str = "use the config.json that these weights were saved with";
        let mut unexplained: BTreeMap<_, _> = self.tensors.iter().map(|(name, stored)| (&**name, stored)).collect();
        for Region { name, shape, .. } in model.tensors() {
            let missing = || Error::file(folder, format!("the weights have no tensor {name}; {WAY_OUT}"));
            let stored = unexplained.remove(&*name).ok_or_else(missing)?;
            if stored.shape != shape {
                let problem = format!("{name} has shape {:?}, but config.json implies {shape:?}", stored.shape);
                return Err(self.refuse(stored, format!("{problem}; {WAY_OUT}")));
            }
            if !matches!(stored.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16) {
                return Err(self.refuse(stored, format!("{name} is {}; save it as F32, F16 or BF16", stored.dtype)));
            }
        }
        // Some tools write a tied head out as a second copy of the embedding.
        if let (Some(head), Some(embedding)) = (unexplained.remove(HEAD), self.tensors.get(EMBEDDING))
            && self.bytes(head) != self.bytes(embedding)
        {
            let problem = format!("{HEAD} differs from {EMBEDDING}; set tie_word_embeddings to false in config.json");
            return Err(self.refuse(head, problem));
        }
        match unexplained.first_key_value() {
            Some((name, stored)) => Err(self.refuse(stored, format!("config.json does not explain {name}; {WAY_OUT}"))),
            None => Ok(()),
        }
    }

    fn bytes(&self, stored: &Stored) -> &[u8] {
        &self.files[stored.file].1[stored.bytes.clone()]
    }

    fn refuse(&self, stored: &Stored, problem: String) -> Error {
        Error::file(&self.files[stored.file].0, problem)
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

fn decode<const N: usize>(region: &Region, bytes: &[u8], value: impl Fn([u8; N]) -> f32 + Sync) -> Vec<f32> {
    let (elements, _) = bytes.as_chunks();
    region.tabulate(|first, row| row.iter_mut().zip(&elements[first..]).for_each(|(to, from)| *to = value(*from)))
}
