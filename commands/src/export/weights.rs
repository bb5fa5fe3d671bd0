//! `model.safetensors`, or its shards and their index.

use std::collections::BTreeMap;
use std::str::FromStr;

use half::bf16;
use half::vec::HalfFloatVecExt;
use primus_rt_model::{Contents, CopiedTensor, Export, FileTensor, QueryScales, Region, State};
use primus_rt_runtime::Result;
use primus_rt_runtime::checkpoint::Checkpoint;
use primus_rt_runtime::files::{TensorFile, stored_bytes};
use safetensors::Dtype;
use serde_json::json;

use super::folder::Folder;

pub(super) const INDEX_ENDING: &str = ".index.json";
/// The most bytes of tensors in one file, unless an option says otherwise.
pub(super) const SHARD_BYTES: u64 = 5_000_000_000;
const WHOLE: &str = "model.safetensors";

/// The element type of an export's tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExportType {
    /// The checkpoint's values, exactly.
    F32,
    /// Rounded to the nearest bfloat16.
    Bf16,
}

impl FromStr for ExportType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match &*text.to_lowercase() {
            "f32" => Ok(Self::F32),
            "bf16" => Ok(Self::Bf16),
            _ => Err("use f32 or bf16".into()),
        }
    }
}

impl ExportType {
    pub(super) fn torch_name(self) -> &'static str {
        match self {
            Self::F32 => "float32",
            Self::Bf16 => "bfloat16",
        }
    }

    fn stored(self) -> Dtype {
        match self {
            Self::F32 => Dtype::F32,
            Self::Bf16 => Dtype::BF16,
        }
    }
}

/// Gives the values of one of the model's own tensors, whole.
type ReadTensor<'a> = &'a dyn Fn(&Region) -> Result<Vec<f32>>;

/// The weights to export: those of one checkpoint, or the mean of several.
pub(super) struct Weights<'a> {
    pub checkpoints: &'a [Checkpoint],
    pub query_scales: Option<QueryScales>,
}

impl Weights<'_> {
    pub fn read(&self, whole: &Region) -> Result<Vec<f32>> {
        let mut values = match self.checkpoints {
            [checkpoint] => checkpoint.read(State::Weights, whole)?,
            several => {
                let mut sums = vec![0.0; whole.elements()];
                for checkpoint in several {
                    let values = checkpoint.read(State::Weights, whole)?;
                    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += f64::from(value));
                }
                sums.into_iter().map(|sum| (sum / several.len() as f64) as f32).collect()
            }
        };
        self.query_scales.iter().for_each(|scales| scales.apply(whole, &mut values));
        Ok(values)
    }
}

struct Entry<'a> {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    source: EntryData<'a>,
}

enum EntryData<'a> {
    Trained(&'a FileTensor),
    Copied(Contents<'a>),
}

pub(super) fn write(
    folder: &Folder,
    read: ReadTensor,
    export: &Export,
    dtype: ExportType,
    shard_bytes: u64,
) -> Result<()> {
    let trained = export.tensors.iter().map(|tensor| Entry::trained(tensor, dtype));
    let copied = export.copied().map(|CopiedTensor { name, shape, contents }| {
        let dtype = if let Contents::Bytes(own, _) = contents { own } else { dtype.stored() };
        Entry { name: name.into(), dtype, shape: shape.into(), source: EntryData::Copied(contents) }
    });
    let shards = divide(trained.chain(copied), shard_bytes);
    if let [all] = &shards[..] {
        return write_file(folder, WHOLE, all, read);
    }
    let mut weight_map = BTreeMap::new();
    for (shard, number) in shards.iter().zip(1..) {
        let name = format!("model-{number:05}-of-{:05}.safetensors", shards.len());
        write_file(folder, &name, shard, read)?;
        weight_map.extend(shard.iter().map(|entry| (&entry.name, name.clone())));
    }
    let total_size: u64 = shards.iter().flatten().map(Entry::bytes).sum();
    folder.write_json(
        &format!("{WHOLE}{INDEX_ENDING}"),
        &json!({"metadata": {"total_size": total_size}, "weight_map": weight_map}),
    )
}

/// Writes these `tensors` of the checkpoint as the one file `name`.
pub(super) fn write_tensors(
    folder: &Folder,
    name: &str,
    checkpoint: &Checkpoint,
    tensors: &[FileTensor],
    dtype: ExportType,
) -> Result<()> {
    let entries = Vec::from_iter(tensors.iter().map(|tensor| Entry::trained(tensor, dtype)));
    write_file(folder, name, &entries, &|whole| checkpoint.read(State::Weights, whole))
}

impl<'a> Entry<'a> {
    fn trained(tensor: &'a FileTensor, dtype: ExportType) -> Self {
        let dtype = if tensor.is_selection_bias() { Dtype::F32 } else { dtype.stored() };
        Self { name: tensor.name.clone(), dtype, shape: tensor.shape.clone(), source: EntryData::Trained(tensor) }
    }

    fn bytes(&self) -> u64 {
        stored_bytes(self.dtype, &self.shape) as u64
    }
}

fn divide<'a>(entries: impl Iterator<Item = Entry<'a>>, shard_bytes: u64) -> Vec<Vec<Entry<'a>>> {
    let mut shards = Vec::<Vec<_>>::new();
    let mut filled = 0;
    for entry in entries {
        filled += entry.bytes();
        match shards.last_mut() {
            Some(shard) if filled <= shard_bytes => shard.push(entry),
            _ => {
                filled = entry.bytes();
                shards.push(vec![entry]);
            }
        }
    }
    // With the widest types first, every tensor is aligned for readers that map the file.
    shards.iter_mut().for_each(|shard| shard.sort_by_key(|entry| std::cmp::Reverse(entry.dtype.bitsize())));
    shards
}

fn write_file(folder: &Folder, name: &str, entries: &[Entry], read: ReadTensor) -> Result<()> {
    let header = entries.iter().map(|entry| (entry.name.clone(), entry.dtype, entry.shape.clone()));
    let mut file = TensorFile::create_typed(&folder.draft(name), ("format", "pt"), header)?;
    for Entry { name, dtype, source, .. } in entries {
        let values = match source {
            EntryData::Copied(Contents::Bytes(_, bytes)) => {
                file.write(name, bytes)?;
                continue;
            }
            EntryData::Copied(Contents::Values(values)) => values(),
            EntryData::Trained(tensor) => tensor.assemble(read)?,
        };
        match dtype {
            Dtype::BF16 => file.write(name, &Vec::<bf16>::from_f32_slice(&values))?,
            _ => file.write(name, &values)?,
        };
    }
    file.finish()
}
