//! The tensors of a file that `torch.save` wrote, such as `pytorch_model.bin`.
//!
//! It is an uncompressed ZIP archive. `NAME/data.pkl` describes each tensor as a view of a storage, and
//! `NAME/data/KEY` holds a storage's elements.

use std::collections::BTreeMap;
use std::ops::Range;

use rawzip::{CompressionMethod, ZipArchive};
use safetensors::Dtype;

use super::pickle::{Id, Object, Pickle};
use super::stored::Stored;

/// The module of the functions that make a tensor from a storage.
const REBUILDERS: &str = "torch._utils";
const MAX_AXES: usize = 8;

/// The bytes of each uncompressed entry, by its path below the archive's one folder.
type Entries = BTreeMap<String, Range<usize>>;

/// The tensors of the state dict in `bytes`, which are those of the mapped file number `file`; or what is wrong.
pub(super) fn tensors(bytes: &[u8], file: usize) -> Result<Vec<Stored>, String> {
    let entries =
        entries(bytes).map_err(|cause| format!("truncated, or not saved by PyTorch 1.6 or later ({cause})"))?;
    let contents = |name| entries.get(name).map(|range| &bytes[range.clone()]);
    if contents("byteorder").is_some_and(|order| order != b"little") {
        return Err("it was saved on a big-endian machine".into());
    }
    let pickle = contents("data.pkl").and_then(Pickle::parse).ok_or("it has no data.pkl that can be read")?;
    let Object::Dict(items) = pickle.get(pickle.root) else {
        return Err("it holds no state dict".into());
    };
    let mut tensors = Vec::new();
    for &[key, value] in items.as_chunks().0 {
        // A state dict may also hold a module's `_extra_state`, which is no tensor.
        if let Some((name, call)) = pickle.text(key).zip(tensor_call(&pickle, value)) {
            let tensor =
                view(&pickle, call, &entries).ok_or_else(|| format!("{name} is damaged or no dense tensor"))?;
            tensors.push(Stored { name: name.into(), file, ..tensor });
        }
    }
    Ok(tensors)
}

fn entries(bytes: &[u8]) -> Result<Entries, rawzip::Error> {
    let archive = ZipArchive::from_slice(bytes)?;
    let mut entries = Entries::new();
    for header in archive.entries() {
        let header = header?;
        let path = String::from_utf8_lossy(header.file_path().as_bytes());
        let (start, end) = archive.get_entry(header.wayfinder())?.compressed_data_range();
        if let Some((_, name)) = path.split_once('/')
            && header.compression_method() == CompressionMethod::STORE
            && end <= bytes.len() as u64
        {
            entries.insert(name.into(), start as usize..end as usize);
        }
    }
    Ok(entries)
}

/// The function and arguments that would rebuild the tensor or `nn.Parameter` at `id`, if it is one.
fn tensor_call<'a>(pickle: &'a Pickle, id: Id) -> Option<(&'a str, &'a [Id])> {
    match pickle.call(id, REBUILDERS)? {
        ("_rebuild_parameter" | "_rebuild_parameter_with_state", &[tensor, ..]) => pickle.call(tensor, REBUILDERS),
        call => Some(call),
    }
}

/// The tensor that a call describes, without its name and file. `None` unless all its elements lie in their storage.
fn view(pickle: &Pickle, (function, arguments): (&str, &[Id]), entries: &Entries) -> Option<Stored> {
    let &[storage, offset, shape, strides, ..] = arguments else { return None };
    let &Object::Persistent(storage) = pickle.get(storage) else { return None };
    let &[_, storage_class, key, ..] = pickle.sequence(storage)? else { return None };
    let dtype = dtype(match function {
        "_rebuild_tensor_v2" => pickle.global(storage_class, "torch")?,
        "_rebuild_tensor_v3" => pickle.global(*arguments.get(6)?, "torch")?,
        _ => return None,
    })?;
    let sizes = |id| {
        let axes = pickle.sequence(id).filter(|axes| axes.len() <= MAX_AXES)?;
        axes.iter().map(|&size| pickle.size(size)).collect::<Option<Vec<_>>>()
    };
    let shape = sizes(shape)?;
    let strides = sizes(strides).filter(|strides| strides.len() == shape.len())?;

    // The elements from the tensor's first to its last, and how many of them it has.
    let mut span = 1usize;
    let mut elements = 1usize;
    let mut is_contiguous = true;
    for (&size, &stride) in shape.iter().zip(&strides).rev() {
        is_contiguous &= size == 1 || stride == elements;
        span = span.checked_add(size.saturating_sub(1).checked_mul(stride)?)?;
        elements = elements.checked_mul(size)?;
    }
    let span = if elements == 0 { 0 } else { span };

    let storage = entries.get(&format!("data/{}", pickle.text(key)?))?;
    let width = dtype.bitsize() / 8;
    let start = storage.start.checked_add(pickle.size(offset)?.checked_mul(width)?)?;
    let end = start.checked_add(span.checked_mul(width)?)?;
    // An expanded tensor repeats its elements, so its shape could ask for any amount of memory.
    (end <= storage.end && elements <= span).then(|| Stored {
        name: String::new(),
        file: 0,
        bytes: start..end,
        dtype,
        shape,
        strides: (!is_contiguous).then_some(strides),
        scales: None,
    })
}

/// The element type of a storage class or, for the newer types that have none, of a `torch.dtype`.
fn dtype(name: &str) -> Option<Dtype> {
    Some(match name {
        "DoubleStorage" => Dtype::F64,
        "FloatStorage" => Dtype::F32,
        "HalfStorage" => Dtype::F16,
        "BFloat16Storage" => Dtype::BF16,
        "LongStorage" => Dtype::I64,
        "IntStorage" => Dtype::I32,
        "ShortStorage" => Dtype::I16,
        "CharStorage" => Dtype::I8,
        "ByteStorage" => Dtype::U8,
        "BoolStorage" => Dtype::BOOL,
        "float8_e4m3fn" => Dtype::F8_E4M3,
        _ => return None,
    })
}
