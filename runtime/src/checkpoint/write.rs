//! Saving: every rank writes its shard into a temporary folder, which rank 0 renames once all have confirmed.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use primus_rt_model::{Region, State};
use serde::{Deserialize, Serialize};

use super::IoProgress;
use super::boxes::{StoredBox, StoredTensor};
use super::file::{Checksum, OpenFile, StoredFile};
use super::manifest::{FILE, FORMAT, Manifest, RunState, VERSION, tensor_name};
use crate::error::OnFile;
use crate::files::TensorFile;
use crate::{Error, Result, files};

/// The most values that are written between two reports of progress.
const CHUNK_VALUES: usize = 1 << 18;

/// A rank's part of the manifest.
#[derive(Serialize, Deserialize)]
pub(crate) struct Shard {
    file: StoredFile,
    /// Each box, with its tensor's name and shape. The boxes' `file` is not yet known.
    boxes: Vec<(String, Vec<usize>, StoredBox)>,
}

/// Writes one rank's shard, a region at a time.
pub(crate) struct ShardWriter<'a> {
    path: PathBuf,
    name: String,
    progress: &'a IoProgress,
    file: TensorFile,
    boxes: Vec<(String, Vec<usize>, StoredBox)>,
}

impl<'a> ShardWriter<'a> {
    /// Starts a shard file, with room for `regions`, of the checkpoint that is to be at `folder`.
    pub fn create(
        folder: &Path,
        rank: usize,
        regions: impl Iterator<Item = (State, Region)>,
        progress: &'a IoProgress,
    ) -> Result<Self> {
        let partial = files::partial(folder);
        let name = format!("shard-{rank:05}.safetensors");
        let path = partial.join(&name);
        let entry = |(state, region): (State, Region)| {
            Ok((entry_name(state, &region)?, vec![region.rows.len(), region.columns.len()]))
        };
        let entries = regions.map(entry).collect::<Result<Vec<_>>>()?;
        progress.report(&path)?;
        fs::create_dir_all(&partial).writing(&partial)?;
        let file = TensorFile::create(&path, FORMAT, entries.into_iter())?;
        Ok(Self { path, name, progress, file, boxes: Vec::new() })
    }

    pub fn write(&mut self, state: State, region: Region, values: &[f32]) -> Result<()> {
        let name = tensor_name(state, &region)?;
        if !values.iter().fold(true, |finite, value| finite & value.is_finite()) {
            let way_out = "lower optimizer.lr, and start again or resume from an earlier checkpoint";
            return Err(Error::failed(format!("{name} has overflowed, so no checkpoint was saved; {way_out}")));
        }
        let entry = &entry_name(state, &region)?;
        let mut write = |chunk: &[f32]| self.progress.report(&self.path).and_then(|()| self.file.write(entry, chunk));
        let (first, rest) = values.split_at(values.len().min(CHUNK_VALUES));
        let offset = write(first)?;
        for chunk in rest.chunks(CHUNK_VALUES) {
            write(chunk)?;
        }
        let piece = StoredBox {
            rows: [region.rows.start, region.rows.end],
            columns: [region.columns.start, region.columns.end],
            file: 0,
            offset,
            checksum: Checksum::of(bytemuck::cast_slice(values)),
        };
        self.boxes.push((name, region.shape, piece));
        Ok(())
    }

    /// Syncs the file, and returns its entries for the manifest.
    pub fn finish(self) -> Result<Shard> {
        let header_len = self.file.header_len();
        self.progress.report(&self.path)?;
        self.file.finish()?;
        self.progress.report(&self.path)?;
        Ok(Shard { file: describe(self.path, self.name, header_len)?, boxes: self.boxes })
    }
}

fn entry_name(state: State, region: &Region) -> Result<String> {
    let Region { rows, columns, .. } = region;
    Ok(format!("{}[{}:{},{}:{}]", tensor_name(state, region)?, rows.start, rows.end, columns.start, columns.end))
}

