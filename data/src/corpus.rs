//! All the tokens of one source, as one long row.

use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use xxhash_rust::xxh3::Xxh3;

use crate::error::refused;
use crate::megatron::TokenFile;
use crate::random::random;
use crate::{Error, Result};

/// More than any run reads.
const MOCK_TOKENS: u64 = 1 << 50;
const MOCK_ID_KEY: u64 = 1;
const MOCK_DOCUMENT_KEY: u64 = 2;

pub(crate) struct Corpus {
    contents: Contents,
    vocab_size: usize,
}

enum Contents {
    Mock {
        mean_document_len: u64,
    },
    /// Each part with the position of its first token.
    Parts(Vec<(u64, TokenFile)>),
}

/// What a checkpoint knows a source by. It depends on the ids alone: not on paths, token types or parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CorpusId {
    pub tokens: u64,
    #[serde(serialize_with = "to_hex", deserialize_with = "from_hex_or_number")]
    pub checksum: u64,
}

/// Many readers of JSON round large numbers.
fn to_hex<S: Serializer>(checksum: &u64, serializer: S) -> std::result::Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{checksum:016x}"))
}

fn from_hex_or_number<'de, D: Deserializer<'de>>(deserializer: D) -> std::result::Result<u64, D::Error> {
    let json = serde_json::Value::deserialize(deserializer)?;
    let checksum = json.as_str().and_then(|hex| u64::from_str_radix(hex, 16).ok()).or(json.as_u64());
    checksum.ok_or_else(|| serde::de::Error::custom(format!("{json} is no checksum")))
}

impl Corpus {
    pub fn mock(vocab_size: usize, mean_document_len: u64) -> Self {
        Self { contents: Contents::Mock { mean_document_len }, vocab_size }
    }

    pub fn of_parts(files: Vec<TokenFile>, vocab_size: usize) -> Self {
        let place = |next: &mut u64, file: TokenFile| Some((std::mem::replace(next, *next + file.len()), file));
        Self { contents: Contents::Parts(files.into_iter().scan(0, place).collect()), vocab_size }
    }

    pub fn is_mock(&self) -> bool {
        matches!(self.contents, Contents::Mock { .. })
    }

    pub fn len(&self) -> u64 {
        match &self.contents {
            Contents::Mock { .. } => MOCK_TOKENS,
            Contents::Parts(parts) => parts.last().map_or(0, |(start, file)| start + file.len()),
        }
    }

    /// The ids at `tokens`, each checked against the vocabulary.
    pub fn read(&self, tokens: Range<u64>) -> Result<Vec<i32>> {
        let ids = self.read_unchecked(tokens.clone());
        if let Some(bad) = ids.iter().position(|id| !(0..self.vocab_size as i64).contains(id)) {
            let at = tokens.start + bad as u64;
            if let Some((_, file, within)) = self.pieces(at..at + 1).next() {
                return Err(outside_vocabulary(&file.path, within.start, ids[bad], self.vocab_size));
            }
        }
        Ok(ids.into_iter().map(|id| id as i32).collect())
    }

    /// Where documents start among `tokens`, in order.
    pub fn document_starts(&self, tokens: Range<u64>) -> Result<Vec<u64>> {
        if let Contents::Mock { mean_document_len } = self.contents {
            return Ok(tokens.filter(|&at| random(MOCK_DOCUMENT_KEY, at).is_multiple_of(mean_document_len)).collect());
        }
        let mut starts = Vec::new();
        for (first, file, within) in self.pieces(tokens) {
            starts.extend(file.document_starts(within)?.into_iter().map(|start| first + start));
        }
        Ok(starts)
    }

    /// The edge of a document that lies nearest to `token`.
    pub fn nearest_boundary(&self, token: u64) -> Result<u64> {
        match self.pieces(token..token + 1).next() {
            Some((first, file, within)) => Ok(first + file.nearest_boundary(within.start)?),
            None => Ok(token),
        }
    }

    /// Hashes a small corpus whole, and evenly spread windows of a large one. Checkpoints rely on these sizes.
    pub fn id(&self) -> CorpusId {
        const WHOLE_UP_TO: u64 = 1 << 21;
        const WINDOWS: u64 = 64;
        const WINDOW_TOKENS: u64 = 512;
        let tokens = self.len();
        let (windows, width) = if tokens <= WHOLE_UP_TO { (1, tokens) } else { (WINDOWS, WINDOW_TOKENS) };
        let mut hasher = Xxh3::new();
        for start in (0..windows).map(|window| (tokens - width) * window / (WINDOWS - 1)) {
            let ids = self.read_unchecked(start..start + width);
            hasher.update(&ids.iter().flat_map(|&id| (id as i32).to_le_bytes()).collect::<Vec<u8>>());
        }
        CorpusId { tokens, checksum: hasher.digest() }
    }

    fn read_unchecked(&self, tokens: Range<u64>) -> Vec<i64> {
        if self.is_mock() {
            return tokens.map(|at| (random(MOCK_ID_KEY, at) % self.vocab_size as u64) as i64).collect();
        }
        let mut ids = Vec::new();
        self.pieces(tokens).for_each(|(_, file, within)| file.read(within, &mut ids));
        ids
    }

    /// The parts that hold `tokens`: the position of each one's first token, its file, and the range within that.
    fn pieces(&self, tokens: Range<u64>) -> impl Iterator<Item = (u64, &TokenFile, Range<u64>)> {
        let parts = match &self.contents {
            Contents::Mock { .. } => &[][..],
            Contents::Parts(parts) => parts,
        };
        let Range { start, end } = tokens;
        parts[parts.partition_point(|(first, file)| first + file.len() <= start)..]
            .iter()
            .take_while(move |(first, _)| *first < end)
            .map(move |(first, file)| (*first, file, start.saturating_sub(*first)..file.len().min(end - first)))
    }
}

pub(crate) fn outside_vocabulary(path: &Path, position: u64, id: i64, vocab_size: usize) -> Error {
    let way_out = if id < 0 {
        "copy or prepare the file again"
    } else {
        "use the tokenizer that belongs to the model or a model with a larger vocabulary; data.skip passes over a \
         batch of damaged token files"
    };
    let path = path.display();
    refused!("{path}: the token at position {position} has id {id}, outside the vocabulary of {vocab_size}; {way_out}")
}
