//! Writes a safetensors file one tensor at a time, so that they need not all be in memory.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::error::OnFile;
use crate::{Error, Result};

const _: () = assert!(cfg!(target_endian = "little"), "floats are stored as they lie in memory");

/// The most bytes that are written between two syncs. With too many dirty pages Linux slows every writer down, that of
/// the metrics too. And a long sync shows no progress, so it could pass for a hang.
const MOST_UNSYNCED_BYTES: usize = 64 << 20;

/// The bytes that a tensor takes in a safetensors file.
pub fn stored_bytes(dtype: Dtype, shape: &[usize]) -> usize {
    shape.iter().product::<usize>() * dtype.bitsize() / 8
}

/// A safetensors file whose header is written, and whose tensors may follow in any order.
pub struct TensorFile {
    path: PathBuf,
    file: File,
    header_len: u64,
    unsynced_bytes: usize,
    /// The bytes of each tensor that is still to be written, counted from the header's end.
    unwritten: HashMap<String, Range<usize>>,
}

impl TensorFile {
    /// Writes the header for F32 `tensors`, each a name and a shape. `content` goes into its metadata.
    pub(crate) fn create(
        path: &Path,
        content: &str,
        tensors: impl Iterator<Item = (String, Vec<usize>)>,
    ) -> Result<Self> {
        Self::create_typed(path, ("content", content), tensors.map(|(name, shape)| (name, Dtype::F32, shape)))
    }

    /// Writes the header for tensors of any types, with one key and value as its metadata.
    pub fn create_typed(
        path: &Path,
        (key, value): (&str, &str),
        tensors: impl Iterator<Item = (String, Dtype, Vec<usize>)>,
    ) -> Result<Self> {
        let mut infos = Vec::new();
        let mut unwritten = HashMap::new();
        let mut end = 0;
        for (name, dtype, shape) in tensors {
            let start = end;
            end += stored_bytes(dtype, &shape);
            unwritten.insert(name.clone(), start..end);
            infos.push((name, TensorInfo { dtype, shape, data_offsets: (start, end) }));
        }
        let metadata = Metadata::new(Some([(key.into(), value.into())].into()), infos).writing(path)?;
        let mut json = serde_json::to_vec(&metadata).writing(path)?;
        json.resize(json.len().next_multiple_of(8), b' ');
        let header = [&(json.len() as u64).to_le_bytes(), &json[..]].concat();
        let file = File::create(path).and_then(|mut file| file.write_all(&header).map(|()| file)).writing(path)?;
        Ok(Self { path: path.to_owned(), file, header_len: header.len() as u64, unsynced_bytes: 0, unwritten })
    }

    /// Whether a file that begins with `start` was created with this `content`.
    pub(crate) fn has_content(start: &[u8], content: &str) -> bool {
        let opening = format!(r#"{{"__metadata__":{{"content":"{content}""#);
        start.get(size_of::<u64>()..).is_some_and(|json| json.starts_with(opening.as_bytes()))
    }

    pub(crate) fn header_len(&self) -> u64 {
        self.header_len
    }

    /// Writes a tensor or its next part, and returns that part's offset in the file.
    pub fn write(&mut self, name: &str, values: &[impl bytemuck::Pod]) -> Result<u64> {
        let bytes = self.unwritten.remove(name).filter(|bytes| bytes.len() >= size_of_val(values));
        let Range { start, end } = bytes.ok_or_else(|| self.mismatch(name))?;
        if start + size_of_val(values) < end {
            self.unwritten.insert(name.to_owned(), start + size_of_val(values)..end);
        }
        let offset = self.header_len + start as u64;
        self.file.seek(SeekFrom::Start(offset)).writing(&self.path)?;
        self.file.write_all(bytemuck::cast_slice(values)).writing(&self.path)?;
        self.unsynced_bytes += size_of_val(values);
        if self.unsynced_bytes > MOST_UNSYNCED_BYTES {
            self.file.sync_data().writing(&self.path)?;
            self.unsynced_bytes = 0;
        }
        Ok(offset)
    }

    /// Checks that every tensor has been written, and syncs the file.
    pub fn finish(self) -> Result<()> {
        match self.unwritten.keys().next() {
            Some(name) => Err(self.mismatch(name)),
            None => self.file.sync_all().writing(&self.path),
        }
    }

    fn mismatch(&self, name: &str) -> Error {
        Error::failed(format!("internal error: {name} does not match the header of {}", self.path.display()))
    }
}
