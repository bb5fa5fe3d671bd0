//! Saving: every rank writes its shard into a temporary folder, which the lead renames once all have confirmed.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use primus_rt_collectives::Group;
use primus_rt_model::{Region, Shards, State};
use serde::{Deserialize, Serialize};

use super::STATES;
use super::manifest::{
    Checksum, FORMAT, Manifest, RunState, StoredBox, StoredFile, StoredTensor, StoredType, VERSION, tensor_name,
};
use super::read::checksum;
use crate::error::OnFile;
use crate::tensor_file::TensorFile;
use crate::together::Together;
use crate::{Error, Result, files};

/// A rank's part of the manifest.
#[derive(Serialize, Deserialize)]
struct Shard {
    file: StoredFile,
    tensors: Vec<(String, StoredTensor)>,
}

/// Writes a checkpoint at `folder`, which exists afterwards only if the checkpoint is complete.
///
/// The lead calls `add_files` on the temporary folder.
pub(crate) fn save(
    folder: &Path,
    run: &RunState,
    shards: &mut Shards,
    world: &Group,
    add_files: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let partial = &files::partial(folder);
    world.on_lead(|| fs::create_dir_all(partial).writing(partial))?;
    let confirmations = world.all_gather_values(&write_shard(partial, shards, world.rank()))?;
    world.on_lead(|| {
        let written = confirmations.into_iter().collect::<Result<_>>();
        written.and_then(|written| add_files(partial).and_then(|()| commit(partial, folder, run, written))).inspect_err(
            |_| {
                // It may be what fills the disk. If it stays, the next start removes it.
                let _ = fs::remove_dir_all(partial);
            },
        )
    })
}

fn write_shard(folder: &Path, shards: &mut Shards, rank: usize) -> Result<Shard> {
    let (name, regions) = (format!("shard-{rank:05}.safetensors"), shards.regions());
    let entries = regions.iter().flat_map(|region| {
        STATES.map(|state| Ok((box_name(state, region)?, vec![region.rows.len(), region.columns.len()])))
    });
    let mut file = TensorFile::create(&folder.join(&name), FORMAT, entries.collect::<Result<Vec<_>>>()?.into_iter())?;
    let mut tensors = Vec::new();
    for (block, state) in (0..shards.blocks()).flat_map(|block| STATES.map(|state| (block, state))) {
        for (region, values) in shards.read(block, state)? {
            let name = tensor_name(state, &region)?;
            if !values.iter().fold(true, |finite, value| finite & value.is_finite()) {
                let way_out = "lower optimizer.lr, and start again or resume from an earlier checkpoint";
                return Err(Error::failed(format!("{name} has overflowed, so no checkpoint was saved; {way_out}")));
            }
            let piece = StoredBox {
                rows: [region.rows.start, region.rows.end],
                columns: [region.columns.start, region.columns.end],
                file: rank,
                offset: file.write(&box_name(state, &region)?, &values)?,
                checksum: Checksum::of(bytemuck::cast_slice(&values)),
            };
            tensors.push((name, StoredTensor { dtype: StoredType::F32, shape: region.shape, boxes: vec![piece] }));
        }
    }
    let header_len = file.header_len();
    file.finish()?;
    Ok(Shard { file: describe(folder, name, header_len)?, tensors })
}

fn box_name(state: State, region: &Region) -> Result<String> {
    let Region { rows, columns, .. } = region;
    Ok(format!("{}[{}:{},{}:{}]", tensor_name(state, region)?, rows.start, rows.end, columns.start, columns.end))
}

fn commit(partial: &Path, folder: &Path, run: &RunState, written: Vec<Shard>) -> Result<()> {
    let mut manifest = Manifest { version: VERSION, run: run.clone(), files: Vec::new(), tensors: BTreeMap::new() };
    for shard in written {
        let path = partial.join(&shard.file.name);
        if !fs::metadata(&path).is_ok_and(|file| file.len() == shard.file.bytes) {
            let way_out = "put output.dir on a file system that all hosts share";
            return Err(Error::failed(format!("rank 0 cannot see all of {}; {way_out}", path.display())));
        }
        manifest.files.push(shard.file);
        for (name, mut tensor) in shard.tensors {
            let boxes = std::mem::take(&mut tensor.boxes);
            manifest.tensors.entry(name).or_insert(tensor).boxes.extend(boxes);
        }
    }
    manifest.files.extend(added_files(partial)?);
    manifest.write(partial)?;
    files::sync(partial)?;
    fs::rename(partial, folder).writing(folder)?;
    // The folder of checkpoints may be new too.
    folder.ancestors().skip(1).take(2).try_for_each(files::sync)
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
    let path = &folder.join(&name);
    let bytes = fs::metadata(path).reading(path)?.len();
    let checked_bytes = checked_bytes.min(bytes);
    Ok(StoredFile { name, bytes, checked_bytes, checksum: checksum(path, 0, checked_bytes)? })
}
