//! The weights of a Hugging Face folder, checked against a model and read as its tensors.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use safetensors::Dtype;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::file_tensor::FileTensor;
use super::source;
use super::stored::Stored;
use super::weight_files::{HEAD, WeightFiles};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::params::Region;

const WAY_OUT: &str = "use the config.json that these weights were saved with";

/// A folder of weights that is known to hold exactly the tensors of one model.
#[derive(Debug)]
pub struct Pretrained {
    folder: PathBuf,
    weights: WeightFiles,
    /// The model's tensors, under the names that these files have for them. The first is the embedding.
    tensors: Vec<(FileTensor, Stored)>,
    /// The embedding again, if the files also hold it as the tied LM head.
    head_copy: Option<FileTensor>,
    /// For each of our tensors, where its elements are.
    stretches: BTreeMap<String, Vec<Stretch>>,
}

/// Some `elements` of one of our tensors, which start at `offset` among the parts of `tensors[tensor]`.
#[derive(Debug)]
struct Stretch {
    elements: Range<usize>,
    tensor: usize,
    offset: usize,
}

/// A tensor that an export holds although training skips it.
pub struct CopiedTensor<'a> {
    /// The tensor's name in the file.
    pub name: &'a str,
    /// The tensor's shape in the file.
    pub shape: &'a [usize],
    /// The tensor's elements.
    pub contents: Contents<'a>,
}

/// The elements of a [`CopiedTensor`].
pub enum Contents<'a> {
    /// Bytes of this type, to be written as they are.
    Bytes(Dtype, &'a [u8]),
    /// A function that gives the values of a tensor that is in FP8 or not contiguous, as none in an export is.
    Values(Box<dyn Fn() -> Vec<f32> + 'a>),
}

impl Pretrained {
    /// Opens the weights in `folder`, and checks them against `model`.
    pub fn open(folder: &Path, model: &Model) -> Result<Self> {
        let (family, config) = source::open(folder)?;
        let mut weights = WeightFiles::open(folder, family, &config, model.spec.layers())?;
        let mut found = std::mem::take(&mut weights.found);
        let mut wanted = family.names.tensors(model, |name| found.contains_key(name));
        (family.names.recut)(&mut wanted, &|name| found.get(name)?.shape.first().copied());
        // Of two tied tensors, safetensors' `save_model` may keep either.
        let embedding = family.names.embedding();
        if model.spec.tie_embeddings
            && !found.contains_key(&embedding)
            && let Some(head) = found.remove(HEAD)
        {
            found.insert(embedding, head);
        }

        let mut this =
            Self { folder: folder.into(), weights, tensors: vec![], head_copy: None, stretches: BTreeMap::new() };
        for tensor in wanted {
            let missing = || Error::file(folder, format!("the weights have no tensor {}; {WAY_OUT}", tensor.name));
            let stored = found.remove(&tensor.name).ok_or_else(missing)?;
            this.add(tensor, stored)?;
        }
        found.remove(HEAD).map(|head| this.add_head_copy(head)).transpose()?;
        match found.first_key_value() {
            Some((_, extra)) => {
                Err(this.weights.refuse(extra, format!("config.json does not explain {}; {WAY_OUT}", extra.name)))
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
                Err(self.weights.refuse(stored, format!("{} holds {value}; use another checkpoint", stored.name)))
            }
            None => Ok(values),
        }
    }

    /// The folder that was opened.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// One of several `shares` of a hash of the model's tensors. The shares' wrapping sum depends neither on their
    /// number nor on how the tensors are divided into files. Checkpoints store that sum, so it must never change.
    pub fn fingerprint(&self, share: usize, shares: usize) -> u64 {
        let files = &self.weights.files;
        let hash = |(_, stored): &(FileTensor, Stored)| {
            let scales = stored.scales.iter().map(|(scales, _)| &**scales);
            let seed = xxh3_64(stored.name.as_bytes());
            scales.chain([stored]).fold(seed, |seed, part| xxh3_64_with_seed(part.bytes(files), seed))
        };
        self.tensors.par_iter().skip(share).step_by(shares).map(hash).reduce(|| 0, u64::wrapping_add)
    }

    /// The model's tensors, named and arranged as in these files.
    pub(super) fn tensors(&self) -> Vec<FileTensor> {
        self.tensors.iter().map(|(tensor, _)| tensor).chain(&self.head_copy).cloned().collect()
    }

    /// Refuses [`skipped`](Self::skipped) tensors whose values are needed and cannot be read.
    pub(super) fn check_skipped(&self) -> Result<()> {
        let mut converted = self.weights.skipped.iter().filter(|stored| !stored.is_plain());
        converted.find_map(|stored| Some(self.weights.refuse(stored, stored.fault()?))).map_or(Ok(()), Err)
    }

    /// The tensors that are no part of the model.
    pub(super) fn skipped(&self) -> impl Iterator<Item = CopiedTensor<'_>> {
        let files = &self.weights.files;
        self.weights.skipped.iter().map(move |stored| {
            let contents = if stored.is_plain() {
                Contents::Bytes(stored.dtype, stored.bytes(files))
            } else {
                Contents::Values(Box::new(move || stored.values(files)))
            };
            CopiedTensor { name: &stored.name, shape: &stored.shape, contents }
        })
    }

    fn add(&mut self, mut tensor: FileTensor, stored: Stored) -> Result<()> {
        let Stored { name, shape, .. } = &stored;
        if *shape != tensor.shape {
            let problem = format!("{name} has shape {shape:?}, but config.json implies {:?}", tensor.shape);
            return Err(self.weights.refuse(&stored, format!("{problem}; {WAY_OUT}")));
        }
        if let Some(problem) = stored.fault() {
            return Err(self.weights.refuse(&stored, problem));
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
        if !head.equals(stored, &self.weights.files) {
            let problem =
                format!("{HEAD} differs from {}; set tie_word_embeddings to false in config.json", stored.name);
            return Err(self.weights.refuse(&head, problem));
        }
        let mut copy = embedding.clone();
        copy.name = head.name;
        self.head_copy = Some(copy);
        Ok(())
    }

    /// Reads the elements that `stretch` shares with `row`, which holds our tensor's elements from `first` on.
    fn copy(&self, stretch: &Stretch, first: usize, row: &mut [f32]) {
        let start = stretch.elements.start.max(first);
        let end = stretch.elements.end.min(first + row.len());
        if start >= end {
            return;
        }
        let (tensor, stored) = &self.tensors[stretch.tensor];
        let positions = (stretch.offset + start - stretch.elements.start..).map(|index| tensor.position(index));
        stored.read(&self.weights.files, positions, &mut row[start - first..end - first]);
    }
}
