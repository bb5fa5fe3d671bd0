//! Checking a checkpoint, and reading any region of its tensors.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use primus_rt_collectives::Group;
use primus_rt_model::{ModelSpec, Region, State};

use super::SOURCE_CONFIG;
use super::base::{Base, BaseSource};
use super::boxes::StoredBox;
use super::file::{Checksum, OpenFile};
use super::lock::ReadLock;
use super::manifest::{FILE, Manifest, RunState, tensor_name};
use crate::consensus::Consensus;
use crate::error::OnFile;
use crate::{Error, Result, files, host};

/// A checkpoint that is open for reading.
pub struct Checkpoint {
    folder: PathBuf,
    manifest: Manifest,
    /// The lock that keeps training jobs from removing the checkpoint. Rank 0 holds it for all ranks.
    lock: Option<ReadLock>,
    /// The architecture once any adapters are merged.
    merged_model: ModelSpec,
    /// Where the base was found, and the reader of its tensors.
    base: OnceLock<(BaseSource, ReadBase)>,
}

type ReadBase = Box<dyn Fn(&Region) -> Result<Vec<f32>> + Send + Sync>;

impl Checkpoint {
    /// Whether `folder` holds a checkpoint's manifest.
    pub fn is_at(folder: &Path) -> bool {
        folder.join(FILE).exists()
    }

    /// Opens a checkpoint whose every byte matches its checksum. The ranks share the work of checking.
    ///
    /// No training job removes it until it is released or dropped.
    pub fn open(folder: &Path, world: &Group) -> Result<Self> {
        let lock = if world.is_rank_0() { ReadLock::take(folder) } else { None };
        world.barrier()?;
        let opened = Self::open_unchecked(folder).map(|checkpoint| Self { lock, ..checkpoint });
        // If any rank can read it, the fault is a host's, and going back to an earlier checkpoint would lose work.
        let is_sound = world.all_gather_values(&opened.is_ok())?.contains(&true);
        let of_the_host = |error| {
            Error::refused(format!("{error}; other ranks can, so check that {} shares their file system", host::name()))
        };
        let checkpoint = world.agree(if is_sound { opened.map_err(of_the_host) } else { opened })?;
        world.agree_on_input(checkpoint.verify(world.rank(), world.size()).map(|()| checkpoint))
    }

    /// Opens a checkpoint by its manifest alone, without a lock or a check of its other files.
    pub fn open_unchecked(folder: &Path) -> Result<Self> {
        let manifest = Manifest::read(folder)?;
        let RunState { model, adapters, .. } = &manifest.run;
        let merged_model = adapters.as_ref().map_or_else(|| model.clone(), |adapters| adapters.merged_spec(model));
        Ok(Self { folder: folder.to_owned(), manifest, lock: None, merged_model, base: OnceLock::new() })
    }

    /// Lets training jobs remove the checkpoint. Call this once every rank has read what it needs.
    pub(crate) fn release(&self) {
        self.lock.iter().for_each(ReadLock::release);
    }

    /// The checkpoint's folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The state of the run at the saved step.
    pub fn run(&self) -> &RunState {
        &self.manifest.run
    }

    /// The path of the checkpoint's copy of the `config.json` that the model first came from, if it came from one.
    pub fn source_config(&self) -> Option<PathBuf> {
        self.manifest.files.iter().position(|file| file.name == SOURCE_CONFIG).map(|file| self.path(file))
    }

    /// The architecture of the weights that [`read`](Self::read) gives.
    pub fn merged_model(&self) -> &ModelSpec {
        &self.merged_model
    }

    /// The values of `region`. A weight has its adapter merged into it. Frozen weights can be read only after
    /// [`open_base`](crate::setup::open_base).
    pub fn read(&self, state: State, region: &Region) -> Result<Vec<f32>> {
        match (state, &self.run().adapters) {
            (State::Weights, Some(adapters)) => adapters.merge(&self.run().model, region, |it| self.read_unmerged(it)),
            (State::Weights, None) => self.read_unmerged(region),
            _ => self.read_stored(state, region),
        }
    }

    /// The values of a weight or of an adapter's factor, as training holds them.
    pub(crate) fn read_unmerged(&self, region: &Region) -> Result<Vec<f32>> {
        match self.base.get() {
            Some((_, base)) if !self.manifest.tensors.contains_key(&tensor_name(State::Weights, region)?) => {
                base(region)
            }
            _ => self.read_stored(State::Weights, region),
        }
    }

    /// The run's base, if it has one, in the place where it was last found.
    pub fn base(&self) -> Option<Base> {
        let mut base = self.run().base.clone()?;
        base.source = self.base.get().map_or(base.source, |(found, _)| found.clone());
        Some(base)
    }

    /// Notes where the base was `found`, and how to `read` its tensors, unless that is known already.
    pub(crate) fn set_base(
        &self,
        found: BaseSource,
        read: impl Fn(&Region) -> Result<Vec<f32>> + Send + Sync + 'static,
    ) {
        self.base.get_or_init(|| (found, Box::new(read)));
    }

