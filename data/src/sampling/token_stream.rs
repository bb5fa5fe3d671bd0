//! The stretch of a corpus that training or validation draws from.

use std::ops::Range;
use std::sync::Arc;

use crate::Result;
use crate::corpus::Corpus;

/// Positions count from the stream's start, and wrap at its end.
pub(crate) struct TokenStream {
    pub corpus: Arc<Corpus>,
    tokens: Range<u64>,
}

impl TokenStream {
    pub fn new(corpus: Arc<Corpus>, tokens: Range<u64>) -> Self {
        Self { corpus, tokens }
    }

    pub fn len(&self) -> u64 {
        self.tokens.end - self.tokens.start
    }

    /// How many samples make every token but the first a target.
    pub fn samples(&self, seq_len: usize) -> u64 {
        (self.len() - 1).div_ceil(seq_len as u64)
    }

    pub fn read(&self, start: u64, len: usize) -> Result<Vec<i32>> {
        let mut ids = Vec::with_capacity(len);
        for (_, tokens) in self.laps(start, len) {
            ids.extend(self.corpus.read(tokens)?);
        }
        Ok(ids)
    }

    /// Which of the `len` tokens from `start` begin a document, in order. The first does, as does one after a wrap.
    pub fn document_starts(&self, start: u64, len: usize) -> Result<Vec<usize>> {
        let mut starts = Vec::new();
        for (done, tokens) in self.laps(start, len) {
            starts.push(done);
            let inner = self.corpus.document_starts(tokens.start + 1..tokens.end)?;
            starts.extend(inner.into_iter().map(|at| done + (at - tokens.start) as usize));
        }
        Ok(starts)
    }

    /// The ranges of the corpus that make up `len` tokens from `start`, each with the number that precede it.
    fn laps(&self, start: u64, len: usize) -> impl Iterator<Item = (usize, Range<u64>)> {
        let (mut at, mut done) = (self.tokens.start + start % self.len(), 0);
        std::iter::from_fn(move || {
            let take = (self.tokens.end - at).min((len - done) as u64);
            let lap = (take > 0).then_some((done, at..at + take));
            (at, done) = (self.tokens.start, done + take as usize);
            lap
        })
    }
}