/// Makes the checkpoint at `folder` out of the shard of every rank that owns anything.
///
/// `add_files` is called on the temporary folder. After an error, [`discard`] removes that folder.
pub(crate) fn commit(
    folder: &Path,
    run: RunState,
    shards: Vec<Option<Shard>>,
    add_files: impl FnOnce(&Path) -> Result<()>,
    progress: &IoProgress,
) -> Result<()> {
    let partial = &files::partial(folder);
    let mut manifest = merge(partial, run, shards, progress)?;
    progress.report(partial)?;
    add_files(partial)?;
    manifest.files.extend(added_files(partial, progress)?);
    progress.report(&files::partial(&partial.join(FILE)))?;
    manifest.write(partial)?;
    progress.report(partial)?;
    files::sync(partial)?;
    progress.report(folder)?;
    fs::rename(partial, folder).writing(folder)?;
    // The folder of checkpoints may be new too.
    let mut parents = folder.ancestors().skip(1).take(2);
    let synced = parents.try_for_each(|parent| progress.report(parent).and_then(|()| files::sync(parent)));
    // Another attempt at this step needs the name.
    synced.inspect_err(|error| drop(error.is_io().then(|| fs::rename(folder, partial))))
}

/// Removes the temporary folder of the checkpoint at `folder`, a file at a time, since a large one takes long.
pub(crate) fn discard(folder: &Path, progress: &IoProgress) -> Result<()> {
    let partial = &files::partial(folder);
    for path in files::names_in(partial)?.iter().map(|name| partial.join(name)) {
        progress.report(&path)?;
        fs::remove_file(&path).writing(&path)?;
    }
    fs::remove_dir_all(partial).writing(partial)
}

fn merge(partial: &Path, run: RunState, shards: Vec<Option<Shard>>, progress: &IoProgress) -> Result<Manifest> {
    let mut manifest = Manifest { version: VERSION, run, files: Vec::new(), tensors: BTreeMap::new() };
    for (file, shard) in shards.into_iter().flatten().enumerate() {
        let path = partial.join(&shard.file.name);
        progress.report(&path)?;
        let bytes = OpenFile::at(path.clone()).and_then(|file| file.bytes());
        if let Some(host_fault) = bytes.as_ref().err().filter(|error| error.is_refusal()) {
            return Err(Error::io(host_fault));
        }
        if bytes != Ok(shard.file.bytes) {
            let way_out = "put output.dir on a file system that all hosts share";
            return Err(Error::failed(format!("rank 0 cannot see all of {}; {way_out}", path.display())));
        }
        manifest.files.push(shard.file);
        for (name, shape, piece) in shard.boxes {
            let tensor = manifest.tensors.entry(name).or_insert_with(|| StoredTensor::new(shape));
            tensor.boxes.push(StoredBox { file, ..piece });
        }
    }
    // Older checkpoints are removed once this one exists, so check that it can be read.
    manifest.index().map_err(|fault| Error::failed(format!("internal error: {fault}")))?;
    Ok(manifest)
}

/// Syncs and describes every file but the shards.
fn added_files(folder: &Path, progress: &IoProgress) -> Result<Vec<StoredFile>> {
    let mut names = files::names_in(folder)?;
    names.retain(|name| !name.ends_with(".safetensors"));
    let stored = |name: String| {
        let path = folder.join(&name);
        progress.report(&path)?;
        files::sync_with_name(&path)?;
        describe(path, name, u64::MAX)
    };
    names.into_iter().map(stored).collect()
}

/// A file's entry in the manifest, with a checksum of at most its first `checked_bytes`.
fn describe(path: PathBuf, name: String, checked_bytes: u64) -> Result<StoredFile> {
    let described = OpenFile::at(path).and_then(|file| {
        let bytes = file.bytes()?;
        let checked_bytes = checked_bytes.min(bytes);
        Ok(StoredFile { name, bytes, checked_bytes, checksum: file.checksum(0, checked_bytes)? })
    });
    described.map_err(Error::io)
}
