//! All the tokens of one source, as one long sequence.

use std::ops::Range;
use std::path::Path;

use crate::error::refused;
use crate::megatron::TokenFile;
use crate::random::random;
use crate::{Error, Result};

/// The number of tokens of mock data, which is more than any run reads.
const MOCK_TOKENS: u64 = 1 << 50;
const MOCK_ID_KEY: u64 = 1;
const MOCK_DOCUMENT_KEY: u64 = 2;

/// A source's token files joined end to end, or mock data.
pub(crate) struct Corpus {
    contents: Contents,
    vocab_size: usize,
}

enum Contents {
    Mock { mean_document_len: u64 },
    Parts(Vec<Part>),
}

/// One token file of a corpus.
struct Part {
    /// The position of the file's first token in the corpus.
    start: u64,
    file: TokenFile,
}

impl Part {
    fn end(&self) -> u64 {
        self.start + self.file.len()
    }
}

impl Corpus {
    pub fn mock(vocab_size: usize, mean_document_len: u64) -> Self {
        Self { contents: Contents::Mock { mean_document_len }, vocab_size }
    }

    pub fn of_parts(files: Vec<TokenFile>, vocab_size: usize) -> Self {
        let mut parts: Vec<Part> = Vec::new();
        for file in files {
            parts.push(Part { start: parts.last().map_or(0, Part::end), file });
        }
        Self { contents: Contents::Parts(parts), vocab_size }
    }

    pub fn is_mock(&self) -> bool {
        matches!(self.contents, Contents::Mock { .. })
    }

    /// The number of tokens.
    pub fn len(&self) -> u64 {
        if self.is_mock() { MOCK_TOKENS } else { self.parts().last().map_or(0, Part::end) }
    }

    /// The range of the corpus's tokens that each file holds.
    pub fn part_ranges(&self) -> Vec<Range<u64>> {
        self.parts().iter().map(|part| part.start..part.end()).collect()
    }

    /// The `.bin` that holds `token`.
    pub fn path_at(&self, token: u64) -> Option<&Path> {
        self.overlapping(token..token + 1).next().map(|(part, _)| part.file.path())
    }

    /// The ids at `tokens`, each checked against the vocabulary.
    pub fn read(&self, tokens: Range<u64>) -> Result<Vec<i32>> {
        let ids = self.read_unchecked(tokens.clone())?;
        if let Some(bad) = ids.iter().position(|id| !(0..self.vocab_size as i64).contains(id)) {
            let at = tokens.start + bad as u64;
            if let Some((part, within)) = self.overlapping(at..at + 1).next() {
                return Err(outside_vocabulary(part.file.path(), within.start, ids[bad], self.vocab_size));
            }
        }
        Ok(ids.into_iter().map(|id| id as i32).collect())
    }

    /// The ids at `tokens`, as they are stored.
    pub fn read_unchecked(&self, tokens: Range<u64>) -> Result<Vec<i64>> {
        if self.is_mock() {
            return Ok(tokens.map(|at| (random(MOCK_ID_KEY, at) % self.vocab_size as u64) as i64).collect());
        }
        let mut ids = Vec::new();
        self.overlapping(tokens).try_for_each(|(part, within)| part.file.read(within, &mut ids))?;
        Ok(ids)
    }

    /// Whether the documents are conversations, of whose tokens only some are targets.
    pub fn has_conversations(&self) -> bool {
        self.parts().iter().any(|part| part.file.has_conversations())
    }

    /// Whether each of `tokens` is a target. The list is empty for text.
    pub fn targets(&self, tokens: Range<u64>) -> Result<Vec<bool>> {
        let mut is_target = Vec::new();
        self.overlapping(tokens).try_for_each(|(part, within)| part.file.read_targets(within, &mut is_target))?;
        Ok(is_target)
    }

    /// The tokens of each conversation, in order.
    pub fn conversations(&self) -> Result<Vec<Range<u64>>> {
        let mut all = Vec::new();
        for part in self.parts() {
            let place = |end: &mut u64, len: u32| Some(std::mem::replace(end, *end + u64::from(len))..*end);
            all.extend(part.file.conversation_lengths()?.into_iter().scan(part.start, place));
        }
        Ok(all)
    }

    /// Where documents start among `tokens`, in order.
    pub fn document_starts(&self, tokens: Range<u64>) -> Result<Vec<u64>> {
        if let Contents::Mock { mean_document_len } = self.contents {
            return Ok(tokens.filter(|&at| random(MOCK_DOCUMENT_KEY, at).is_multiple_of(mean_document_len)).collect());
        }
        let mut starts = Vec::new();
        for (part, within) in self.overlapping(tokens) {
            starts.extend(part.file.document_starts(within)?.into_iter().map(|start| part.start + start));
        }
        Ok(starts)
    }

    /// The document boundary that lies nearest to `token`.
    pub fn nearest_boundary(&self, token: u64) -> Result<u64> {
        match self.overlapping(token..token + 1).next() {
            Some((part, within)) => Ok(part.start + part.file.nearest_boundary(within.start)?),
            None => Ok(token),
        }
    }

    fn parts(&self) -> &[Part] {
        match &self.contents {
            Contents::Mock { .. } => &[],
            Contents::Parts(parts) => parts,
        }
    }

    /// The parts that hold `tokens`, each with the range of its own file that they take.
    fn overlapping(&self, tokens: Range<u64>) -> impl Iterator<Item = (&Part, Range<u64>)> {
        let Range { start, end } = tokens;
        let parts = self.parts();
        parts[parts.partition_point(|part| part.end() <= start)..]
            .iter()
            .take_while(move |part| part.start < end)
            .map(move |part| (part, start.saturating_sub(part.start)..part.end().min(end) - part.start))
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
