//! How a checkpoint recognizes a source: by its tokens alone, so that files may be moved, renamed or merged.
//!
//! A [`CorpusId`] finds the source among those of a mix. [`PartChecksum`]s then cover each of its files. The sizes
//! and hashes here are stored in checkpoints, and never change.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use rayon::prelude::*;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use xxhash_rust::xxh3::Xxh3;

use crate::Result;
use crate::corpus::Corpus;

const WINDOW_TOKENS: u64 = 4096;
/// How many tokens a run hashes at its start, shared by size among its token files.
const HASHED_TOKENS: u64 = 1 << 25;
/// The fewest windows of tokens that are hashed in each file, however many files there are.
const MIN_WINDOWS: u64 = 4;

/// A source's length, and a checksum of all its ids or, beyond 2 million, of 64 windows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CorpusId {
    pub tokens: u64,
    checksum: Checksum,
}

/// The checksums of one token file of a source. They describe a range of the source's tokens, which starts where the
/// part before it ends, so they can be checked after files have been merged or cut anew.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PartChecksum {
    tokens: u64,
    /// How many evenly spread windows `ids` covers. With enough of them, it covers every token.
    windows: u64,
    ids: Checksum,
    /// A checksum of where documents start in the first and last window. Only runs with `data.packed` have it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    documents: Option<Checksum>,
}

/// A [`PartChecksum`] for each file of a source. Clones share them, since every batch comes with a cursor.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<PartChecksum>", into = "Vec<PartChecksum>")]
pub(crate) struct PartChecksums(Arc<[PartChecksum]>);

impl From<Vec<PartChecksum>> for PartChecksums {
    fn from(parts: Vec<PartChecksum>) -> Self {
        Self(parts.into())
    }
}

impl From<PartChecksums> for Vec<PartChecksum> {
    fn from(parts: PartChecksums) -> Self {
        parts.0.to_vec()
    }
}

/// The checksums of a source, as this run found it.
pub(crate) struct Identity {
    pub id: CorpusId,
    pub parts: PartChecksums,
    packed: bool,
}

impl Identity {
    /// Hashes a source. `run_tokens` is the size of all the run's token files, among which [`HASHED_TOKENS`] are
    /// shared. With `None`, every id is hashed.
    pub fn of(corpus: &Corpus, run_tokens: Option<u64>, packed: bool) -> Result<Self> {
        let hash_part = |range: Range<u64>| {
            let tokens = range.end - range.start;
            let all = tokens.div_ceil(WINDOW_TOKENS);
            let share = |total: u64| (u128::from(all) * u128::from(HASHED_TOKENS) / u128::from(total.max(1))) as u64;
            let windows = run_tokens.map_or(all, share).max(MIN_WINDOWS).min(all);
            PartChecksum::of(corpus, range, windows, packed)
        };
        let parts: Vec<_> = corpus.part_ranges().into_par_iter().map(hash_part).collect();
        let parts = parts.into_iter().collect::<Result<Vec<_>>>()?.into();
        Ok(Self { id: CorpusId::of(corpus)?, parts, packed })
    }

    /// The first file of `corpus` whose contents are not those that a checkpoint has `saved`.
    pub fn changed_file<'a>(&self, corpus: &'a Corpus, saved: &PartChecksums) -> Result<Option<&'a Path>> {
        if self.parts == *saved {
            return Ok(None);
        }
        let mut ranges = Vec::new();
        let mut start = 0u64;
        for part in saved.0.iter() {
            let end = start.saturating_add(part.tokens).min(corpus.len());
            ranges.push(start..end);
            start = end;
        }
        let changed_file = |(old, range): (&PartChecksum, Range<u64>)| {
            let has_documents = self.packed && old.documents.is_some();
            let new = PartChecksum::of(corpus, range.clone(), old.windows, has_documents)?;
            let is_same = new.ids == old.ids && (!has_documents || new.documents == old.documents);
            Ok(corpus.path_at(range.start).filter(|_| !is_same))
        };
        saved.0.par_iter().zip(ranges).map(changed_file).find_map_first(Result::transpose).transpose()
    }
}

impl CorpusId {
    fn of(corpus: &Corpus) -> Result<Self> {
        let tokens = corpus.len();
        let windows = if tokens <= 1 << 21 { spread(0..tokens, 1, tokens) } else { spread(0..tokens, 64, 512) };
        Ok(Self { tokens, checksum: hash_ids(corpus, windows)? })
    }
}

impl PartChecksum {
    fn of(corpus: &Corpus, range: Range<u64>, windows: u64, with_documents: bool) -> Result<Self> {
        let tokens = range.end - range.start;
        let windows = windows.min(tokens.div_ceil(WINDOW_TOKENS));
        let width = WINDOW_TOKENS.min(tokens);
        let ids = hash_ids(corpus, spread(range.clone(), windows, width))?;
        let documents = with_documents.then(|| hash_document_starts(corpus, spread(range, 2, width))).transpose()?;
        Ok(Self { tokens, windows, ids, documents })
    }
}

/// `count` evenly spread windows of `width` tokens. The first starts with `range`, and the last ends with it.
fn spread(range: Range<u64>, count: u64, width: u64) -> impl Iterator<Item = Range<u64>> {
    let slack = u128::from(range.end - range.start - width);
    (0..count).map(move |window| {
        let start = range.start + (slack * u128::from(window) / u128::from(count.max(2) - 1)) as u64;
        start..start + width
    })
}

pub(crate) fn hash_ids(corpus: &Corpus, windows: impl Iterator<Item = Range<u64>>) -> Result<Checksum> {
    let mut hasher = Xxh3::new();
    for window in windows {
        let ids: Vec<_> =
            corpus.read_unchecked(window.clone())?.into_iter().map(|id| (id as i32).to_le_bytes()).collect();
        hasher.update(ids.as_flattened());
        hasher.update(&corpus.targets(window)?.into_iter().map(u8::from).collect::<Vec<_>>());
    }
    Ok(Checksum(hasher.digest()))
}

pub(crate) fn hash_document_starts(corpus: &Corpus, windows: impl Iterator<Item = Range<u64>>) -> Result<Checksum> {
    let mut hasher = Xxh3::new();
    for window in windows {
        corpus.document_starts(window)?.iter().for_each(|start| hasher.update(&start.to_le_bytes()));
    }
    Ok(Checksum(hasher.digest()))
}

/// An XXH3 hash. It is stored in hexadecimal, since many readers of JSON round large numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Checksum(pub u64);

impl Serialize for Checksum {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:016x}", self.0))
    }
}

/// Some stored checkpoints have a number in place of the hexadecimal string.
impl<'de> Deserialize<'de> for Checksum {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        let json = serde_json::Value::deserialize(deserializer)?;
        let checksum = json.as_str().and_then(|hex| u64::from_str_radix(hex, 16).ok()).or(json.as_u64());
        checksum.map(Self).ok_or_else(|| serde::de::Error::custom(format!("{json} is no checksum")))
    }
}
