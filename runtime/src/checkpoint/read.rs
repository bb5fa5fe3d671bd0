//! Checking a checkpoint, and reading any region of its tensors.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use primus_rt_collectives::Group;
use primus_rt_model::{Region, State};
use xxhash_rust::xxh3::Xxh3Default;

use super::SOURCE_CONFIG;
use super::manifest::{Checksum, FILE, Manifest, RunState, StoredBox, tensor_name};
use crate::error::OnFile;
use crate::together::Together;
use crate::{Error, Result};

pub(crate) struct Checkpoint {
    folder: PathBuf,
    manifest: Manifest,
}

impl Checkpoint {
    pub fn is_at(folder: &Path) -> bool {
        folder.join(FILE).exists()
    }

    /// Opens a checkpoint whose every byte matches its checksum. The ranks share the work of checking.
    pub fn open(folder: &Path, world: &Group) -> Result<Self> {
        world.agree_on_input(Self::open_unchecked(folder).and_then(|checkpoint| {
            checkpoint.verify(world.rank(), world.size())?;
            Ok(checkpoint)
        }))
    }

    /// Reads the manifest alone.
    pub fn open_unchecked(folder: &Path) -> Result<Self> {
        Ok(Self { folder: folder.to_owned(), manifest: Manifest::read(folder)? })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn run(&self) -> &RunState {
        &self.manifest.run
    }

    /// Its copy of the `config.json` that the model first came from, if it came from one.
    pub fn source_config(&self) -> Option<PathBuf> {
        self.manifest.files.iter().position(|file| file.name == SOURCE_CONFIG).map(|file| self.path(file))
    }

    /// The values of `region`, from whichever boxes overlap it.
    pub fn read(&self, state: State, region: &Region) -> Result<Vec<f32>> {
        let name = tensor_name(state, region)?;
        let incomplete =
            || Error::refused(format!("{} lacks {name} of shape {:?}", self.folder.display(), region.shape));
        let tensor = self.manifest.tensors.get(&name).filter(|tensor| tensor.shape == region.shape);
        let (mut values, mut filled) = (vec![0.0; region.elements()], 0);
        for piece in &tensor.ok_or_else(incomplete)?.boxes {
            let (rows, columns) = (overlap(&piece.rows(), &region.rows), overlap(&piece.columns(), &region.columns));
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

    fn read_rows(&self, piece: &StoredBox, rows: &Range<usize>) -> Result<Vec<f32>> {
        let (path, width) = (self.path(piece.file), piece.columns().len());
        let offset = piece.offset + ((rows.start - piece.rows().start) * width * size_of::<f32>()) as u64;
        let mut values = vec![0.0; rows.len() * width];
        open_at(&path, offset)?.read_exact(bytemuck::cast_slice_mut(&mut values)).reading(&path)?;
        Ok(values)
    }

    /// Checks every `ranks`-th file and box, from the `rank`-th.
    fn verify(&self, rank: usize, ranks: usize) -> Result<()> {
        for (index, file) in self.manifest.files.iter().enumerate().skip(rank).step_by(ranks) {
            let path = &self.path(index);
            let bytes = fs::metadata(path).reading(path)?.len();
            if bytes != file.bytes {
                return Err(format!("it has {bytes} bytes, not {}", file.bytes)).reading(path);
            }
            if checksum(path, 0, file.checked_bytes)? != file.checksum {
                return Err("it does not match its checksum").reading(path);
            }
        }
        let tensors = self.manifest.tensors.iter();
        let boxes = tensors.flat_map(|(name, tensor)| tensor.boxes.iter().map(move |piece| (name, piece)));
        for (name, piece) in boxes.skip(rank).step_by(ranks) {
            let path = &self.path(piece.file);
            if checksum(path, piece.offset, piece.bytes())? != piece.checksum {
                return Err(format!("{name} does not match its checksum")).reading(path);
            }
        }
        Ok(())
    }

    fn path(&self, file: usize) -> PathBuf {
        self.folder.join(&self.manifest.files[file].name)
    }
}

pub(super) fn checksum(path: &Path, offset: u64, bytes: u64) -> Result<Checksum> {
    let mut hasher = Xxh3Default::new();
    let mut reader = BufReader::with_capacity(bytes.min(1 << 20) as usize, open_at(path, offset)?.take(bytes));
    io::copy(&mut reader, &mut hasher).reading(path)?;
    Ok(hasher.digest().into())
}

fn open_at(path: &Path, offset: u64) -> Result<File> {
    File::open(path).and_then(|mut file| file.seek(SeekFrom::Start(offset)).map(|_| file)).reading(path)
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}
