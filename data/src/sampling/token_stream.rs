//! The range of a corpus that training or validation draws from.

use std::ops::Range;
use std::sync::Arc;

use super::Packing;
use crate::Result;
use crate::corpus::Corpus;

/// A range of a corpus's tokens, or its conversations packed into samples. Positions count from the stream's start, and
/// wrap at its end.
pub(crate) struct TokenStream {
    pub corpus: Arc<Corpus>,
    tokens: Range<u64>,
    /// The samples, if the corpus holds conversations. They are read through this alone.
    pub packing: Option<Packing>,
}

impl TokenStream {
    pub fn new(corpus: Arc<Corpus>, tokens: Range<u64>) -> Self {
        Self { corpus, tokens, packing: None }
    }

    pub fn of_conversations(corpus: Arc<Corpus>, packing: Packing) -> Self {
        Self { corpus, tokens: 0..packing.positions(), packing: Some(packing) }
    }

    /// The number of positions, which for conversations includes each sample's padding.
    pub fn len(&self) -> u64 {
        self.tokens.end - self.tokens.start
    }

    /// The number of the corpus's tokens in the stream.
    pub fn corpus_tokens(&self) -> u64 {
        self.packing.as_ref().map_or(self.len(), Packing::tokens)
    }

    /// The number of samples that make every token but the first a target once.
    pub fn samples(&self, seq_len: usize) -> u64 {
        (self.len() - 1).div_ceil(seq_len as u64)
    }

    pub fn read(&self, start: u64, len: usize) -> Result<Vec<i32>> {
        let mut ids = Vec::with_capacity(len);
        for (_, tokens) in self.contiguous_ranges(start, len) {
            ids.extend(self.corpus.read(tokens)?);
        }
        Ok(ids)
    }

    /// Which of the `len` tokens from `start` begin a document, in order. The first token counts as a
    /// start, as does the one after a wrap.
    pub fn document_starts(&self, start: u64, len: usize) -> Result<Vec<usize>> {
        let mut starts = Vec::new();
        for (done, tokens) in self.contiguous_ranges(start, len) {
            starts.push(done);
            let inner = self.corpus.document_starts(tokens.start + 1..tokens.end)?;
            starts.extend(inner.into_iter().map(|at| done + (at - tokens.start) as usize));
        }
        Ok(starts)
    }

    /// The ranges of the corpus that make up `len` tokens from `start`, each with the number of tokens before it.
    fn contiguous_ranges(&self, start: u64, len: usize) -> impl Iterator<Item = (usize, Range<u64>)> {
        let mut at = self.tokens.start + start % self.len();
        let mut done = 0;
        std::iter::from_fn(move || {
            let take = (self.tokens.end - at).min((len - done) as u64);
            let range = (take > 0).then_some((done, at..at + take));
            at = self.tokens.start;
            done += take as usize;
            range
        })
    }
}
