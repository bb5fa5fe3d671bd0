//! Saving: every rank writes its shard into a temporary folder, which the lead renames once all have confirmed.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use primus_rt_model::{Region, State};
use serde::{Deserialize, Serialize};

use super::boxes::{StoredBox, StoredTensor};
use super::manifest::{Checksum, FORMAT, Manifest, RunState, StoredFile, VERSION, tensor_name};
use super::read::OpenFile;
use crate::error::OnFile;
use crate::tensor_file::TensorFile;
use crate::{Error, Result, files};

/// A rank's part of the manifest.
#[derive(Serialize, Deserialize)]
pub(crate) struct Shard {
    file: StoredFile,
    /// Each with its tensor's name and shape. Their `file` is not yet known.
    boxes: Vec<(String, Vec<usize>, StoredBox)>,
}

/// Writes one rank's shard, a region at a time.
pub(crate) struct ShardWriter {
    partial: PathBuf,
    name: String,
    file: TensorFile,
    boxes: Vec<(String, Vec<usize>, StoredBox)>,
}

impl ShardWriter {
    /// A shard of the checkpoint that is to be at `folder`, with room for `regions`.
    pub fn create(folder: &Path, rank: usize, regions: impl Iterator<Item = (State, Region)>) -> Result<Self> {
        let (partial, name) = (files::partial(folder), format!("shard-{rank:05}.safetensors"));
        let entry = |(state, region): (State, Region)| {
            Ok((entry_name(state, &region)?, vec![region.rows.len(), region.columns.len()]))
        };
        let entries = regions.map(entry).collect::<Result<Vec<_>>>()?;
        fs::create_dir_all(&partial).writing(&partial)?;
        let file = TensorFile::create(&partial.join(&name), FORMAT, entries.into_iter())?;
        Ok(Self { partial, name, file, boxes: Vec::new() })
    }

    pub fn write(&mut self, state: State, region: Region, values: &[f32]) -> Result<()> {
        let name = tensor_name(state, &region)?;
        if !values.iter().fold(true, |finite, value| finite & value.is_finite()) {
            let way_out = "lower optimizer.lr, and start again or resume from an earlier checkpoint";
            return Err(Error::failed(format!("{name} has overflowed, so no checkpoint was saved; {way_out}")));
        }
        let piece = StoredBox {
            rows: [region.rows.start, region.rows.end],
            columns: [region.columns.start, region.columns.end],
            file: 0,
            offset: self.file.write(&entry_name(state, &region)?, values)?,
            checksum: Checksum::of(bytemuck::cast_slice(values)),
        };
        self.boxes.push((name, region.shape, piece));
        Ok(())
    }

    /// Syncs the file.
    pub fn finish(self) -> Result<Shard> {
        let header_len = self.file.header_len();
        self.file.finish()?;
        Ok(Shard { file: describe(&self.partial, self.name, header_len)?, boxes: self.boxes })
    }
}

fn entry_name(state: State, region: &Region) -> Result<String> {
    let Region { rows, columns, .. } = region;
    Ok(format!("{}[{}:{},{}:{}]", tensor_name(state, region)?, rows.start, rows.end, columns.start, columns.end))
}

/// Makes the checkpoint at `folder` out of the shard of every rank that owns anything, or else leaves nothing of it.
///
/// `add_files` is called on the temporary folder.
pub(crate) fn commit(
    folder: &Path,
    run: RunState,
    shards: Vec<Result<Option<Shard>>>,
    add_files: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let partial = &files::partial(folder);
    let seal = || {
        let mut manifest = merge(partial, run, shards.into_iter().collect::<Result<_>>()?)?;
        add_files(partial)?;
        manifest.files.extend(added_files(partial)?);
        manifest.write(partial)?;
        files::sync(partial)?;
        fs::rename(partial, folder).writing(folder)
    };
    seal().inspect_err(|_| {
        // It may be what fills the disk. If it stays, the next start removes it.
        let _ = fs::remove_dir_all(partial);
    })?;
    // The folder of checkpoints may be new too.
    folder.ancestors().skip(1).take(2).try_for_each(files::sync)
}

fn merge(partial: &Path, run: RunState, shards: Vec<Option<Shard>>) -> Result<Manifest> {
    let mut manifest = Manifest { version: VERSION, run, files: Vec::new(), tensors: BTreeMap::new() };
    for (file, shard) in shards.into_iter().flatten().enumerate() {
        let path = partial.join(&shard.file.name);
        if !fs::metadata(&path).is_ok_and(|file| file.len() == shard.file.bytes) {
            let way_out = "put output.dir on a file system that all hosts share";
            return Err(Error::failed(format!("rank 0 cannot see all of {}; {way_out}", path.display())));
        }
        manifest.files.push(shard.file);
        for (name, shape, piece) in shard.boxes {
            let tensor = manifest.tensors.entry(name).or_insert_with(|| StoredTensor::new(shape));
            tensor.boxes.push(StoredBox { file, ..piece });
        }
    }
    // Older checkpoints go on the strength of this one.
    manifest.index().map_err(|fault| Error::failed(format!("internal error: {fault}")))?;
    Ok(manifest)
}

/// Syncs and describes every file but the shards.
fn added_files(folder: &Path) -> Result<Vec<StoredFile>> {
    let mut names = files::names_in(folder)?;
    names.retain(|name| !name.ends_with(".safetensors"));
    let stored =
        |name: String| files::sync_with_name(&folder.join(&name)).and_then(|()| describe(folder, name, u64::MAX));
    names.into_iter().map(stored).collect()
}

/// A file's entry in the manifest, with a checksum of at most its first `checked_bytes`.
fn describe(folder: &Path, name: String, checked_bytes: u64) -> Result<StoredFile> {
    let file = OpenFile::at(folder.join(&name))?;
    let bytes = file.bytes()?;
    let checked_bytes = checked_bytes.min(bytes);
    Ok(StoredFile { name, bytes, checked_bytes, checksum: file.checksum(0, checked_bytes)? })
}