    /// A checksum of the stored weights and of the identity of the base. Other checkpoints store it.
    pub(crate) fn weights_checksum(&self) -> Checksum {
        let weights = self.manifest.tensors.iter().filter(|(name, _)| name.starts_with("weights/"));
        let own = weights.flat_map(|(_, tensor)| &tensor.boxes).map(|piece| piece.checksum.0);
        let words = own.chain(self.run().base.as_ref().map(|base| base.source.identity()));
        Checksum::of(&Vec::from_iter(words.flat_map(u64::to_le_bytes)))
    }

    /// The values of `region`, from whichever boxes overlap it.
    fn read_stored(&self, state: State, region: &Region) -> Result<Vec<f32>> {
        let name = tensor_name(state, region)?;
        let incomplete =
            || Error::refused(format!("{} lacks {name} of shape {:?}", self.folder.display(), region.shape));
        let tensor = self.manifest.tensors.get(&name).filter(|tensor| tensor.shape == region.shape);
        let boxes = tensor.ok_or_else(incomplete)?.boxes_near(&region.rows);
        let mut values = vec![0.0; region.elements()];
        let mut filled = 0;
        for piece in boxes {
            let rows = overlap(&piece.rows(), &region.rows);
            let columns = overlap(&piece.columns(), &region.columns);
            if rows.is_empty() || columns.is_empty() {
                continue;
            }
            let stored = self.read_rows(piece, &rows)?;
            let targets = values.chunks_mut(region.columns.len()).skip(rows.start - region.rows.start);
            for (target, source) in targets.zip(stored.chunks(piece.columns().len())) {
                let source = &source[columns.start - piece.columns().start..][..columns.len()];
                target[columns.start - region.columns.start..][..columns.len()].copy_from_slice(source);
            }
            filled += rows.len() * columns.len();
        }
        if filled == values.len() { Ok(values) } else { Err(incomplete()) }
    }

    /// Whether the checkpoint's folder holds nothing but what was saved.
    pub(crate) fn is_as_saved(&self) -> bool {
        let saved: HashSet<&str> = self.manifest.files.iter().map(|file| file.name.as_str()).chain([FILE]).collect();
        files::names_in(&self.folder).is_ok_and(|names| names.iter().all(|name| saved.contains(name.as_str())))
    }

    fn read_rows(&self, piece: &StoredBox, rows: &Range<usize>) -> Result<Vec<f32>> {
        let width = piece.columns().len();
        let offset = piece.offset + ((rows.start - piece.rows().start) * width * size_of::<f32>()) as u64;
        let mut values = vec![0.0; rows.len() * width];
        OpenFile::at(self.path(piece.file))?.read(offset, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// Checks this rank's share of the bytes.
    fn verify(&self, rank: usize, ranks: usize) -> Result<()> {
        for (index, FilePart { has_header, boxes }) in self.share(rank, ranks) {
            let file = OpenFile::at(self.path(index))?;
            let stored = &self.manifest.files[index];
            let bytes = file.bytes()?;
            if bytes != stored.bytes {
                return Err(format!("it has {bytes} bytes, not {}", stored.bytes)).reading(&file.path);
            }
            if has_header && file.checksum(0, stored.checked_bytes)? != stored.checksum {
                return Err("it does not match its checksum").reading(&file.path);
            }
            for (name, piece) in boxes {
                if file.checksum(piece.offset, piece.bytes())? != piece.checksum {
                    return Err(format!("{name} does not match its checksum")).reading(&file.path);
                }
            }
        }
        Ok(())
    }

    /// The parts that `rank` checks, by file. Each file goes to as few ranks as keeps all busy, so a rank opens few
    /// files.
    pub(super) fn share(&self, rank: usize, ranks: usize) -> BTreeMap<usize, FilePart<'_>> {
        let Manifest { files, tensors, .. } = &self.manifest;
        let boxes = tensors.iter().flat_map(|(name, tensor)| tensor.boxes.iter().map(move |piece| (&**name, piece)));
        let shards = files.iter().filter(|file| file.checked_bytes < file.bytes).count();
        let ranks_per_file = (ranks / shards.max(1)).max(1);
        let is_own = |file: usize, turn: usize| (file * ranks_per_file + turn % ranks_per_file) % ranks == rank;
        let own_files = (0..files.len()).filter(|&file| is_own(file, 0));
        let mut shares: BTreeMap<_, _> =
            own_files.map(|file| (file, FilePart { has_header: true, boxes: vec![] })).collect();
        let mut turns = vec![0; files.len()];
        for (name, piece) in boxes {
            if is_own(piece.file, turns[piece.file]) {
                shares.entry(piece.file).or_default().boxes.push((name, piece));
            }
            turns[piece.file] += 1;
        }
        shares.values_mut().for_each(|share| share.boxes.sort_by_key(|(_, piece)| piece.offset));
        shares
    }

    fn path(&self, file: usize) -> PathBuf {
        self.folder.join(&self.manifest.files[file].name)
    }
}

/// The part of a file that one rank checks.
#[derive(Default)]
pub(super) struct FilePart<'a> {
    /// Whether the part includes the bytes that the file's own checksum covers.
    pub has_header: bool,
    pub boxes: Vec<(&'a str, &'a StoredBox)>,
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}
